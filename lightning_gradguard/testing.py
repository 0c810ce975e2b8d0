"""For your own test suite."""

from __future__ import annotations

import copy
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.checks.constant_loss import ConstantLoss
from lightning_gradguard.checks.constant_loss.stuck_loss import NEED_NOT_FALL
from lightning_gradguard.common.settings import SettingError, flag, positive_int
from lightning_gradguard.engine.ignore import IgnoreList
from lightning_gradguard.findings import CheckStatus, Finding
from lightning_gradguard.guard import GradGuard
from lightning_gradguard.hosts.lightning.packages import PACKAGES, EitherCallback, package_of
from lightning_gradguard.hosts.snapshot import restoring
from lightning_gradguard.probing.randomness import preserved_randomness

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

__all__ = ["assert_trains"]

_STEPS, _QUICK_STEPS = 150, 5
_WITHOUT_OUTPUT = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def assert_trains(
    module: nn.Module,
    dataloader: Any = None,
    val_dataloaders: Any = None,
    *,
    train_dataloaders: Any = None,
    datamodule: Any = None,
    steps: int | None = None,
    quick: bool = False,
    guard: GradGuard | None = None,
    **trainer_arguments: Any,
) -> list[Finding]:
    """Train briefly, and fail on an error, on a warning that has not resolved, or if the run could not tell.

    The module's weights, buffers, gradients and attributes are put back afterwards, and so are the global random
    generators. No file is written: checkpoint callbacks are left out. A check that does not apply is skipped.

    Args:
        module: A LightningModule.
        dataloader: The training data, or a LightningDataModule. By default, the module's own.
        val_dataloaders: As in ``Trainer.fit``.
        train_dataloaders: The name that ``Trainer.fit`` has for ``dataloader``.
        datamodule: As in ``Trainer.fit``.
        steps: How many optimizer steps to train for; under manual optimization, how many batches. By default 150.
        quick: Train for five, and fail only on what they prove. Checks that need longer are passed over.
        guard: A configured ``GradGuard``, for instance with ``ignore``. By default, the module's own or a new one.
        **trainer_arguments: Further arguments of the ``Trainer``. It runs on one CPU unless they say otherwise.

    Returns:
        The ``info`` findings, and the warnings that have resolved.

    Raises:
        AssertionError: With the findings; or if a check had too few steps to tell, or the loss was not judged.
        ValueError: If an argument is of the wrong kind.

    Example::

        from lightning_gradguard.testing import assert_trains

        def test_my_model_learns(model, dataloader):
            assert_trains(model, dataloader)
    """
    __tracebackhide__ = True
    default = _QUICK_STEPS if flag("quick", quick) else _STEPS
    steps = positive_int("steps", default if steps is None else steps)
    if package_of(module, "LightningModule") is None:
        raise SettingError(
            f"`module` must be a LightningModule, not {type(module).__name__}; `explain` takes any module"
        )
    if not isinstance(guard, GradGuard | None):
        raise SettingError(f"`guard` must be a `GradGuard(...)`, not {guard!r}")
    if dataloader is not None and train_dataloaders is not None:
        raise SettingError("`train_dataloaders` is another name for `dataloader`; give one of them")
    data = train_dataloaders if dataloader is None else dataloader, val_dataloaders, datamodule
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        _quieten_lightning(undo)
        # A lazy layer cannot be made lazy again.
        if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module)
        else:
            undo.enter_context(restoring(module))
        guard = _fit(module, data, steps, guard, trainer_arguments)
    faults = [
        f for f in guard.findings if f.severity == "error" or (f.severity == "warning" and f.resolved_step is None)
    ]
    if faults:
        raise AssertionError("GradGuard found:\n\n" + "\n\n".join(map(str, faults)))
    statuses = guard._engine.statuses() if guard._engine else []
    if quick and statuses:
        return guard.findings
    # The size of the rate only explains a loss that does not fall, which is judged by itself.
    early = [status for status in statuses if status.outcome == "too few steps" and status.check != "LearningRate"]
    undecided = [f"{status.check}: {status}" for status in early]
    if undecided or not statuses:
        raise AssertionError("too few steps to tell; raise `steps`\n  " + "\n  ".join(undecided or ["no batch ran"]))
    if reason := _why_loss_is_unjudged(guard, statuses):
        raise AssertionError(
            f"the loss was not judged: {reason}\n"
            "  change that for the test, or go without the check: `guard=GradGuard(constant_loss=False)`"
        )
    return guard.findings


def _why_loss_is_unjudged(guard: GradGuard, statuses: Sequence[CheckStatus]) -> str:
    if IgnoreList(guard._options().ignore).drops_all("constant-loss"):
        return ""
    checks = [type(check).__name__ for check in guard._checks() if isinstance(check, ConstantLoss)]
    reasons = [status.detail for status in statuses if status.check in checks and status.outcome == "skipped"]
    return next((reason for reason in reasons if reason not in NEED_NOT_FALL), "")


def _fit(module: Any, data: tuple[Any, ...], steps: int, guard: GradGuard | None, given: dict[str, Any]) -> GradGuard:
    package: Any = package_of(module, "LightningModule")
    settings: dict[str, Any] = dict.fromkeys(_WITHOUT_OUTPUT, False)
    # It swallows every call, such as `self.logger.experiment.add_scalar`.
    settings["logger"] = package.loggers.logger.DummyLogger()
    settings |= {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, "max_epochs": -1}
    # Schedules take their length from these; `max_steps` would count each of several optimizers.
    if module.automatic_optimization:
        settings["max_steps"] = steps
    # An estimate for `setup`, which runs before `_count_epochs_first` can count.
    with suppress(TypeError, ZeroDivisionError):
        settings["max_epochs"] = math.ceil(steps * given.get("accumulate_grad_batches", 1) / len(data[0]))
    if "max_epochs" not in given:
        module.configure_optimizers = partial(_count_epochs_first, module, module.configure_optimizers, steps)
    others = [*_listed(given.get("callbacks")), *_listed(module.configure_callbacks())]
    module.configure_callbacks = list
    guard = guard or next((other for other in others if isinstance(other, GradGuard)), None) or GradGuard()
    kept = [other for other in others if not isinstance(other, GradGuard | package.callbacks.Checkpoint)]
    package.Trainer(**{**settings, **given, "callbacks": [*kept, guard, _Limit(steps)]}).fit(module, *data)
    return guard


def _count_epochs_first(module: Any, configure_optimizers: Callable[[], Any], steps: int) -> Any:
    """Only the Trainer knows the length of an epoch for every kind of data."""
    trainer = module.trainer
    trainer.fit_loop.setup_data()  # as `estimated_stepping_batches` does
    batches, wanted = trainer.num_training_batches, steps * trainer.accumulate_grad_batches
    trainer.fit_loop.max_epochs = math.ceil(wanted / batches) if 0 < batches < math.inf else -1
    return configure_optimizers()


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
        self._steps, self._batches, self._before_epoch = steps, 0, 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches += 1
        trainer.should_stop |= self._batches >= self._steps * trainer.accumulate_grad_batches

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        # A generator that is used up gives empty epochs for ever.
        trainer.should_stop |= self._batches == self._before_epoch
        self._before_epoch = self._batches
