"""Layers whose units start as copies of each other, and whether they part."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import ParameterTable
from lightning_gradguard.tracing.fits import is_plain
from lightning_gradguard.tracing.magnitudes import unobserved

# Of how far the weights have moved. Lanes of a vector unit may round differently.
_ALIKE = 1e-3


@record
class Copies:
    """A weight whose units are all alike.

    Attributes:
        units: How many it has.
        start: The one value that it began with, or NaN.
        moved: It has changed since.
    """

    units: int
    start: float
    moved: bool


@record
class EqualUnits:
    """As of the end of a window.

    Attributes:
        weights: By name, those whose units began alike and still are.
        whole: No weight of the model began otherwise.
    """

    weights: Mapping[str, Copies]
    whole: bool = False


@dataclass
class _Watched:
    axis: int
    ends: tuple[float, float]
    moved: bool = False


class SymmetryReader:
    """Compares two elements of each weight at the start. Only where those are equal does it read more."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] | None = None
        self._whole = False

    def read(self, table: ParameterTable) -> None:
        """Before an update, with the gradients in place."""
        if self._watched == {}:
            return
        with unobserved(), torch.no_grad():
            named = table.named()
            first, watched = self._watched is None, self._watched or self._begin(table)
            present = [name for name in watched if name in named and is_plain(named[name])]
            self._watched = {}
            readings = results([_spread(named[name], watched[name].axis) for name in present])
            for name, (spread, *ends) in zip(present, readings, strict=True):
                each = watched[name]
                each.ends = (ends[0], ends[1]) if first else each.ends
                distance = max(abs(now - then) for now, then in zip(ends, each.ends, strict=True))
                each.moved |= distance > 0
                if spread <= _ALIKE * distance:
                    self._watched[name] = each
            self._whole &= not first or len(self._watched) == len(watched)

    def take(self, table: ParameterTable) -> EqualUnits:
        watched, named = self._watched or {}, table.named() if self._watched else {}
        weights = {
            name: Copies(
                named[name].shape[each.axis], each.ends[0] if len(set(each.ends)) == 1 else math.nan, each.moved
            )
            for name, each in watched.items()
            if name in named
        }
        return EqualUnits(weights, self._whole)

    def _begin(self, table: ParameterTable) -> dict[str, _Watched]:
        parameters, named = table.parameters, table.named()
        names = parameters.select(parameters.matrices & ~parameters.embeddings)
        # A matrix of the user's own is applied as `x @ w`, with a unit in each column.
        axes = {name: 0 if "weight" in name.rpartition(".")[2] else -1 for name in names}
        axes = {
            n: axis
            for n, axis in axes.items()
            if named[n].requires_grad and is_plain(named[n]) and named[n].shape[axis] > 1
        }
        pairs = [named[name].movedim(axis, -1)[(0,) * (named[name].ndim - 1)][:2] for name, axis in axes.items()]
        equal = results([Pending(lambda pair: bool(pair[0] == pair[1]), pair) for pair in pairs])
        self._whole = all(equal)
        return {name: _Watched(axis, (0, 0)) for (name, axis), alike in zip(axes.items(), equal, strict=True) if alike}


def _spread(weight: Tensor, axis: int) -> Pending[list[float]]:
    """The largest difference between two units, and the lowest and highest element."""
    lowest, highest = weight.amin(axis), weight.amax(axis)
    return Pending(
        lambda read: list(read.tolist()), torch.stack([(highest - lowest).max(), lowest.min(), highest.max()])
    )
