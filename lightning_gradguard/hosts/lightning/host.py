"""What the engine needs to know of a Trainer. Lightning's private names are here."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.engine.host import Setup
from lightning_gradguard.engine.ranks import Ranks
from lightning_gradguard.evidence.model import Plan
from lightning_gradguard.evidence.optimizers import Schedulers
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.traces import Beginning
from lightning_gradguard.hosts import parallel
from lightning_gradguard.hosts.lightning import strategies
from lightning_gradguard.hosts.lightning.axis import Axis
from lightning_gradguard.hosts.lightning.monitor import Monitored
from lightning_gradguard.hosts.lightning.replay import replay
from lightning_gradguard.hosts.lightning.writers import writers_for
from lightning_gradguard.hosts.scaling import scale_of
from lightning_gradguard.reporting.report import Writer
from lightning_gradguard.tracing.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class TrainerHost:
    """See ``engine.host.Host``."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer: Trainer = weakref.proxy(trainer)
        self._module = weakref.ref(module)
        self.manual = not module.automatic_optimization
        self.rank, self.world_size, self.device = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
        self.in_child = strategies.runs_in_child_process(trainer)
        self._identity, self._monitored = weakref.ref(trainer), Monitored(trainer)
        self.axis = Axis()

    def is_continued_by(self, trainer: Trainer, module: LightningModule) -> bool:
        return self._identity() is trainer and self._module() is module and trainer.global_step > 0

    def ranks(self) -> Ranks:
        return Ranks(self.rank, self.world_size)

    def module(self) -> LightningModule | None:
        return self._module()

    def setup(self) -> Setup:
        trainer = self._trainer
        own_classes = takewhile(lambda kind: kind.__name__ != "LightningModule", type(trainer.lightning_module).__mro__)
        by_hand = self.manual or any("optimizer_zero_grad" in vars(kind) for kind in own_classes)
        plan = _plan(trainer)
        return Setup(
            planned_steps=plan.steps if trainer.early_stopping_callback is None else None,
            sharded=strategies.is_sharded(trainer),
            unreadable=strategies.why_gradients_are_unreadable(trainer),
            clears_gradients="" if by_hand else "Lightning clears the gradients itself",
            overlooked=None if self.manual else strategies.rejects_unused_parameters(trainer),
            callbacks=[type(callback) for callback in cast(Any, trainer).callbacks],
            plan=plan,
            validates=trainer.enable_validation,
            overfits=bool(cast(Any, trainer).overfit_batches),
            splits_data=strategies.splits_data(trainer),
            unreplicated=parallel.unreplicated_parameters(
                trainer.strategy.model,
                trainer.optimizers,
                trainer.world_size,
                getattr(trainer.strategy, "_ddp_comm_hook", None),
            ),
            wrapped=frozenset(map(id, getattr(trainer.strategy.model, "_module_parameters", ()))),
            data_classes=[type(each) for each in [cast(Any, trainer).datamodule] if each is not None],
        )

    def writers(self) -> Mapping[str, Writer]:
        return writers_for(self._trainer, self.axis)

    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    def schedulers(self) -> Schedulers:
        configs = self._trainer.lr_scheduler_configs
        return [
            (config.scheduler, config.interval == "epoch" and not self.manual, config.frequency) for config in configs
        ]

    def loader(self) -> object:
        return self._trainer.train_dataloader

    def logged(self) -> Mapping[str, Any]:
        return self._trainer.callback_metrics

    def last_computed(self) -> Mapping[str, Any]:
        return self._trainer._logger_connector._callback_metrics

    def monitored(self) -> Sequence[str]:
        callbacks = [*self._trainer.checkpoint_callbacks, *self._trainer.early_stopping_callbacks]
        return [name for callback in callbacks if isinstance(name := getattr(callback, "monitor", None), str)]

    def loss_divisor(self) -> int:
        return 1 if self.manual else self._trainer.accumulate_grad_batches

    def loss_scale(self) -> Tensor | None:
        return scale_of(getattr(self._trainer.precision_plugin, "scaler", None))

    def true_shapes(self) -> Mapping[int, Sequence[int]]:
        model = self._trainer.strategy.model
        return {} if model is None else parallel.unflattened_shapes(model)

    def shares(self, tensors: Sequence[Tensor]) -> Floats:
        return parallel.shares_of_whole(self._trainer.strategy.model, tensors, self.world_size)

    def reduction_is_unfinished(self) -> bool | None:
        return parallel.reduction_is_unfinished(self._trainer.strategy.model)

    def replay(self, beginning: Beginning, recorder: Recorder, passes: int) -> None:
        replay(self._trainer, beginning, recorder, passes)

    def remarks(self) -> Sequence[str]:
        return ()

    def reword(self, text: str) -> str:
        return text

    def note_errors(self, count: int) -> None:
        self._monitored.update(count)

    def any_rank(self, decision: bool) -> bool:
        return self._trainer.strategy.reduce_boolean_decision(decision, all=False)

    def stop(self) -> None:
        self._trainer.should_stop = True


def accumulates(trainer: Trainer) -> bool:
    """Whether the present batch only adds to the gradients, with no optimizer step."""
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate()


def _plan(trainer: Trainer) -> Plan:
    open_ended = trainer.max_steps < 0 and trainer.max_epochs in (None, -1, 1000)
    steps, batches = math.inf if open_ended else trainer.estimated_stepping_batches, trainer.num_training_batches
    accumulation, size = trainer.accumulate_grad_batches, getattr(trainer.train_dataloader, "batch_size", None)
    return Plan(
        steps=int(steps) if 0 < steps < math.inf else None,
        per_epoch=math.ceil(batches / accumulation) if 0 < batches < math.inf else None,
        batch_size=size if isinstance(size, int) else None,
        accumulation=accumulation,
    )
