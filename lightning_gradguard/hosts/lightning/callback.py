"""The base of every callback of ours. On one Trainer, one of them leads: it passes the hooks on to a shared engine."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self, override

from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.common.uncompiled import uncompiled
from lightning_gradguard.engine import format_1
from lightning_gradguard.engine.engine import Engine
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.judging import AnyCheck
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.results import Results
from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.hosts.lightning.axis import logging_step
from lightning_gradguard.hosts.lightning.host import TrainerHost, accumulates
from lightning_gradguard.hosts.lightning.packages import EitherCallback
from lightning_gradguard.hosts.lightning.strategies import at_worker_exit
from lightning_gradguard.hosts.lightning.testing_stage import EvaluationWatch
from lightning_gradguard.reporting.summary import Summary

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from lightning_gradguard.hosts.loop.host import Models
    from lightning_gradguard.hosts.loop.watch import Watch

PICKLE_FORMAT = 2
# Lightning attaches these bound methods of the module to every callback.
_LENT_BY_LIGHTNING = ("log", "log_dict")

format_1.provide_private_classes()


class EngineCallback(EitherCallback):
    """Base of ``GradGuard`` and of every check."""

    # Set without `__init__`, so that a user's check need not call it.
    _engines: WeakKeyDictionary[Any, Engine]
    _engine: Engine | None = None  # the latest of those
    _evaluation: EvaluationWatch | None = None
    _results: Results

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        callback._results, callback._engines = Results(), WeakKeyDictionary()
        return callback

    @property
    def findings(self) -> list[Finding]:
        """What the latest ``fit`` found, in order of discovery, and then the fits of its copies."""
        return list(self._results.findings)

    @property
    def probes(self) -> list[ProbeResult]:
        """The latest result for each probed subject."""
        return list(self._results.probes)

    def summary(self) -> Summary:
        """The open findings, and what was checked. It prints as text, and shows as HTML in a notebook."""
        return self._results.summary

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self.summary()))

    def _checks(self) -> Sequence[AnyCheck]:
        raise NotImplementedError

    def _options(self) -> Options | None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        """Libraries pickle their callbacks with the model. A live run must not go along, nor any private class."""
        return {"format": PICKLE_FORMAT, "attributes": self._attributes(), "results": self._results.state()}

    def _attributes(self) -> dict[str, Any]:
        left_out = ("_engine", "_engines", "_evaluation", "_results", *_LENT_BY_LIGHTNING)
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_results" in state:
            state = format_1.pickled(state)
        elif state["format"] != PICKLE_FORMAT:
            raise ValueError(
                f"this `{type(self).__name__}` was pickled by a later release, in format {state['format']}"
            )
        vars(self).update(state["attributes"], _results=Results(), _engines=WeakKeyDictionary())
        self._results.restore(state["results"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Libraries train a copy of their callbacks; the user still asks the original."""
        twin = memo[id(self)] = object.__new__(type(self))
        attributes = copy.deepcopy(self._attributes(), memo)
        vars(twin).update(attributes, _results=self._results.branch(), _engines=WeakKeyDictionary())
        return twin

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            self._watch_evaluation(trainer, pl_module, stage)
            return
        ours = _ours(trainer, pl_module)
        earlier, self._engine = self._engines.pop(trainer, None), None
        if earlier is not None:
            earlier.release()
        if self not in ours or self is not _leader(ours):
            return
        guards = [(options, callback) for callback in ours if (options := callback._options())]
        if len(guards) > 1:
            raise SettingError(f"`GradGuard` is on this Trainer {len(guards)} times; one takes all the checks")
        checks: list[Any] = [check for callback in ours for check in callback._checks()]
        host = TrainerHost(trainer, pl_module)
        if host.in_child:
            # Before anything is read: the first rank may already have left its results for the parent.
            for callback in [*ours, *checks]:
                callback._results.enter_child()
        owners = self._owners([guard for _, guard in guards], checks, pl_module)
        engine = self._engine = self._engines[trainer] = Engine(
            host, guards[0][0] if guards else Options(), checks, owners
        )
        if host.in_child:
            at_worker_exit(trainer, engine.finish)
        if earlier and isinstance(earlier.host, TrainerHost) and earlier.host.is_continued_by(trainer, pl_module):
            engine.restore(earlier.state())

    def _owners(self, guards: Sequence[Any], checks: Sequence[Any], model: object) -> list[tuple[Any, Results]]:
        overlaps = any(not engine.finished for engine in self._engines.values())
        owners = [
            (check, callback._results.branch() if overlaps else callback._results.start_afresh())
            for check, callback in [*((None, guard) for guard in guards), *zip(checks, checks, strict=True)]
        ]
        for _, results in owners:
            results.model = type(model).__name__
        return owners

    def watch(self, model: Models, log_dir: str | os.PathLike[str] | None = None) -> Watch[Self]:
        """Watch any loop that calls backward and steps an optimizer, for the length of a ``with`` block.

        Args:
            model: The module that is trained, also if it is compiled or wrapped; or a list or dict of several.
            log_dir: Where the report file and TensorBoard's events go. By default, nothing is written.

        Raises:
            ValueError: If an argument is of the wrong kind, or this thread is in such a block already.

        Example::

            with guard.watch(model, log_dir="runs/first"):
                for x, y in loader:
                    optimizer.zero_grad()
                    loss_function(model(x), y).backward()
                    optimizer.step()
        """
        from lightning_gradguard.hosts.loop.watch import Watch  # under a Trainer, its import would be wasted

        return Watch(self, model, log_dir, self._start_engine)

    def _start_engine(self, key: object, host: Host) -> Engine:
        checks, options = self._checks(), self._options()
        owners = self._owners([self] * (options is not None), checks, host.module())
        engine = self._engine = self._engines[key] = Engine(host, options or Options(), checks, owners)
        return engine

    def _watch_evaluation(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        ours = [callback for callback in cast(Any, trainer).callbacks if isinstance(callback, EngineCallback)]
        if stage != "predict" and self in ours and self is _leader(ours) and _can_lead(self):
            checks = [check for callback in ours for check in callback._checks()]
            self._evaluation = EvaluationWatch(trainer, module, checks, self._options() or Options())

    def _end_evaluation(self) -> None:
        watch, self._evaluation = self._evaluation, None
        known = {(finding.code, finding.location) for finding in self._results.findings}
        if watch is not None and (fresh := [f for f in watch.finish() if (f.code, f.location) not in known]):
            self._results.update([*self._results.findings, *fresh], self._results.probes)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A check with a `setup` of its own first gets here.
        for callback in _ours(trainer, pl_module):
            if engine := callback._engines.get(trainer):
                engine.begin_fit()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go_of_module()
        self._end_evaluation()
        if stage == "fit" and (engine := self._engines.get(trainer)):
            engine.finish()  # the Tuner ends its fit without `on_fit_end`

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self._engine is None else self._engine.state()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._engine is not None:
            self._engine.restore(state_dict)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # `state_dict` is not told which Trainer asks, and gives the state of the latest.
        if (engine := self._engines.get(trainer)) is not self._engine and "callbacks" in checkpoint:
            checkpoint["callbacks"][self.state_key] = {} if engine is None else engine.state()
        if engine is not None:
            engine.note_saving(checkpoint)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._engine, states = self._engines.get(trainer), checkpoint["callbacks"]
        if self._engine is not None:
            self._engine.note_loading(checkpoint)
        if self._engine is not None and self.state_key not in states:
            # Another of our callbacks may have led the run that wrote it.
            saved = (states.get(callback.state_key) for callback in _ours(trainer, pl_module))
            self._engine.restore(
                next((state for state in saved if isinstance(state, dict) and "checksum" in state), {})
            )

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if engine := self._engines.get(trainer):
            last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
            engine.begin_batch(logging_step(trainer), accumulates(trainer), batch, batch_idx, last)

    # Under manual optimization these three run inside `training_step`, where Dynamo would trace them.
    @override
    @uncompiled
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if engine := self._engines.get(trainer):
            engine.before_backward(loss)

    @override
    @uncompiled
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine := self._engines.get(trainer):
            engine.after_backward()

    @override
    @uncompiled
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if engine := self._engines.get(trainer):
            engine.before_optimizer_step()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if engine := self._engines.get(trainer):
            cast(TrainerHost, engine.host).axis.note_batch(trainer)
            engine.end_batch(outputs)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that returns -1 from `on_train_batch_start` ends the epoch without `on_train_batch_end`.
        if engine := self._engines.get(trainer):
            engine.release()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine := self._engines.get(trainer):
            engine.begin_validation()

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.begin_batch(batch)
        elif engine := self._engines.get(trainer):
            engine.begin_validation_batch(batch, batch_idx, dataloader_idx)

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.end_batch()
        elif engine := self._engines.get(trainer):
            engine.end_validation_batch(outputs)

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine := self._engines.get(trainer):
            engine.end_validation()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine := self._engines.get(trainer):
            engine.end_training()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if engine := self._engines.get(trainer):
            engine.finish()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if engine := self._engines.get(trainer):
            engine.finish(exception)
        self._end_evaluation()
        self._let_go_of_module()

    def _let_go_of_module(self) -> None:
        for name in _LENT_BY_LIGHTNING:
            vars(self).pop(name, None)


class CheckRunner(EngineCallback):
    """Joins a Trainer on which each of our callbacks is a check with hooks of its own."""

    def _checks(self) -> Sequence[AnyCheck]:
        return ()


_HOOKS = [
    name for name in vars(EngineCallback) if name.startswith(("on_", "setup", "teardown")) or "state_dict" in name
]


def _ours(trainer: Any, module: LightningModule) -> list[EngineCallback]:
    """Our callbacks on a Trainer, with a runner added if none of them can lead."""
    ours = [callback for callback in trainer.callbacks if isinstance(callback, EngineCallback)]
    if ours and not any(map(_can_lead, ours)):
        ours.insert(0, CheckRunner())
        trainer.callbacks = [ours[0], *trainer.callbacks]
        ours[0].setup(trainer, module, "fit")
    return ours


def _leader(ours: Sequence[EngineCallback]) -> EngineCallback:
    return max(ours, key=lambda callback: (callback._options() is not None, _can_lead(callback)))


def _can_lead(callback: EngineCallback) -> bool:
    """A check's own hook need not call the one that it overrides."""
    own = (getattr(type(callback), name) is not getattr(EngineCallback, name) for name in _HOOKS)
    return callback._options() is not None or not any(own)
