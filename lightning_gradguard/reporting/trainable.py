"""Says in a line or two which weights learn."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from lightning_gradguard.common import names
from lightning_gradguard.evidence.graph import RESHAPES, LossGraph
from lightning_gradguard.evidence.parameters import Mask, Parameters

_MAX_LISTED = 5
_UNITS = ((10**9, "B"), (10**6, "M"), (10**4, "k"))


def what_trains(parameters: Parameters, frozen: Mask, output: Sequence[str]) -> list[str]:
    """``output`` has the frozen layers that the loss may be computed from."""
    total, trainable = int(parameters.sizes.sum()), int(parameters.sizes[~frozen].sum())
    if not frozen.any() or not trainable:
        return [f"trainable: {'all' if trainable else 'none of'} {_amount(total)} weights"]
    share = trainable / total
    percent = "over 99%" if share > 0.99 else f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
    learning, still = (
        _folded(names.outermost(parameters.select(mask), parameters.names)) for mask in (~frozen, frozen)
    )
    which = f"all but {_listed(still)}" if share > 0.5 and len(still) < len(learning) else _listed(learning)
    return [
        f"trainable: {percent} of {_amount(total)} weights: {which}",
        *[f"the output layer {' or '.join(f'`{name}`' for name in output)} is frozen"] * bool(output),
    ]


def frozen_output(parameters: Parameters, frozen: Mask, graph: LossGraph) -> list[str]:
    """The last frozen matrices that fit, if no layer just before the loss has a weight that learns."""
    layers = [each for each in graph.tail if each.is_layer]
    if not layers or any(source.before(RESHAPES).parameter for layer in layers for source in layer.graded):
        return []
    widths = {layer.shape[1] for layer in layers if None in layer.inputs and len(layer.shape) > 1}
    matrices = zip(parameters.names, parameters.shapes, frozen & parameters.matrices, strict=True)
    fitting = [name for name, shape, still in matrices if still and shape[0] in widths]
    return [name.removesuffix(".weight") for name in fitting[-3:]]


def _folded(modules: Sequence[str]) -> list[str]:
    """Names that differ only in their numbers are given once."""
    patterns = [re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in modules]
    counts, first = Counter(patterns), dict(zip(reversed(patterns), reversed(modules), strict=True))
    return [f"`{first[each]}`" if count == 1 else f"{count} of `{each}`" for each, count in counts.items()]


def _listed(entries: Sequence[str]) -> str:
    """The last is kept, since it is likely to be the head."""
    if len(entries) > _MAX_LISTED:
        entries = [*entries[: _MAX_LISTED - 2], f"{len(entries) - _MAX_LISTED + 1} more", entries[-1]]
    return ", ".join(entries)


def _amount(count: int) -> str:
    count = int(float(f"{count:.3g}")) if count >= _UNITS[-1][0] else count
    return next(
        (f"{count / (1000 if unit == 'k' else size):.3g}{unit}" for size, unit in _UNITS if count >= size), f"{count:,}"
    )
