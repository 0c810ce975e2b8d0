"""The one walk of autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

# Freeing a chain of nodes that Python has seen takes a C frame for each, and a long one overflows the stack.
MAX_NODES = 10_000


class Walk(NamedTuple):
    """Nodes of a graph, those nearest to the roots first.

    Attributes:
        complete: No node was left out.
    """

    nodes: list[Any]
    complete: bool


def walk(roots: Iterable[Any], limit: int = MAX_NODES) -> Walk:
    """At most ``limit`` of the nodes that the roots lead to. A root may be None."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(nodes)
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                if len(nodes) >= limit:
                    return Walk(nodes, False)
                seen.add(source)
                nodes.append(source)
    return Walk(nodes, True)
