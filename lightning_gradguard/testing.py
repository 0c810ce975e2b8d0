"""For your own test suite."""

from __future__ import annotations

import copy
import logging
import math
import warnings
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.checks.constant_loss import ConstantLoss
from lightning_gradguard.common.settings import SettingError, positive_int
from lightning_gradguard.findings import Finding
from lightning_gradguard.guard import GradGuard
from lightning_gradguard.hosts.lightning.packages import PACKAGES, EitherCallback, package_of
from lightning_gradguard.hosts.snapshot import restoring
from lightning_gradguard.probing.randomness import preserved_randomness

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

__all__ = ["assert_trains"]

_WITHOUT_OUTPUT = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def assert_trains(
    module: nn.Module, dataloader: Any, *, steps: int = 150, guard: GradGuard | None = None, **trainer_arguments: Any
) -> list[Finding]:
    """Train briefly, and fail on any warning or error, or if the run was too short to tell.

    The module's weights, buffers, gradients and attributes are put back afterwards, and so are the global random
    generators. No file is written: checkpoint callbacks are left out. A check that does not apply is skipped.

    Args:
        module: A LightningModule.
        dataloader: The training data, or a LightningDataModule.
        steps: How many optimizer steps to train for; under manual optimization, how many batches.
        guard: A configured ``GradGuard``, for instance with ``ignore``. By default, the module's own or a new one.
        **trainer_arguments: Further arguments of the ``Trainer``. It runs on one CPU unless they say otherwise.

    Returns:
        The ``info`` findings.

    Raises:
        AssertionError: With the findings, if any is a warning or an error; or if a check had too few steps to tell.
        ValueError: If an argument is of the wrong kind.

    Example::

        from lightning_gradguard.testing import assert_trains

        def test_my_model_learns(model, dataloader):
            assert_trains(model, dataloader)
    """
    __tracebackhide__ = True
    steps = positive_int("steps", steps)
    if package_of(module, "LightningModule") is None:
        raise SettingError(
            f"`module` must be a LightningModule, not {type(module).__name__}; `explain` takes any module"
        )
    if not isinstance(guard, GradGuard | None):
        raise SettingError(f"`guard` must be a `GradGuard(...)`, not {guard!r}")
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        _quieten_lightning(undo)
        # A lazy layer cannot be made lazy again.
        if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module)
        else:
            undo.enter_context(restoring(module))
        guard = _fit(module, dataloader, steps, guard, trainer_arguments)
    faults = [finding for finding in guard.findings if finding.severity != "info"]
    if faults:
        raise AssertionError("GradGuard found:\n\n" + "\n\n".join(map(str, faults)))
    statuses = guard._engine.statuses() if guard._engine else []
    undecided = [f"{status.check}: {status}" for status in statuses if status.outcome == "too few steps"]
    if undecided or not statuses:
        raise AssertionError("too few steps to tell; raise `steps`\n  " + "\n  ".join(undecided or ["no batch ran"]))
    monitors = [type(c).__name__ for c in guard._checks() if isinstance(c, ConstantLoss) and c.monitor is not None]
    for status in statuses:
        if (
            status.check in monitors
            and status.outcome == "skipped"
            and not status.detail.startswith("the loss is flat")
        ):
            raise AssertionError(f"`ConstantLoss` could not look: {status.detail}")
    return guard.findings


def _fit(module: Any, data: Any, steps: int, guard: GradGuard | None, given: dict[str, Any]) -> GradGuard:
    package: Any = package_of(module, "LightningModule")
    settings: dict[str, Any] = dict.fromkeys(_WITHOUT_OUTPUT, False)
    # It swallows every call, such as `self.logger.experiment.add_scalar`.
    settings["logger"] = package.loggers.logger.DummyLogger()
    settings |= {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, "max_epochs": -1}
    # Schedules take their length from these; `max_steps` would count each of several optimizers.
    if module.automatic_optimization:
        settings["max_steps"] = steps
    with suppress(TypeError, ZeroDivisionError):
        settings["max_epochs"] = math.ceil(steps * given.get("accumulate_grad_batches", 1) / len(data))
    others = [*_listed(given.get("callbacks")), *_listed(module.configure_callbacks())]
    module.configure_callbacks = list
    guard = guard or next((other for other in others if isinstance(other, GradGuard)), None) or GradGuard()
    kept = [other for other in others if not isinstance(other, GradGuard | package.callbacks.Checkpoint)]
    package.Trainer(**{**settings, **given, "callbacks": [*kept, guard, _Limit(steps)]}).fit(module, data)
    return guard


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] * (callbacks is not None)


def _quieten_lightning(undo: ExitStack) -> None:
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", message=".*(many workers|GPU available|logging interval|`val_dataloader`)")
    for name in PACKAGES:
        logger = logging.getLogger(f"{name}.utilities.rank_zero")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)


class _Limit(EitherCallback):
    """Ends a run even if its optimizer never steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._batches = steps, 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches += 1
        trainer.should_stop |= self._batches >= self._steps * trainer.accumulate_grad_batches
