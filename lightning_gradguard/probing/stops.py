"""Holds still the values that a forward takes out of the graph on purpose, as with ``detach``.

Autograd treats them as constants. If finite differences agree once they are constants, the backward is right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_gradguard.probing.copying import operands_in
from lightning_gradguard.source.frames import Stack, current_stack
from lightning_gradguard.tracing.custom_functions import inside_custom_forward


class HeldStops(TorchFunctionMode):
    """Records the stopped values of the first forward that it is entered around, and replays them in later ones.

    Attributes:
        values: What was recorded, in order.
        first_to_move: Where a replay first replaced a value with a different one.
        hooked: Whether the forward put a hook on a tensor, which may change its gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []
        self.first_to_move: Stack | None = None
        self.hooked = False
        self._forwards = 0
        self._position = 0

    def __enter__(self) -> HeldStops:
        self._forwards += 1
        self._position = 0
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.hooked |= func is Tensor.register_hook
        attached = any(tensor.requires_grad for tensor in operands_in([args, list(kwargs.values())]))
        result = func(*args, **kwargs)
        return self._hold(result) if attached and not inside_custom_forward() else result

    def _hold(self, value: Any) -> Any:
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            return type(value)([self._hold(item) for item in value])
        if not _is_stopped(value):
            return value
        if self._forwards == 1:
            self.values.append(_duplicate(value))
            # Detached like its replacement, or the operations on it would be counted in this forward alone.
            return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        if self._position == len(self.values):  # this forward took another branch
            return value
        held = self.values[self._position]
        self._position += 1
        if type(held) is not type(value) or getattr(held, "shape", ()) != getattr(value, "shape", ()):
            return value
        if self.first_to_move is None and not torch.equal(torch.as_tensor(held), torch.as_tensor(value)):
            self.first_to_move = current_stack()
        return _duplicate(held)


def _is_stopped(value: Any) -> bool:
    if isinstance(value, Tensor):
        # A view taken under `no_grad` claims to require a gradient, yet passes none on.
        cut_view = not torch.is_grad_enabled() and value.grad_fn is None and value._base is not None
        return (value.is_floating_point() or value.is_complex()) and (cut_view or not value.requires_grad)
    return isinstance(value, float | complex | np.ndarray)


def _duplicate(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
