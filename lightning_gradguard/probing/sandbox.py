"""The surroundings in which a copy runs: on the CPU, in float64, within its budget, and leaving no trace."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.common.failures import deferred_signals
from lightning_gradguard.common.overlapping import overlapping
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import operands_in
from lightning_gradguard.probing.limits import Budget, Inconclusive, NotPure
from lightning_gradguard.probing.precision import widened
from lightning_gradguard.probing.randomness import preserved_randomness, seeded_globally, seeded_like
from lightning_gradguard.probing.result_sizes import result_exceeds
from lightning_gradguard.tracing.eager import eager

_COMMUNICATING_NAMESPACES = ("c10d", "_c10d", "_dtensor", "symm_mem")
_CPU, _META = torch.device("cpu"), torch.device("meta")
_NUMBERS = (bool, int, float)
_DETACH, _NEW_TENSOR = torch.ops.aten.detach.default, torch.ops.aten.lift_fresh.default


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Hold back signals, and undo this thread's ``no_grad``, autocast, modes and hooks, for the length of a probe."""
    with ExitStack() as stack:
        stack.enter_context(deferred_signals())
        stack.enter_context(internals.without_observers())
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(internals.without_autocast())
        yield


@overlapping
@contextmanager
def unconfined() -> Iterator[None]:
    """What code that is not plainly pure needs around it. Other threads see these settings while they last."""
    with preserved_randomness(), warnings.catch_warnings(), eager():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def sandbox(budget: Budget, *, widen: bool = True, like: Supervisor | None = None) -> Iterator[Supervisor]:
    """Run one evaluation. Tensors made before it, such as globals, keep their values, unless made under ``like``."""
    supervisor = like or Supervisor(budget, widen)
    supervisor.reseed()
    budget.refusal = None
    try:
        with ExitStack() as stack:
            if not budget.confined:
                stack.enter_context(seeded_globally())
            stack.enter_context(supervisor)
            yield supervisor
    finally:
        for storage, values in supervisor.overwritten.values():
            storage.copy_(values)
        refusal, budget.refusal = budget.refusal, None
        if refusal is not None:  # also if the forward caught it
            raise refusal


def in_sandbox() -> bool:
    return any(isinstance(mode, Supervisor) for mode in internals.dispatch_modes())


class NoCommunication(internals.ThreadMode):
    """Refuses any operator that would communicate with other ranks."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if refusal := _communication(func):
            raise refusal
        return func(*args, **(kwargs or {}))


def _communication(operator: Any) -> Inconclusive | None:
    if operator.namespace.startswith(_COMMUNICATING_NAMESPACES):
        return Inconclusive(f"it communicates with other ranks (`{operator.name()}`), which a probe never does")
    return None


class Supervisor(internals.ThreadMode):
    """Sees every operator of the forward and the backward before it runs."""

    def __init__(self, budget: Budget, widen: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.overwritten: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._budget = budget
        self._widen = widen
        self._own_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._bytes_in_use = 0

    def reseed(self) -> None:
        self._generator = seeded_like(torch.Generator)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        budget, kwargs = self._budget, kwargs or {}
        if func.namespace != "aten" and (refusal := _communication(func)):
            budget.refuse(refusal)
        budget.check_time()
        budget.check_workspace(self._bytes_in_use)
        if func is _DETACH and budget.confined and self._is_foreign(args[0]):
            func = torch.ops.aten.clone.default  # or `.numpy()` would give a way to write to it
        if func.is_view and func is not _NEW_TENSOR:
            return func(*args, **kwargs)
        if kwargs or not all(type(each) in _NUMBERS or (isinstance(each, Tensor) and each.is_cpu) for each in args):
            args, kwargs = self._on_cpu(args), {name: self._on_cpu(value) for name, value in kwargs.items()}
        written = list(operands_in(list(internals.written_by(func, args, kwargs)))) if internals.writes(func) else []
        for tensor in filter(self._is_foreign, written):
            self._save(tensor.untyped_storage())
        keep = [id(tensor) for tensor in written]
        if self._widen:
            args, kwargs = widened(args, keep), {name: widened(value, keep) for name, value in kwargs.items()}
        if not written and result_exceeds(budget.workspace - self._bytes_in_use, func, args, kwargs):
            budget.check_workspace(budget.workspace + 1)
        result = self._run(func, args, kwargs)
        result = widened(result, keep) if self._widen else result
        for tensor in operands_in(result):
            if id(tensor) not in keep and tensor.layout is torch.strided:
                self._own(tensor.untyped_storage())
        return result

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.has_tag(operator, torch.Tag.nondeterministic_seeded):
            if (given := internals.with_generator(operator, args, kwargs, self._generator)) is None:
                with self:  # it draws through other operators, which take one
                    return internals.run_past_modes(operator, args, kwargs)
            args, kwargs = given
        return internals.run_quietly(operator, args, kwargs)

    def _on_cpu(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value.is_cpu or value.is_meta else self._budget.on_cpu(value).clone()
        if type(value) in (tuple, list):
            return type(value)(map(self._on_cpu, value))
        if isinstance(value, torch.Generator) and value.device != _CPU:
            return self._generator
        return _CPU if isinstance(value, torch.device) and value != _META else value

    def _is_foreign(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and id(tensor.untyped_storage()) not in self._own_storages

    def _save(self, storage: torch.UntypedStorage) -> None:
        if self._budget.confined:
            self._budget.refuse(NotPure("it writes to a tensor that is too large to copy"))
        if id(storage) not in self.overwritten:
            self._bytes_in_use += storage.nbytes()
            self._budget.check_workspace(self._bytes_in_use)
            self.overwritten[id(storage)] = storage, storage.clone()

    def _own(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            del self._own_storages[key]
            self._bytes_in_use -= size

        if key not in self._own_storages:
            self._own_storages[key] = weakref.ref(storage, release)
            self._bytes_in_use += size
