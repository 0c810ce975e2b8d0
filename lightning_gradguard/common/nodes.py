"""The one walk of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

DDP_SINK = "_DDPSinkBackward"
"""With `find_unused_parameters`, the loss passes through this node unchanged."""
# Bounds the time. The stack is safe at any length; see `link`.
MAX_NODES = 10_000
# A chain of this many takes about 100 kB of stack to free, so a short walk writes nothing.
_MAX_UNLINKED = 500


class Walk(NamedTuple):
    """Nodes of a graph, those nearest to the roots first.

    Attributes:
        complete: No node was left out.
    """

    nodes: list[Any]
    complete: bool


def walk(roots: Iterable[Any], limit: int = MAX_NODES, wanted: Callable[[Any], bool] | None = None) -> Walk:
    """At most ``limit`` of the nodes that the roots lead to, through ``wanted`` nodes if given. A root may be None."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(nodes)
    for count, node in enumerate(nodes):
        if count >= _MAX_UNLINKED:
            link(node)
        for source, _ in node.next_functions:
            if source is not None and source not in seen and (wanted is None or wanted(source)):
                if len(nodes) >= limit:
                    return Walk(nodes, False)
                seen.add(source)
                nodes.append(source)
    return Walk(nodes, True)


def link(node: Any) -> None:
    """Make a long chain of nodes safe to free.

    torch frees a node that Python has seen by recursion, at about 200 bytes of stack each, which a long chain
    overflows. Once a node holds its sources in a Python container, Python frees them, and it bounds its recursion.
    """
    if sources := node.next_functions:
        node.metadata["gradguard sources"] = sources
