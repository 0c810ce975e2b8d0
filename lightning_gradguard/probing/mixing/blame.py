"""Finds the first operation through which one sample reaches another, and says what kind it is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from typing_extensions import override

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.mixing.trials import Spread, Trial, changes, evaluate, is_dense
from lightning_gradguard.tracing.mixing import KINDS, Leak
from lightning_gradguard.tracing.mixing_axis import RESHAPES, Kind
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.record import Site, Value
from lightning_gradguard.tracing.recorder import Recorder

_CONTAINED = (Spread.NOWHERE, Spread.OWN_SAMPLE)


def first_leak(trial: Trial, budget: Budget) -> Leak | None:
    """Follow a mixed output back. None if there is none, or if the two calls take different branches."""
    before, ends = _results(trial.before, budget)
    after, _ = _results(trial.after, budget)
    if [value.name for value in before] != [value.name for value in after]:
        return None
    pairs = dict(zip(before, zip(before.values(), after.values(), strict=True), strict=True))
    spreads = {value: trial.spread(*pair) for value, pair in pairs.items()}
    tainted = _tainted([end for end in ends if spreads.get(end) is Spread.OTHER_SAMPLES], spreads)
    value = next((value for value in tainted if spreads[value] is Spread.OTHER_SAMPLES), None)
    if value is None:
        return None
    origin = _tainted([value], spreads)[0]
    kind: Kind = "deliberate"
    if value.name in RESHAPES:
        # A reshape only moves values, so more than one sample's worth of changes had met before it.
        moved = changes(*pairs[value])
        if int(moved.sum()) * trial.samples <= moved.numel() and origin.name in RESHAPES:
            kind = "reshape"
    elif origin is value or KINDS.get(origin.name) == "statistic":
        kind, value = KINDS.get(origin.name, kind), origin
    return Leak.at(value, kind)


def _tainted(ends: list[Value], spreads: Mapping[Value, Spread]) -> list[Value]:
    """The ends and what they are made of, in order, back to where the change is still within its own sample."""
    found = set(ends)
    while ends:
        sources = {source for source in ends.pop().inputs if spreads.get(source, Spread.NOWHERE) not in _CONTAINED}
        ends.extend(sources - found)
        found |= sources
    return sorted(found, key=lambda value: value.index)


def _results(call: Call, budget: Budget) -> tuple[dict[Value, Tensor], list[Value]]:
    """The result of each operation of a copy, and which of them it returns."""
    recorders: list[_KeepingRecorder] = []

    @contextmanager
    def around(copy: nn.Module) -> Iterator[None]:
        recorders.append(_KeepingRecorder(copy))
        # As a decorator, since the tracer skips what our own code has torch run.
        vars(copy)["forward"] = recording(recorders[0], patch=False)(copy.forward)
        try:
            yield
        finally:
            del vars(copy)["forward"]

    outputs = evaluate(call, budget, around)
    (recorder,) = recorders
    if recorder.trace.error is not None:
        raise recorder.trace.error
    return recorder.results, recorder.inputs_of("", outputs, {}, Site())


class _KeepingRecorder(Recorder):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, {}, (), step=0, deep=False)
        self.results: dict[Value, Tensor] = {}

    @override
    def _describe(self, value: Value, tensor: Tensor) -> Value:
        if value.name and is_dense(tensor):
            self.results[value] = tensor.clone()
        return super()._describe(value, tensor)
