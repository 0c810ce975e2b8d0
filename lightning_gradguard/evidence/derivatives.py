"""Applies torch's own derivative formulas to a finished graph.

A node that is called directly runs no hook, frees nothing and writes no ``.grad``, unlike one that autograd calls.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.common.nodes import DDP_SINK, walk
from lightning_gradguard.tracing.magnitudes import is_readable

_RAW = "_raw_saved_"
_Sources = dict[Any, list[Any]]


def unpacked(node: Any, name: str) -> list[Tensor] | None:
    """The tensors that a node has saved under a name; None if they cannot be read.

    Unpacking through a hook would run the user's code, and under a checkpoint the forward pass.
    """
    try:
        raw = getattr(node, f"{_RAW}{name}", None)
        if any(getattr(each, "unpack_hook", True) is not None for each in _listed(raw)):
            return None
        tensors = [each for each in _listed(getattr(node, f"_saved_{name}")) if each is not None]
    except RuntimeError:  # it was changed in place or freed, which the backward pass is about to say
        return None
    plain = all(type(each) in (Tensor, nn.Parameter) and is_readable(each) for each in tensors)
    return tensors if plain else None


def gradients_at(start: Any, gradient: Tensor, wanted: Collection[Any]) -> Iterator[tuple[Any, Tensor]] | None:
    """The gradient for the first result of each wanted node that it reaches. None if a node on the way is not plain."""
    between = _between(start, wanted)
    if not all(_is_plain(node) for node, sources in between.items() if sources):
        return None
    return _run(between, {start: {0: gradient}}, wanted)


def _between(start: Any, wanted: Collection[Any]) -> _Sources:
    """The nodes on the ways from the start to the wanted ones, each before its sources on those ways."""
    if set(wanted) == {start}:
        return {start: []}
    # A node that ran before all the wanted ones does not lead to them.
    earliest = min(node._sequence_nr() for node in wanted)
    nodes = walk([start], wanted=lambda node: node._sequence_nr() >= earliest).nodes
    known = set(nodes)
    sources = {node: [source for source, _ in node.next_functions if source in known] for node in nodes}
    between: _Sources = {}
    for node in TopologicalSorter(sources).static_order():
        if (onward := [source for source in sources[node] if source in between]) or node in wanted:
            between[node] = onward
    return dict(reversed(between.items()))


def _run(between: _Sources, due: dict[Any, dict[int, Tensor]], wanted: Collection[Any]) -> Iterator[tuple[Any, Tensor]]:
    for node, sources in between.items():
        incoming = due.pop(node, {})
        if node in wanted and 0 in incoming:
            yield node, incoming[0]
        if not incoming or not sources:
            continue
        given = tuple(map(incoming.get, range(len(node._input_metadata))))
        with torch.no_grad():
            outgoing = given if type(node).__name__ == DDP_SINK else node(*given)
        for (source, slot), part in zip(
            node.next_functions, outgoing if isinstance(outgoing, tuple) else [outgoing], strict=True
        ):
            if part is not None and source in sources:
                result, sums = source._input_metadata[slot], due.setdefault(source, {})
                part = part.sum_to_size(result.shape).to(result.dtype)
                sums[slot] = sums[slot] + part if slot in sums else part
        given, outgoing, part = (), None, None


def _is_plain(node: Any) -> bool:
    kind: type = type(node)
    names = _saved_names(kind)
    if names is None or any(result.is_nested_tensor for result in node._input_metadata):
        return False
    return all(unpacked(node, name) is not None for name in names)


@cache
def _saved_names(kind: type) -> list[str] | None:
    """None unless the nodes of this kind are torch's own."""
    if kind.__name__ == DDP_SINK:
        return []
    if getattr(torch._C._functions, kind.__name__, None) is not kind:
        return None
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def _listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
