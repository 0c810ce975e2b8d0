"""Takes the arguments that a module really gets in training."""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType

import torch
from torch import nn

from lightning_gradguard.common.devices import is_capturing
from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.probing import internals, watching
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.copying import tensors_in
from lightning_gradguard.probing.limits import Budget, Inconclusive, reason_for
from lightning_gradguard.probing.reach import Returned
from lightning_gradguard.probing.shrinking import smaller_calls


class Capture:
    """While entered, keeps a copy of the module's first call, or of its first with gradients enabled if one follows.

    Attributes:
        call: What was captured, if anything.
        returned: What that call returned.
        obstacle: Why a call could not be kept; empty if none was seen.
    """

    def __init__(self, module: nn.Module, max_elements: int, batch_size: int | None = None) -> None:
        self.call: Call | None = None
        self.returned: Returned | None = None
        self.obstacle = ""
        self._watching = watching.watching_modules([module], self._keep)
        self._max_elements = max_elements
        self._batch_size = batch_size
        self._settled = False

    def __enter__(self) -> Capture:
        self.obstacle = watching.obstacle()
        self._watching.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.__exit__(None, None, None)

    def _keep(self, call: Call, frame: FrameType) -> None:
        if self._settled or (self.call and not torch.is_grad_enabled()):
            return
        self._settled = torch.is_grad_enabled()
        try:
            self.call = keep(call, self._max_elements, self._batch_size)
            self.returned = Returned(frame)
        except (Inconclusive, *OWN_ERRORS) as error:
            self.obstacle = reason_for(error)


def keep(call: Call, max_elements: int, batch_size: int | None) -> Call:
    """A copy of a call's arguments on the CPU, cut to a few samples if they are too large.

    Raises:
        Inconclusive: If they still are, or are no plain tensors.
    """
    if is_capturing():
        raise Inconclusive("it is being captured in a CUDA graph")
    with internals.unobserved(), torch.inference_mode(False):
        for tensor in tensors_in((call.args, call.kwargs)):
            if internals.is_wrapper_tensor(tensor):
                raise Inconclusive(f"it is given a `{type(tensor).__name__}`, which cannot be copied to float64")
        if _elements(call) > max_elements:
            call = next(smaller_calls(call, batch_size), call)
        Budget(max_elements=max_elements).check_size(elements := _elements(call))
        return call.snapshot(max_elements - elements)


def _elements(call: Call) -> int:
    return sum(tensor.numel() for tensor in tensors_in((call.args, call.kwargs)))


def watchable(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that have a ``forward`` in Python."""
    return {
        name: module
        for name, module in modules.items()
        if not isinstance(module, torch.jit.ScriptModule) and type(module).forward is not nn.Module.forward
    }
