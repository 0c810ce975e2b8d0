"""Runs a batch's ``training_step`` once more under the tracer, and undoes what can be undone."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_gradguard.evidence.traces import Beginning
from lightning_gradguard.hosts.undoing import undone
from lightning_gradguard.source.arguments import parameters_of
from lightning_gradguard.tracing.mode import Enough, recording
from lightning_gradguard.tracing.recorder import Recorder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def replay(trainer: Trainer, beginning: Beginning, recorder: Recorder, passes: int) -> None:
    """Trace the step up to the end of its ``passes``-th backward pass, which leaves every ``.grad`` alone.

    An exception in the step only ends the trace: it may be the very one that is being explained.
    """
    module = trainer.lightning_module
    steppers = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    with undone(module, steppers, beginning, trainer.strategy.root_device, trainer.world_size):
        _mute_side_effects(module)
        with suppress(Enough, Exception), recording(recorder, rehearsed_passes=passes):
            with trainer.precision_plugin.train_step_context():
                output = _call_training_step(module, copy.copy(beginning.data), beginning.place)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if isinstance(loss, Tensor) and module.automatic_optimization:
                recorder.rehearse_backward(loss)


def _call_training_step(module: Any, data: Any, index: int) -> Any:
    """Call ``training_step`` as Lightning does, which passes the index only if it is taken."""
    takes_index = len(parameters_of(module.training_step)) > 1
    return module.training_step(data, index) if takes_index else module.training_step(data)


def _mute_side_effects(module: Any) -> None:
    # `undone` removes these again.
    vars(module).update(log=_nothing, log_dict=_nothing, print=_nothing, manual_backward=Tensor.backward)
    vars(module).update(clip_gradients=_nothing, optimizers=_stepless(module.optimizers))


def _stepless(optimizers: Any) -> Any:
    """Lightning's wrappers count steps, so the replay gets the optimizers themselves."""
    return lambda use_pl_optimizer=True: optimizers(use_pl_optimizer=False)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
