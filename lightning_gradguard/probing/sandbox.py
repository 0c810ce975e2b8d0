"""The surroundings in which a copy runs: float64, within its budget, alone, and leaving no trace."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import operands_in
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.probing.precision import widened
from lightning_gradguard.probing.randomness import fixed_randomness

_COMMUNICATING_NAMESPACES = ("c10d", "_c10d", "_dtensor", "symm_mem")


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Undo the caller's ``no_grad``, autocast and compilation for the length of a probe."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(fixed_randomness())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device_type in ("cpu", "cuda", "xpu", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        # cuDNN keeps a dropout state of its own, which can be neither seeded nor restored.
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        yield


@contextmanager
def sandbox(budget: Budget, *, widen: bool = True) -> Iterator[None]:
    """Run one evaluation. Tensors made before it, such as globals, get their values back afterwards."""
    supervisor = _Supervisor(budget, widen)
    try:
        with fixed_randomness(), supervisor:
            yield
    finally:
        for tensor, values in reversed(supervisor.overwritten):
            tensor.data.copy_(values)
        if supervisor.refusal is not None:  # also if the forward caught it
            raise supervisor.refusal


class NoCommunication(internals.TorchDispatchMode):
    """Refuses any operator that would communicate with other ranks."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        _refuse_communication(func)
        return func(*args, **(kwargs or {}))


def _refuse_communication(operator: Any) -> None:
    if operator.namespace.startswith(_COMMUNICATING_NAMESPACES):
        raise Inconclusive(f"it communicates with other ranks (`{operator.name()}`), which a probe never does")


class _Supervisor(internals.TorchDispatchMode):
    """Sees every operator of the forward and the backward before it runs."""

    def __init__(self, budget: Budget, widen: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.refusal: Inconclusive | None = None
        self._budget = budget
        self._widen = widen
        self._own_storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._bytes_in_use = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            _refuse_communication(func)
            self._budget.check_time()
            self._budget.check_workspace(self._bytes_in_use)
        except Inconclusive as refusal:
            self.refusal = refusal
            raise
        kwargs = kwargs or {}
        if func.is_view and func is not torch.ops.aten.lift_fresh.default:  # the latter is `torch.tensor`
            return func(*args, **kwargs)
        written = list(operands_in(list(internals.written_by(func, args, kwargs))))
        for tensor in written:
            if tensor.layout is torch.strided and id(tensor.untyped_storage()) not in self._own_storages:
                self.overwritten.append((tensor.detach(), tensor.detach().clone()))
        keep = [id(tensor) for tensor in written]
        if self._widen:
            result = func(*widened(args, keep), **{name: widened(value, keep) for name, value in kwargs.items()})
            result = widened(result, keep)
        else:
            result = func(*args, **kwargs)
        for tensor in operands_in(result):
            if id(tensor) not in keep and tensor.layout is torch.strided:
                self._own(tensor.untyped_storage())
        return result

    def _own(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            del self._own_storages[key]
            self._bytes_in_use -= size

        if key not in self._own_storages:
            self._own_storages[key] = weakref.ref(storage, release)
            self._bytes_in_use += size
