"""Tells a gradient that is merely inexact from one that is wrong, by how far it is off."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_gradguard.probing.copying import operands_in
from lightning_gradguard.probing.differences import Comparison
from lightning_gradguard.probing.experiment import Experiment
from lightning_gradguard.probing.limits import TOO_SLOW, OverBudget
from lightning_gradguard.tracing.custom_functions import inside_custom_forward

# About what a few operations in bfloat16 do to any gradient.
_ROUNDING = 0.007
# An adjoint or an implicit gradient is that of the exact solution, which the solver only approaches.
_SOLVER = 0.1
# A loop over chunks repeats these on its running total, and solves nothing.
_COLLECTING = ("add", "__add", "__radd", "__iadd", "cat", "copy", "__setitem", "__getitem", "max", "min", "logaddexp")


def why_approximate(comparison: Comparison, experiment: Experiment) -> str:
    """Why a mismatch does not matter to training; empty if it does."""
    try:
        iterates = is_iterative(experiment)
        if not all(comparison.is_within(each, _SOLVER if iterates else _ROUNDING) for each in experiment.variables):
            return ""
    except OverBudget as limit:
        # The mismatch is proven, but nobody has asked to hear of one that may be slight.
        if str(limit) == TOO_SLOW:
            raise
        return ""
    if iterates:
        return "its forward iterates, and a solver's gradient is only as exact as its solution"
    return "that is no more than half precision does to a gradient"


def is_iterative(experiment: Experiment) -> bool:
    """Whether a Function's forward feeds an operation with what came of that same operation."""
    if experiment.call.function is None:
        return False
    loops = _Loops()
    experiment.within(lambda _: loops).output({})
    return loops.found


class _Loops(TorchFunctionMode):
    """Gives each place in the code a bit, and each tensor the bits of all that it was computed by."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False
        self._bits: dict[object, int] = {}
        self._history = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found or not inside_custom_forward():
            return result
        history = 0
        for tensor in operands_in([args, list((kwargs or {}).values())]):
            history |= self._history.get(tensor, 0)
        name = getattr(func, "__name__", "")
        if isinstance(result, Tensor) and (not name.startswith(_COLLECTING) or name.startswith(("addm", "addc"))):
            bit = self._bits.setdefault(_place(), 1 << len(self._bits))
            self.found, history = bool(history & bit), history | bit
        for tensor in operands_in(result):
            self._history[tensor] = history
        return result


def _place() -> object:
    """The whole stack, since a helper that is called from two lines is no loop."""
    frame: Any = sys._getframe(1)
    place = []
    while frame is not None:
        place.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return tuple(place)
