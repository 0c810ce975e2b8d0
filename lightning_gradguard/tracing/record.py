"""What a trace holds. It keeps no tensor and no autograd node alive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import attrgetter, or_

from lightning_gradguard.source.frames import Stack

BATCH = 1
"""The bit of the training batch. Parameters have the higher bits."""
MAX_OPERATIONS = 200_000
_MAX_OF_A_LINE = 32


def too_large() -> OverflowError:
    return OverflowError(f"the step has more than {MAX_OPERATIONS} operations")


@dataclass(slots=True)
class Site:
    """Where an operation ran.

    Attributes:
        stack: The frames outside the frameworks.
        callee: The framework function that the innermost of them had called, such as ``sample``.
        module: The name of the innermost running module.
        function: The name of the ``autograd.Function`` whose forward was running.
        function_call: The frames that had called it.
        compiled: It ran inside compiled code, where frames do not give the user's lines.
    """

    stack: Stack = ()
    callee: str = ""
    module: str | None = None
    function: str = ""
    function_call: Stack = ()
    compiled: bool = False

    @property
    def in_torch_layer(self) -> bool:
        """Whether the innermost frame called one of torch's own modules, such as a ``Sequential``."""
        return bool(self.module) and self.callee.endswith("call_impl")


@dataclass(slots=True)
class Fit:
    """How well predictions match their targets in one batch.

    Attributes:
        error: The loss.
        chance: The loss of the best constant prediction.
        description: What ``chance`` is, in words.
        spread: How much predictions vary between samples, relative to what matters to the loss.
        agreement: How clearly predictions vary with their own targets, in standard errors, however little they vary.
        broadcast: The two shapes, if every prediction was compared with every target.
        only_class: The class that is predicted for every sample, if there is one.
    """

    error: float
    chance: float
    description: str
    spread: float
    agreement: float
    broadcast: str = ""
    only_class: int | None = None


@dataclass(slots=True, eq=False)
class Value:
    """One state of a tensor, or a number or array that was taken out of one.

    Attributes:
        name: The operation that made it; empty for a tensor that the trace found ready.
        flow: The bits of the parameters that influence it in any way.
        real: The bits of the parameters that autograd reaches from it.
        smooth: It has floating-point or complex elements.
        no_grad: If gradients were off, where they were last switched off.
        escaped: It is a Python or numpy object.
        state: It is a parameter or buffer.
        frozen: It is a parameter that requires no gradient.
        numbers: The operation's Python operands that came from no known tensor.
        options: Its integers, flags and strings, by position among the arguments or by keyword.
        computed_operand: One of ``numbers`` is not a literal.
        largest: In a deep trace, the largest magnitude; NaN or infinite if an element is.
        spread: In a deep trace, for a layer's output: the variation between rows, relative to their size.
        hooked_at: Where a gradient hook was registered on it.
        unseen: It came out of code that the tracer does not look into. It is taken to depend on all that went in.
        placements: Those of a ``DTensor``, whose magnitudes are of this rank's piece.
    """

    index: int
    name: str
    site: Site
    inputs: tuple[Value, ...] = field(default=(), repr=False)
    flow: int = 0
    real: int = 0
    smooth: bool = True
    shape: tuple[int, ...] = ()
    no_grad: Stack | None = None
    escaped: bool = False
    state: bool = False
    frozen: bool = False
    numbers: tuple[float, ...] = ()
    options: Mapping[int | str, object] | None = None
    computed_operand: bool = False
    largest: float | None = None
    spread: float | None = None
    fit: Fit | None = None
    hooked_at: Stack = ()
    unseen: bool = False
    placements: str = ""

    @property
    def applies_weights(self) -> bool:
        """Whether a trainable parameter is an operand, as in a layer."""
        return any(source.state and source.real for source in self.inputs)


@dataclass(slots=True, eq=False)
class Node:
    """An autograd node in a deep trace. Magnitudes are None where no gradient came or went.

    Attributes:
        value: The value whose operation made the node.
        parameter: The bit of the parameter, if the node stands for one.
        edges: For each input of the operation, the node and the output of it that the gradient goes to.
        incoming: The largest magnitude of the gradient for each output of the operation.
        outgoing: The same for each edge.
        backward: The ``backward`` function of a custom ``autograd.Function``.
    """

    name: str
    value: Value | None
    parameter: int = 0
    edges: list[tuple[Node, int] | None] = field(default_factory=list, repr=False)
    incoming: list[float | None] = field(default_factory=list)
    outgoing: list[float | None] = field(default_factory=list)
    backward: object = None


@dataclass
class Pass:
    """One call of ``backward``. ``nodes`` is filled in a deep trace."""

    loss: Value
    nodes: list[Node] = field(default_factory=list)


@dataclass
class Trace:
    """The record of one step.

    Attributes:
        deep: Magnitudes were measured too.
        bits: The bit of each parameter, by name.
        classes: The class of each module, by name.
        calls: Where each module that ran was first seen running.
        erasures: In a deep trace, where gradients were cleared or zeroed after a backward pass.
        overwrites: In a deep trace, where parameters were written to, other than by an optimizer.
        created: The parameters that were made during the step and got a gradient: their name if any, and origin.
        differentiated: The bits of the parameters that were inputs to ``autograd.grad``.
        opaque: Compiled code ran, so that some operations are missing.
        communicated: How many values there were when the step's own code first ran a collective.
        error: What went wrong in the tracer itself.
    """

    step: int
    deep: bool
    bits: dict[str, int]
    classes: dict[str, type] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    calls: dict[str, Stack] = field(default_factory=dict)
    erasures: list[tuple[int, Stack]] = field(default_factory=list)
    overwrites: list[tuple[int, Stack]] = field(default_factory=list)
    created: list[tuple[str, Value]] = field(default_factory=list)
    differentiated: int = 0
    opaque: bool = False
    communicated: int | None = None
    error: Exception | None = None

    @property
    def losses(self) -> list[Value]:
        return [backward.loss for backward in self.passes]

    @property
    def reached(self) -> int:
        """The parameters that autograd reaches from a loss."""
        return union(loss.real for loss in self.losses)

    def mask(self, names: Iterable[str]) -> int:
        return sum({self.bits.get(name, 0) for name in names})

    def names(self, mask: int) -> list[str]:
        return [name for name, bit in self.bits.items() if bit & mask]

    @cached_property
    def consumers(self) -> dict[Value, list[Value]]:
        consumers: dict[Value, list[Value]] = {}
        for value in self.values:
            for source in value.inputs:
                consumers.setdefault(source, []).append(value)
        return consumers


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def few_of_each_line(values: Iterable[Value]) -> list[Value]:
    """Bounds an analysis that takes a walk for each value. A long loop repeats its lines, and says nothing new."""
    counts: Counter[Stack] = Counter()
    few = []
    for value in values:
        counts[value.site.stack] += 1
        if counts[value.site.stack] <= _MAX_OF_A_LINE:
            few.append(value)
    return few


def ancestors(
    values: Iterable[Value], through: Callable[[Value], Iterable[Value]] = attrgetter("inputs")
) -> Iterator[Value]:
    """The values and all that they were computed from, each once. ``through`` gives the inputs to follow."""
    pending = list(dict.fromkeys(values))
    seen = set(pending)
    while pending:
        value = pending.pop()
        yield value
        fresh = [source for source in dict.fromkeys(through(value)) if source not in seen]
        seen.update(fresh)
        pending += fresh
