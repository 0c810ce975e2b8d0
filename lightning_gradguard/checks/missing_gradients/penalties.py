"""Tells from the graph which parameters the data reaches, and which a penalty on the weights."""

from __future__ import annotations

import re

from lightning_gradguard.evidence.graph import LossGraph, Operation, behind

_ELEMENTWISE = re.compile("Mul|Div|Add|Sub|Pow|Where|Dot|Dist|Maximum|Minimum|.*Loss")
_INDEXING = ("Embedding", "Index", "Gather", "Take")


def reached_by(graph: LossGraph) -> tuple[set[str], set[str]]:
    """The parameters behind the terms that depend on data, and those behind the other terms if there are both."""
    penalties = {term for term in graph.terms.graded if _is_penalty(term)}
    on_data = behind([term for term in graph.terms.graded if term not in penalties]) if penalties else graph.operations
    penalised = behind(list(penalties)) if on_data else ()
    return {each.parameter for each in on_data} - {""}, {each.parameter for each in penalised} - {""}


def _is_penalty(term: Operation) -> bool:
    """Data enters a graph through indices, or as an operand without a gradient that is no mere factor or anchor."""
    pending, seen = [term], {term}
    for operation in pending:
        graded = set(filter(None, operation.inputs))
        if operation.name.startswith(_INDEXING) or operation.name == "Unread":
            return False
        if None in operation.inputs:
            same_shape = operation.shape in {(), *(source.shape for source in graded)}
            if not (same_shape and _ELEMENTWISE.fullmatch(operation.name)):
                return False
        pending += graded - seen
        seen |= graded
    return True
