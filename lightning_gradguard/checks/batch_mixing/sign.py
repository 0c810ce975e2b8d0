"""Says from the finished graph whether samples may be mixed by mistake. It shows no data, so this is a guess."""

from __future__ import annotations

import re
from collections.abc import Sequence
from graphlib import TopologicalSorter

from lightning_gradguard.evidence.graph import LossGraph, Operation
from lightning_gradguard.tracing.mixing_axis import PRODUCTS, Axis, Kind, Reading, Step, follow

_NAMES = {
    **dict.fromkeys(("UnsafeView", "ReshapeAlias", "AsStrided"), "view"),
    **dict.fromkeys(("MkldnnRnnLayer", "CudnnRnn", "MiopenRnn", "LstmMps"), "lstm"),
    **dict.fromkeys(("UnsafeSplit", "SplitWithSizes", "UnsafeSplitWithSizes"), "split"),
    "T": "transpose",
}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("softmax", "logsoftmax", "nativelayernorm"), "normalisation"),
    # On a CPU, a GRU is a loop over the unbound steps.
    **dict.fromkeys(("lstm", "unbind", "scaled_dot_product_attention"), "sequence"),
    "linalgvectornorm": "statistic",
}
_ATTENTION = re.compile(r"ScaledDotProduct\w*Attention")
_LAYERS = {*PRODUCTS, "convolution", "lstm", "embedding", "embeddingbag"}
_NO_GRADIENT = Step("", ())


def mixing_sign(graph: LossGraph) -> frozenset[tuple[Kind, str]]:
    """The kinds and names of the suspect operations."""
    steps: dict[Operation | None, Step] = {None: _NO_GRADIENT}
    ordered: list[Step] = []
    for operation in TopologicalSorter({each: each.inputs for each in graph.operations}).static_order():
        if operation is not None:
            inputs = [steps[each] for each in operation.inputs]
            for index, shape in operation.later_results.items():
                source = inputs[index]
                inputs[index] = Step(source.name, shape, [source], source.dims if source.name == "lstm" else ())
                ordered.append(inputs[index])
            steps[operation] = _step(operation, inputs)
            ordered.append(steps[operation])
    if not graph.samples:
        return frozenset()
    first = _reading(ordered, graph.samples, position=0)
    # The samples may lie on the second axis instead.
    if not first.mistakes or _reading(ordered, graph.samples, position=1).merit > first.merit:
        return frozenset()
    return frozenset((kind, step.name) for kind, step in first.mistakes)


def _reading(steps: Sequence[Step], counts: Sequence[int], position: int) -> Reading:
    count = counts[-1] if position else counts[0]
    starts = {step: axis for step in steps if (axis := _start(step, count, position, counts))}
    reading = follow(steps, starts, count)
    reading.mistakes += [each for each in reading.seen if each.kind == "reshape"]
    return reading


def _step(operation: Operation, inputs: list[Step]) -> Step:
    name = _NAMES.get(operation.name, operation.name.lower())
    step = Step(name, operation.shape, inputs, operation.dims, _KINDS.get(name), name in _LAYERS or name == "nllloss")
    if _ATTENTION.match(operation.name):
        step.name, step.dims, step.kind, step.inputs = "scaled_dot_product_attention", (-2,), "sequence", inputs[:2]
    elif name in ("bmm", "baddbmm") and step.shape[-1] == step.shape[-2]:  # attention that is not fused
        step.dims, step.kind, step.name, step.inputs = (-2,), "sequence", "bmm", inputs[-2:]
    elif name == "lstm":
        step.inputs = inputs[:1]
    elif operation.name == "T":
        step.dims = (0, 1) if len(step.shape) == 2 else ()
    return step


def _start(step: Step, count: int, position: int, counts: Sequence[int]) -> Axis | None:
    """Where the samples lie in the result of a first layer, if the batch has them at ``position``."""
    # `matmul` flattens the leading axes around `mm`, and only its result shows their order.
    unflattened = step.name == "view" and step.inputs[0].name == "mm"
    if not (step.name in _LAYERS or unflattened) or len(step.shape) < 2:
        return None
    if step.name in PRODUCTS and step.inputs[step.name == "addmm"].name == "parameter":
        return None
    if step.name == "embedding" and step.shape[0] == 1:  # of positions
        return None
    rows, leading = step.shape[0], step.shape[:-1][:2]
    if step.name in ("addmm", "convolution"):
        if position:
            return Axis(0) if rows == counts[0] * count and step.name == "addmm" else None
        return Axis(0, rows // count) if rows and rows % count == 0 else None
    if position:
        return Axis(1) if leading == (counts[0], count) else None
    return Axis(leading.index(count)) if count in leading else None
