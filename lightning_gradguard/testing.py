"""For your own test suite."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Sized
from contextlib import ExitStack, suppress
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import Trainer
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.callback import EitherCallback
from lightning_gradguard.findings import Finding
from lightning_gradguard.guard import GradGuard
from lightning_gradguard.probing.randomness import preserved_randomness
from lightning_gradguard.settings import SettingError, positive_int
from lightning_gradguard.snapshot import restoring

__all__ = ["assert_trains"]

_WITHOUT_OUTPUT = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def assert_trains(
    module: nn.Module, dataloader: Any, *, steps: int = 150, guard: GradGuard | None = None, **trainer_arguments: Any
) -> list[Finding]:
    """Train briefly, and fail unless every check has looked and found nothing wrong.

    The module's weights, buffers, gradients and attributes are put back afterwards, and so are the global random
    generators. No file is written.

    Args:
        module: A LightningModule.
        dataloader: The training data, or a LightningDataModule.
        steps: How many optimizer steps to train for; under manual optimization, how many batches.
        guard: A configured ``GradGuard``, for instance with ``ignore``.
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
    if not isinstance(module, lightning.pytorch.LightningModule | pytorch_lightning.LightningModule):
        raise SettingError(
            f"`module` must be a LightningModule, not {type(module).__name__}; `explain` takes any module"
        )
    if not isinstance(guard, GradGuard | None):
        raise SettingError(f"`guard` must be a `GradGuard(...)`, not {guard!r}")
    guard = guard or GradGuard()
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings(
            "ignore", message=".*(many workers|GPU available|no logger configured|`val_dataloader`)"
        )
        # A lazy layer cannot be made lazy again.
        if any(is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module)
        else:
            undo.enter_context(restoring(module))
        _trainer(module, dataloader, steps, guard, trainer_arguments).fit(module, dataloader)  # type: ignore[arg-type]
    faults = [finding for finding in guard.findings if finding.severity != "info"]
    if faults:
        raise AssertionError("GradGuard found:\n\n" + "\n\n".join(map(str, faults)))
    statuses = guard._session.statuses() if guard._session else []
    undecided = [f"{status.check}: {status}" for status in statuses if status.outcome == "too few steps"]
    if undecided or not statuses:
        raise AssertionError("too few steps to tell; raise `steps`\n  " + "\n  ".join(undecided or ["no batch ran"]))
    return guard.findings


def _trainer(module: Any, data: Any, steps: int, guard: GradGuard, given: dict[str, Any]) -> Trainer:
    package: Any = lightning.pytorch if isinstance(module, lightning.pytorch.LightningModule) else pytorch_lightning
    settings: dict[str, Any] = dict.fromkeys(_WITHOUT_OUTPUT, False)
    settings |= {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, "max_epochs": -1}
    # Schedules take their length from these; `max_steps` would count each of several optimizers.
    if module.automatic_optimization:
        settings["max_steps"] = steps
    elif isinstance(data, Sized):
        with suppress(TypeError, ZeroDivisionError):
            settings["max_epochs"] = math.ceil(steps / len(data))
    own = given.get("callbacks") or []
    callbacks = [*(own if isinstance(own, list) else [own]), guard, _Limit(steps)]
    trainer: Trainer = package.Trainer(**{**settings, **given, "callbacks": callbacks})
    return trainer


class _Limit(EitherCallback):
    """Ends a run even if its optimizer never steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._batches = steps, 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._batches += 1
        trainer.should_stop |= self._batches >= self._steps * trainer.accumulate_grad_batches
