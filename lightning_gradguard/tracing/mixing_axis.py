"""Follows the batch axis through a list of operations, by their names and shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import prod
from typing import Literal, NamedTuple

Kind = Literal["reshape", "normalisation", "sequence", "statistic", "deliberate"]
"""``"deliberate"`` is all that correct recipes do: BatchNorm, similarities, graphs, mixup, routing."""

RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
PRODUCTS = {"matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "linear"}
_RESIZES = {"cat", "concat", "concatenate", "repeat", "chunk", "split", "split_with_sizes", "slice", "getitem"}
_APPENDS = {"embedding", "one_hot", "unfold", "view_as_real"}
_UNFOLLOWED = {
    "index", "cdist", "outer", "inner", "tensordot", "kron", "rot90", "as_strided", "movedim", "moveaxis", "cov",
    "diag_embed", "quantile", "meshgrid", "broadcast_tensors",
}  # fmt: skip


class Axis(NamedTuple):
    """Where the samples lie. Each has ``run`` consecutive indices, as after flattening the batch and time."""

    position: int
    run: int = 1


@dataclass(slots=True, eq=False)
class Step:
    """One result of an operation, from a trace or from the graph.

    Attributes:
        dims: The axes along which it works; for ``permute``, their new order.
        kind: What it is if the batch axis is among ``dims``.
        layer: It takes its input for the features or the class scores of each sample.
        equation: That of an ``einsum``.
    """

    name: str
    shape: tuple[int, ...]
    inputs: Sequence[Step] = ()
    dims: tuple[int, ...] = ()
    kind: Kind | None = None
    layer: bool = False
    equation: str = ""


class Mixing(NamedTuple):
    kind: Kind
    step: Step


@dataclass
class Reading:
    """What follows from one guess at the batch axis.

    Attributes:
        axes: For each step that depends on the batch; None where the axis was lost.
        seen: Every operation across the samples.
        mistakes: Those whose result is then used as if each sample had its own.
    """

    axes: dict[Step, Axis | None] = field(default_factory=dict)
    seen: list[Mixing] = field(default_factory=list)
    mistakes: list[Mixing] = field(default_factory=list)

    @property
    def merit(self) -> tuple[int, bool]:
        """The better guess can be followed further; of two equals, the one that finds no mistake."""
        return sum(axis is not None for axis in self.axes.values()), not self.mistakes


def follow(steps: Iterable[Step], starts: Mapping[Step, Axis | None], samples: int) -> Reading:
    """Go through ``steps``, which come after their inputs. ``starts`` tells where the batch may enter."""
    reading = Reading()
    axes = reading.axes
    carried: dict[Step, Mixing] = {}
    for step in steps:
        sources = [source for source in step.inputs if source in axes]
        if not sources and step not in starts:
            continue
        followed = {source: axis for source in sources if (axis := axes[source]) is not None}
        axis, dealt = _result(step, followed, len(sources), samples) if sources else (starts[step], False)
        axes[step] = axis
        earlier = {source: carried[source] for source in sources if source in carried}
        if axis is not None or step.name not in PRODUCTS:  # a product over the samples is a statistic of its own
            reading.mistakes += [earlier[source] for source in earlier if _shows(source, step, followed, earlier)]
        candidates = list(earlier.values())
        if dealt and any(each.kind == "reshape" for each in candidates):
            axes[step] = None  # it may well undo the first
        elif kind := "reshape" if dealt else _crossing(step, axes, samples):
            reading.seen.append(Mixing(kind, step))
            (reading.mistakes if kind == "sequence" else candidates).append(reading.seen[-1])
        # A statistic has no batch axis until it is applied to the samples.
        if kept := [each for each in candidates if axes[step] is not None or each.kind == "statistic"]:
            carried[step] = min(kept, key=lambda each: each.kind == "statistic")
    return reading


def _shows(source: Step, step: Step, followed: Mapping[Step, Axis], earlier: Mapping[Step, Mixing]) -> bool:
    """Whether ``step`` shows that the mixing behind ``source`` was not meant."""
    if source not in followed:
        return False
    if earlier[source].kind != "reshape":
        return step.layer  # in a loss it is a ranking, a weight for each sample or a decorrelation
    # The wrong axis is paired with the right one, such as the labels'.
    layouts = {each: (each.shape[axis.position], axis.run) for each, axis in followed.items()}
    return any(layout == layouts[source] for each, layout in layouts.items() if each not in earlier)


def _crossing(step: Step, axes: Mapping[Step, Axis | None], samples: int) -> Kind | None:
    if step.kind is None:
        return None
    operands = step.inputs[: 2 if step.name in ATTENTION else 1]
    for operand in operands if any(each in axes for each in step.inputs) else [step]:
        if (axis := axes.get(operand)) is None or axis.position not in {dim % len(operand.shape) for dim in step.dims}:
            return None
        if step.kind == "sequence" and operand.shape[axis.position] != samples:
            return None  # samples that are packed into one sequence
    return step.kind


def _result(step: Step, followed: Mapping[Step, Axis], sources: int, samples: int) -> tuple[Axis | None, bool]:
    """The batch axis of the result, and whether it only has the right length."""
    if not followed or not step.shape or 0 in step.shape or step.name in _UNFOLLOWED:
        return None, False
    first = next(iter(followed))
    if step.name in RESHAPES or (step.name == "getitem" and prod(first.shape) == prod(step.shape)):
        return _reshaped(first.shape, step.shape, followed[first], samples)
    fitting = max(1, *(each.shape.count(samples) for each in followed))
    if sources > 1 and step.name not in (*_RESIZES, "stack") and step.shape.count(samples) > fitting:
        return None, False  # a table of each sample against each other
    found: set[Axis | None] = set()
    for index, operand in enumerate(step.inputs):
        if (axis := followed.get(operand)) is None:
            continue
        position = _moved(step, index, axis.position)
        if position is None or not 0 <= position < len(step.shape):
            return None, False
        size, resized = step.shape[position], step.name in _RESIZES and all(each in followed for each in step.inputs)
        fits = size == operand.shape[axis.position] or (resized and size % (samples * axis.run) == 0)
        found.add(Axis(position, axis.run) if fits else None)
    return found.pop() if len(found) == 1 else None, False


def _reshaped(before: tuple[int, ...], after: tuple[int, ...], axis: Axis, samples: int) -> tuple[Axis | None, bool]:
    """A reshape keeps the distance between two samples' values, counted in reading order."""
    if prod(before) != prod(after):
        return None, False
    old, new = ([(size, prod(shape[at + 1 :])) for at, size in enumerate(shape)] for shape in (before, after))
    distance = old[axis.position][1] * axis.run
    holders = (
        at for at, (size, stride) in enumerate(new) if not distance % stride + size * stride % (distance * samples)
    )
    holder = next(holders, None)
    if holder is None or after[holder] != samples:
        # Behind the samples, a new axis of their length is more likely to hold features.
        for at, (size, stride) in enumerate(new[:holder]):
            if size == samples and (size, stride) not in old:
                return Axis(at), True
    return None if holder is None else Axis(holder, distance // new[holder][1]), False


def _moved(step: Step, index: int, position: int) -> int | None:
    """Where an axis of the operand at ``index`` lies in the result."""
    name, before, after = step.name, step.inputs[index].shape, step.shape
    rank, added = len(before), len(after) - len(before)
    dims = [dim % max(rank, len(after)) for dim in step.dims]
    if name == "permute":
        return dims.index(position) if position in dims else None
    if name == "transpose":
        return None if len(dims) != 2 else sum(dims) - position if position in dims else position
    if name == "stack":
        return position + (position >= sum(dims))
    if name == "einsum":
        terms, _, result = step.equation.replace(" ", "").partition("->")
        return result.find(terms.split(",")[index][position]) if result and "." not in terms else None
    if name in RECURRENT and before[:-1] != after[:-1]:  # the last state
        return None if position in dims else len(after) - 2
    if name in PRODUCTS:
        side = index - (name in ("addmm", "baddbmm"))
        if (side == 0 and position == rank - 1) or (side == 1 and (name == "linear" or position == max(rank - 2, 0))):
            return None
        return position + (added if side else max(added, 0))
    if name.startswith("conv"):
        return None if position or index else 0
    if name in _APPENDS:
        return None if index else position
    if added >= 0 and name != "getitem":
        return position + added
    if 0 < len(dims) == -added:
        return None if position in dims else position - sum(dim < position for dim in dims)
    # Only the shapes tell which axes are left.
    wide = [at for at, size in enumerate(after) if size != 1]
    ways = [
        kept
        for kept in combinations(range(rank), len(wide))
        if [before[at] for at in kept] == [after[at] for at in wide]
    ]
    places = {wide[kept.index(position)] if position in kept else None for kept in ways}
    return places.pop() if len(places) == 1 else None if places or added else position
