"""The Lightning side of every callback of ours. On one Trainer, the first passes the hooks on to a shared session."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self, override

from lightning_gradguard.findings import Finding, ProbeResult
from lightning_gradguard.options import Options
from lightning_gradguard.results import Results
from lightning_gradguard.session import Session

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check

    EitherCallback = Callback
else:
    import pytorch_lightning

    class EitherCallback(Callback, pytorch_lightning.Callback):
        """Both packages' Trainers test for their own class."""


# Lightning attaches these bound methods of the module to every callback.
_LENT_BY_LIGHTNING = ("log", "log_dict")
_INSIDE_MANUAL_STEP = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_FOR_ONE_RUN = (*_LENT_BY_LIGHTNING, *_INSIDE_MANUAL_STEP)


class SessionCallback(EitherCallback):
    """Base of ``GradGuard`` and of every check."""

    # Class-level defaults, so that a user's check need not call `super().__init__()`.
    _options: Options | None = None
    _session: Session | None = None
    _results: Results

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        callback._results = Results()
        return callback

    @property
    def findings(self) -> list[Finding]:
        """What the latest ``fit`` found, in order of discovery."""
        return list(self._results.findings)

    @property
    def probes(self) -> list[ProbeResult]:
        """The latest result for each probed subject."""
        return list(self._results.probes)

    def _checks(self) -> Sequence[Check]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """Libraries pickle their callbacks with the model; a live run must not go along."""
        return {key: value for key, value in vars(self).items() if key not in ("_session", *_FOR_ONE_RUN)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Libraries train a copy of their callbacks; the user still asks the original."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        twin._results.original = self._results
        return twin

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        ours = [callback for callback in trainer.callbacks if isinstance(callback, SessionCallback)]  # type: ignore[attr-defined]
        earlier, self._session = self._session, None
        if pl_module.automatic_optimization:
            # Dynamo never meets these hooks then, and shielding them costs more than they do.
            for name in _INSIDE_MANUAL_STEP:
                if getattr(type(self), name) is (hook := getattr(SessionCallback, name)):
                    vars(self)[name] = MethodType(inspect.unwrap(hook), self)
        if self is not ours[0]:
            return
        guards = [(callback._options, callback._results) for callback in ours if callback._options is not None]
        checks = [(check, check._results) for callback in ours for check in callback._checks()]
        self._session = Session(trainer, pl_module, guards, checks)
        if earlier is not None and earlier.is_continued_by(trainer, pl_module):
            self._session.restore(earlier.state())

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.release()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go_of_module()
        if self._session is not None:
            self._session.release()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self._session is None else self._session.state()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._session is not None:
            self._session.restore(state_dict)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._session is not None:
            self._session.begin_batch(trainer, batch, batch_idx)

    # Under manual optimization these three run inside `training_step`, where Dynamo would trace them.
    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._session is not None:
            self._session.before_backward(loss)

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.after_backward()

    @override
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._session is not None:
            self._session.before_optimizer_step()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session is not None:
            self._session.end_batch(outputs)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that returns -1 from `on_train_batch_start` ends the epoch without `on_train_batch_end`.
        if self._session is not None:
            self._session.release()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.end_training()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session is not None:
            self._session.finish()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._session is not None:
            self._session.finish(exception)
        self._let_go_of_module()

    def _let_go_of_module(self) -> None:
        for name in _FOR_ONE_RUN:
            vars(self).pop(name, None)
