"""The size of what the first layers are fed, and of the activations in a model whose first loss is huge."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.common.devices import Pending, known
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.baseline import OverChance, compare_with_chance
from lightning_gradguard.evidence.graph import RESHAPES, SELECTIONS, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import ELEMENTS, rows_of
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.magnitudes import sample

Sequel = Literal["normalised", "saturating", "other"]

# The place and saved name of a layer's input, the place of its weight, and the axis of the input's features.
_KINDS = {
    "Addmm": (1, "mat1", 2, -1),
    "Mm": (0, "self", 1, -1),
    "Mv": (0, "self", 1, -1),
    "Convolution": (0, "input", 1, 1),
    "MkldnnRnnLayer": (0, "input", 1, -1),
    "CudnnRnn": (0, "input", 1, -1),
}
_PASSING = RESHAPES | SELECTIONS | {"Add", "UnsafeSplit", "Expand", "Cat", "Relu", "LeakyRelu", "Gelu", "Silu"}
_NORMALISING = re.compile("Norm|^Var|^Std")
_MAX_SEQUELS = 32
_SCALED_DOWN = 0.5
_MAX_FIRST, _MAX_LAYERS = 6, 200
_ROWS, _COLUMNS = 64, 1024
_HIGH_LOSS = 3


@record
class FirstLayer:
    """A layer whose input has no gradient. Its columns are features or channels.

    Attributes:
        weight: The name of its weight.
        size: The root mean square of its input.
        gain: By how much its weights multiply that, if they are unrelated to it.
        swing: The largest distance of a value from the mean of its column.
        largest: The index and the size of the largest column.
        usual: The median size of the columns that vary.
        sequel: What is done with its output.
    """

    weight: str
    size: float
    gain: float
    swing: float
    largest: tuple[int, float]
    usual: float
    sequel: Sequel
    stack: Stack


@record
class Gain:
    """A layer at the first step. ``spread`` is the root mean square of its weight; the rest is as in ``FirstLayer``."""

    weight: str
    size: float
    gain: float
    spread: float
    sequel: Sequel


@record
class Start:
    """The first batch of a run that is not resumed.

    Attributes:
        layers: In the order in which they ran, if the loss is several times chance.
    """

    chance: OverChance
    layers: Sequence[Gain] = ()


class _Layer(NamedTuple):
    operation: Operation
    weight: Operation
    is_first: bool


class LayerReader:
    """Reads the first two graphs, and after that only those that are traced."""

    def __init__(self) -> None:
        self._looks = 0

    def __call__(self, live: LiveGraph) -> Iterator[Pending[object]] | None:
        self._looks += 1
        return _read(live, begins=self._looks == 1 and not live.graph.step) if self._looks <= 2 or live.traced else None


def _read(live: LiveGraph, begins: bool) -> Iterator[Pending[object]]:
    operations = live.graph.operations
    live.note_compiled(operations)
    first_calls: dict[Operation, _Layer] = {}
    for layer in sorted(filter(None, map(_layer, operations)), key=lambda layer: live.order(layer.operation)):
        first_calls.setdefault(layer.weight, layer)
    layers = list(first_calls.values())[:_MAX_LAYERS]
    takers: dict[Operation, list[Operation]] = {}
    for operation in operations:
        for source in operation.graded:
            takers.setdefault(source, []).append(operation)
    for layer in [layer for layer in layers if layer.is_first][:_MAX_FIRST]:
        if read := _numbers(live, layer, _ROWS, _COLUMNS):
            facts = layer.weight.parameter, _sequel(live, layer.operation, takers), live.stack(layer.operation)
            yield Pending(partial(_first_layer, _inputs_of(layer), *facts), *read)
    if begins and (chance := compare_with_chance(live)) is not None:
        if chance.lowest < _HIGH_LOSS:
            yield known(Start(chance))
            return
        found = {layer: read for layer in layers if (read := _numbers(live, layer, 16, 64))}
        known_of = [
            (layer.weight.parameter, _inputs_of(layer), _sequel(live, layer.operation, takers)) for layer in found
        ]
        yield Pending(partial(_start, chance, known_of), *(tensor for read in found.values() for tensor in read))


def _layer(operation: Operation) -> _Layer | None:
    """Only one that uses its weight as it is stored, with no scale or normalisation."""
    if operation.name not in _KINDS:
        return None
    given, _, at, _ = _KINDS[operation.name]
    weight = operation.inputs[at]
    weight = weight and weight.before(RESHAPES)
    return _Layer(operation, weight, operation.inputs[given] is None) if weight and weight.parameter else None


def _inputs_of(layer: _Layer) -> int:
    """How many inputs each unit adds up."""
    operation, shape = layer.operation, layer.weight.shape
    given = operation.inputs[_KINDS[operation.name][2]]
    return given.shape[0] if given and operation.name in ("Addmm", "Mm", "Mv") else math.prod(shape[1:])


def _numbers(live: LiveGraph, layer: _Layer, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
    """Some rows of its input, and the root mean square of its weight."""
    _, name, _, axis = _KINDS[layer.operation.name]
    given, weight = live.saved(layer.operation, name), live.leaf(layer.weight)
    if given is None or weight is None or given.ndim < 2:
        return None
    given = given.movedim(axis, -1)[..., :columns]
    return rows_of(given, max(rows, ELEMENTS // given.shape[-1])), sample(weight, ELEMENTS).square().mean().sqrt()


def _sequel(live: LiveGraph, layer: Operation, takers: dict[Operation, list[Operation]]) -> Sequel:
    if "Rnn" in layer.name:
        return "saturating"
    pending = list(takers.get(layer, ()))
    for taker in pending:
        if taker.name in _PASSING and len(pending) < _MAX_SEQUELS:
            pending += [each for each in takers.get(taker, ()) if each not in pending]
    if any(_NORMALISING.search(taker.name) or abs(live.factor_of(taker)) < _SCALED_DOWN for taker in pending):
        return "normalised"
    return "saturating" if any(taker.name in ("Tanh", "Sigmoid") for taker in pending) else "other"


def _first_layer(
    inputs: int, weight: str, sequel: Sequel, stack: Stack, rows: Floats, spread: Any
) -> FirstLayer | None:
    if not np.isfinite(rows).all():
        return None
    sizes, swings = np.sqrt(np.mean(rows**2, axis=0)), np.abs(rows - rows.mean(axis=0)).max(axis=0)
    varying = sizes[swings > 0]
    return FirstLayer(
        weight=weight,
        size=float(np.sqrt(np.mean(sizes**2))),
        gain=float(spread) * math.sqrt(inputs),
        swing=float(swings.max()) if len(rows) > 1 else math.nan,
        largest=(int(sizes.argmax()), float(sizes.max())),
        usual=float(np.quantile(varying, 0.5, method="lower")) if len(varying) else math.nan,
        sequel=sequel,
        stack=stack,
    )


def _start(chance: OverChance, facts: Sequence[tuple[str, int, Sequel]], *read: Floats) -> Start:
    layers = [
        Gain(weight, float(np.sqrt(np.mean(rows**2))), float(spread) * math.sqrt(inputs), float(spread), sequel)
        for (weight, inputs, sequel), rows, spread in zip(facts, read[::2], read[1::2], strict=True)
    ]
    return Start(chance, layers)
