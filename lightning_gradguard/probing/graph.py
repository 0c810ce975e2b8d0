"""What the autograd graph of a forward is made of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from lightning_gradguard.probing import internals

# Operators of torch whose backward is, by design, not the derivative of their forward.
_INEXACT_NODES = {
    "CtcLoss": "the CTC loss, whose backward assumes normalised log-probabilities",
    "Cholesky": "a Cholesky factor, whose backward assumes a symmetric input",
    "Eigh": "`eigh`, whose backward assumes a symmetric input",
    "FakeQuantize": "fake quantisation, whose backward passes straight through",
    "FusedMovingAvgObsFq": "fake quantisation, whose backward passes straight through",
    "StandardGamma": "a Gamma sample, whose gradient is right on average only",
    "_Dirichlet": "a Beta or Dirichlet sample, whose gradient is right on average only",
    "NormalBackward": "`torch.normal`, which passes no gradient to its mean and deviation",
}


@dataclass(frozen=True)
class Graph:
    """The parts of a graph that can disagree with finite differences.

    Attributes:
        functions: The custom Functions in it.
        inexact: Describes one of torch's deliberately inexact operators in it; empty if there is none.
    """

    functions: tuple[type[Function], ...]
    inexact: str


def survey(output: Tensor) -> Graph:
    return Graph(tuple(functions_in(output)), next(filter(None, map(_inexactness, _nodes(output))), ""))


def functions_in(output: Tensor) -> list[type[Function]]:
    """The custom Functions and operators that a tensor's gradient passes through."""
    return list(dict.fromkeys(filter(None, map(internals.function_of, _nodes(output)))))


def _nodes(output: Tensor) -> Iterator[Node]:
    seen: set[Node] = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def _inexactness(node: Node) -> str:
    function = internals.function_of(node)
    if function is not None and not function.__module__.startswith("torch."):
        return ""
    if option := internals.embedding_option(node):
        return f"an embedding with `{option}`, which alters the gradient on purpose"
    return next((text for part, text in _INEXACT_NODES.items() if part in node.name()), "")
