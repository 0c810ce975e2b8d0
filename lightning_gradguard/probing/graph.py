"""Whether the graph of a forward holds an operator that is inexact by design."""

from __future__ import annotations

from torch import Tensor
from torch.autograd.graph import Node

from lightning_gradguard.common.nodes import walk
from lightning_gradguard.common.records import record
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


@record
class Graph:
    """What a graph says of a mismatch with finite differences.

    Attributes:
        inexact: Describes one of torch's deliberately inexact operators in it; empty if there is none.
        complete: Whether all of it was read.
    """

    inexact: str
    complete: bool


def survey(output: Tensor) -> Graph:
    nodes, complete = walk([output.grad_fn])
    inexact = next(filter(None, map(_inexactness, nodes)), "")
    return Graph(inexact, complete)


def _inexactness(node: Node) -> str:
    function = internals.function_of(node)
    if function is not None and not function.__module__.startswith("torch."):
        return ""
    if option := internals.embedding_option(node):
        return f"an embedding with `{option}`, which alters the gradient on purpose"
    return next((text for part, text in _INEXACT_NODES.items() if part in node.name()), "")
