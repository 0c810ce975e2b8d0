"""Finds, in a trace, the first operation that mixes samples by mistake."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightning_gradguard.common.records import record
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.mixing_axis import ATTENTION, PRODUCTS, RECURRENT, Axis, Kind, Step, follow
from lightning_gradguard.tracing.record import BATCH, Trace, Value, ancestors

_SOFTMAXES = {"softmax", "log_softmax", "softmin", "gumbel_softmax"}
_STATISTICS = {"mean", "sum", "std", "var", "std_mean", "var_mean", "norm", "max", "min", "amax", "amin", "median"}
KINDS: Mapping[str, Kind] = {
    **dict.fromkeys((*_SOFTMAXES, "normalize", "layer_norm", "group_norm"), "normalisation"),
    **dict.fromkeys(RECURRENT | ATTENTION, "sequence"),
    **dict.fromkeys(_STATISTICS, "statistic"),
}
"""What each operation is if it works across the samples."""
_RENAMED = {
    **dict.fromkeys(("t", "mT", "mH", "adjoint", "swapaxes", "swapdims", "transpose_copy"), "transpose"),
    **dict.fromkeys(("T", "H", "permute_copy"), "permute"),
}
_LAYERS = {*PRODUCTS, *RECURRENT, *ATTENTION, "einsum"}
_BATCH_FIRST = 8  # its position among a recurrent function's arguments
# Their other operands are indices or parts, whose axes need not be the result's.
_FIRST_ONLY = ("setitem", "index_", "scatter", "masked_scatter", "masked_select", "put", "take", *RECURRENT)


@record
class Leak:
    """Where samples meet.

    Attributes:
        operation: The name of the torch function.
        module: The innermost module around it.
    """

    kind: Kind
    operation: str
    module: str
    stack: Stack

    @classmethod
    def at(cls, value: Value, kind: Kind) -> Leak:
        return cls(kind, value.name, value.site.module or "", value.site.stack)


def traced_leak(trace: Trace, samples: Sequence[int]) -> Leak | None:
    """None too where the batch axis cannot be followed. ``samples`` are the numbers that the batch may have."""
    steps: dict[Value, Step] = {}
    # A statistic that is kept in a buffer is a hand-written BatchNorm's.
    kept = set(ancestors(value for value in trace.values if value.state and value.name))
    for value in sorted(ancestors(trace.losses), key=lambda value: value.index):
        step = steps[value] = _step(value, [steps[source] for source in value.inputs])
        if step.kind == "statistic" and (value in kept or not value.smooth):
            step.kind = None
    batch = [step for value, step in steps.items() if not value.name and value.flow & BATCH and step.shape]
    if samples and batch and not any(count in step.shape[:2] for count in samples for step in batch):
        # They were counted in another batch.
        samples = [size for size in batch[0].shape[:2] if size > 1 and all(size in step.shape[:2] for step in batch)]
    guesses = [(count, at) for at in (0, 1) for count in samples if any(_holds(step, count, at) for step in batch)]
    readings = [follow(steps.values(), _starts(batch, *guess), guess[0]) for guess in guesses]
    # A second axis may have that length by chance, so it only clears, unless nothing else can hold the samples.
    if not readings or max(readings, key=lambda reading: reading.merit) is not readings[0]:
        return None
    count, position = guesses[0]
    if position and not all(
        step.shape == (count,) or (_holds(step, count, 1) and step.shape[0] % count) for step in batch
    ):
        return None
    mistakes = {step: kind for kind, step in readings[0].mistakes}
    leaks = [Leak.at(value, mistakes[step]) for value, step in steps.items() if step in mistakes]
    return min(leaks, key=lambda leak: leak.kind == "statistic", default=None)


def _holds(step: Step, count: int, position: int) -> bool:
    return len(step.shape) > 1 and step.shape[position] == count


def _starts(batch: Sequence[Step], count: int, position: int) -> dict[Step, Axis | None]:
    labels = {step: Axis(0) for step in batch if step.shape == (count,)}
    return {step: Axis(position) if _holds(step, count, position) else labels.get(step) for step in batch}


def _step(value: Value, inputs: list[Step]) -> Step:
    name, lost = value.name.removesuffix("_"), Step("index", value.shape, inputs)
    if value.unseen and len(set(value.shape)) < len(value.shape):  # it may have swapped two axes
        return lost
    if value.options is None or not inputs:  # a number, a Function's result, or memory written through another tensor
        return Step("copy", value.shape, inputs[:1]) if inputs and inputs[0].shape == value.shape else lost
    step = Step(_RENAMED.get(name, name), value.shape, inputs, _dims(name, value), KINDS.get(name))
    data = [source for source in value.inputs if source.flow & BATCH]
    if name == "getitem" and len(inputs) > 1:
        return Step("embedding", value.shape, inputs[1:]) if value.inputs[0].state else lost
    if name.startswith(_FIRST_ONLY):
        if value.inputs[0] not in data:
            return lost
        step.inputs = inputs[:1]
    elif name in ATTENTION:
        if value.shape[:-1] != inputs[0].shape[:-1]:  # the weights
            return lost
        # A fourth operand from the batch is a mask, which may keep the samples apart.
        step.inputs, step.kind = inputs[:2], None if len(data) > 3 else step.kind
    elif name == "einsum":
        step.equation = str(value.options.get(0, ""))
    if name in ("cross_entropy", "nll_loss"):
        step.layer = len(inputs[0].shape) > 1 and any(not target.smooth for target in data)
    elif name in _LAYERS or name.startswith("conv"):
        step.layer = any(source.flow > BATCH and source not in data for source in value.inputs)
    return step


def _dims(name: str, value: Value) -> tuple[int, ...]:
    options, axes = value.options or {}, tuple(range(len(value.inputs[0].shape)))
    given = _integers([options[key] for key in options if isinstance(key, int) or key.startswith(("dim", "axis"))])
    match name:
        case _ if name in RECURRENT:
            return (1 if options.get(_BATCH_FIRST) else 0,)
        case _ if name in ATTENTION:
            return (0,) if name == "multi_head_attention_forward" else axes[-2:-1]
        case _ if name in _SOFTMAXES and not given:
            return (0 if len(axes) in (1, 3) else 1,)  # torch's own guess
        case _ if name in _STATISTICS and set(value.shape) <= {1}:
            return given or axes
        case "T" | "H":
            return axes[::-1]
        case "t" | "mT" | "mH" | "adjoint":
            return axes[-2:]
        case "getitem":
            return axes[: len(given)]
        case "layer_norm":
            return axes[-len(given) :]
        case "group_norm":
            return axes[1:]
        case "norm" | "linalg_norm" | "linalg_vector_norm" | "cosine_similarity" | "kthvalue":
            return _integers([options.get("dim", options.get(2))])
    return given[:1] if name == "select" else given


def _integers(options: Sequence[object]) -> tuple[int, ...]:
    parts = (part for option in options for part in (option if isinstance(option, tuple | list) else [option]))
    return tuple(part for part in parts if type(part) is int)
