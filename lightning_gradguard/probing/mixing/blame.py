"""Finds the first operation through which one sample reaches another, and says what kind it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import operands_in
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.mixing.trials import Spread, Trial, changes, evaluate, is_dense
from lightning_gradguard.source.frames import Stack, current_stack

Kind = Literal["reshape", "normalisation", "sequence", "statistic", "deliberate"]
"""``"deliberate"`` is all that correct recipes do: BatchNorm, similarities, graphs, mixup, routing."""

_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "unflatten", "flatten"}
_NORMALISATIONS = {"softmax", "log_softmax", "softmin", "gumbel_softmax", "normalize", "layer_norm", "group_norm"}
_SEQUENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward", "scaled_dot_product_attention"}
_STATISTICS = {"mean", "sum", "std", "var", "std_mean", "var_mean", "norm", "max", "min", "amax", "amin", "median"}
_CONTAINED = (Spread.NOWHERE, Spread.OWN_SAMPLE)


@dataclass(frozen=True)
class Leak:
    """Where samples meet.

    Attributes:
        operation: The name of the torch function.
        module: The innermost module around it, relative to the one that was called.
    """

    kind: Kind
    operation: str
    module: str
    stack: Stack


@dataclass(frozen=True)
class _Value:
    """One result of an operation. ``sources`` are the positions of its operands in the record."""

    tensor: Tensor
    operation: str
    sources: tuple[int, ...]
    module: str
    stack: Stack


def first_leak(trial: Trial, budget: Budget) -> Leak | None:
    """Follow a mixed output back. None if there is none, or if the two calls take different branches."""
    before, after = _Record(), _Record()
    outputs = evaluate(trial.before, budget, before.around)
    evaluate(trial.after, budget, after.around)
    values = before.values
    if [value.operation for value in values] != [value.operation for value in after.values]:
        return None
    spreads = [trial.spread(one.tensor, other.tensor) for one, other in zip(values, after.values, strict=True)]
    ends = [before.positions[id(output)] for output in outputs if id(output) in before.positions]
    tainted = _tainted([end for end in ends if spreads[end] is Spread.OTHER_SAMPLES], values, spreads)
    mixed = [position for position in tainted if spreads[position] is Spread.OTHER_SAMPLES]
    if not mixed:
        return None
    first = min(mixed)
    value, origin = values[first], values[min(_tainted([first], values, spreads))]
    kind: Kind = "deliberate"
    if value.operation in _RESHAPES:
        # A reshape only moves values, so more than one sample's worth of changes had met before it.
        moved = changes(value.tensor, after.values[first].tensor)
        if int(moved.sum()) * trial.samples <= moved.numel() and origin.operation in _RESHAPES:
            kind = "reshape"
    elif origin is value and value.operation in _NORMALISATIONS:
        kind = "normalisation"
    elif origin is value and value.operation in _SEQUENCES:
        kind = "sequence"
    elif origin.operation in _STATISTICS:
        kind, value = "statistic", origin
    return Leak(kind, value.operation, value.module, value.stack)


def _tainted(ends: list[int], values: list[_Value], spreads: list[Spread]) -> set[int]:
    """The ends and what they are made of, back to where the change is still within its own sample."""
    found = set(ends)
    while ends:
        sources = {source for source in values[ends.pop()].sources if spreads[source] not in _CONTAINED} - found
        found |= sources
        ends.extend(sources)
    return found


class _Record(TorchFunctionMode):
    """Keeps a copy of every result of a forward."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[_Value] = []
        self.positions: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no id is reused
        self._names: dict[int, str] = {}

    @contextmanager
    def around(self, target: nn.Module) -> Iterator[None]:
        self._names = {id(module): name for name, module in target.named_modules()}
        with self:
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = operands_in([args, list(kwargs.values())])
        sources = tuple(self.positions[id(tensor)] for tensor in operands if id(tensor) in self.positions)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        for tensor in filter(is_dense, operands_in(args[0] if name == "__setitem__" else result)):
            callers = (self._names.get(id(module)) for module, _, _ in internals.running_modules())
            module = next((caller for caller in callers if caller is not None), "")
            self.positions[id(tensor)] = len(self.values)
            self._alive.append(tensor)
            self.values.append(_Value(tensor.clone(), name, sources, module, current_stack()))
        return result
