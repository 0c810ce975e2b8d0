"""Gives a Trainer a guard unless it has one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.guard import GradGuard
from lightning_gradguard.hosts.lightning.callback import EngineCallback
from lightning_gradguard.hosts.lightning.packages import EitherCallback
from lightning_gradguard.hosts.loop.intercepts import is_listening

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class GuardAdder(EitherCallback):
    """Waits for ``setup``, since the module's ``configure_callbacks`` may bring a guard, and then takes its place."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        present = cast(Any, trainer).callbacks
        if is_listening() or any(isinstance(callback, GradGuard) for callback in present):
            return
        guard = GradGuard()
        # A check that is a callback of its own keeps its settings.
        taken = {type(callback).__name__ for callback in present if isinstance(callback, Check)}
        guard._members = [check for check in guard._members if type(check).__name__ not in taken]
        cast(Any, trainer).callbacks = [guard if callback is self else callback for callback in present]
        for callback in cast(Any, trainer).callbacks:
            if isinstance(callback, EngineCallback):  # one of them may have taken the lead already
                EngineCallback.setup(callback, trainer, pl_module, stage)
