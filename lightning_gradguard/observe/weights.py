"""Tells whether weights move, without keeping a copy of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.observe.numerics import checksums, spread_samples
from lightning_gradguard.observe.observations import Floats, Mask
from lightning_gradguard.observe.parameters import Parameters

_SAMPLE = 64
_DECAY_COSINE = 0.7


class Change(NamedTuple):
    """How each tensor differs between two samples.

    Attributes:
        ratio: The norm of its change over the norm of its values; NaN if the samples cannot be compared.
        share: The share of its elements that have changed; likewise.
        decayed: Whether the change points mostly towards zero.
    """

    ratio: Floats
    share: Floats
    decayed: Mask


class WeightSample:
    """A few elements of each of several tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._lengths, values = spread_samples(tensors, _SAMPLE)
        # Bounded, so that NaN compares equal to itself and no square overflows.
        self._values = np.fmax(np.fmin(values, 1e100), -1e100)

    def change_since(self, earlier: WeightSample) -> Change:
        count = len(self._lengths)
        if self._lengths != earlier._lengths:
            return Change(np.full(count, np.nan), np.full(count, np.nan), np.zeros(count, dtype=bool))
        owners = np.repeat(np.arange(count), self._lengths)
        old, new = earlier._values, self._values
        step = new - old
        sums = [np.bincount(owners, x, count) for x in (step * step, old * old, new * new, step * old, step != 0)]
        change, before, after = np.sqrt(sums[:3])
        size = np.maximum(before, after)
        return Change(
            ratio=change / np.where(size > 0, size, 1),
            share=sums[4] / np.maximum(self._lengths, 1),
            decayed=-sums[3] > _DECAY_COSINE * change * before,
        )


class Moves(NamedTuple):
    moved: Mask
    still: Mask
    share: Floats

    @classmethod
    def unknown(cls, count: int) -> Moves:
        return cls(np.zeros(count, dtype=bool), np.zeros(count, dtype=bool), np.full(count, np.nan))


class Movement:
    """Compares the weights from one window to the next."""

    def __init__(self) -> None:
        self._parameters: Parameters | None = None
        self._sample = WeightSample([])
        self._checksums: dict[int, tuple[float, ...]] = {}

    def measure(self, parameters: Parameters) -> Moves:
        """What is proven about each parameter since the last call."""
        present = np.flatnonzero(parameters.sizes > 0)
        earlier, self._sample = self._sample, WeightSample([parameters.tensors[index] for index in present.tolist()])
        change, share = np.full((2, len(parameters)), np.nan)
        if parameters is self._parameters:
            change[present], share[present], _ = self._sample.change_since(earlier)
        self._parameters = parameters
        moved, still = change > 0, change == 0
        # A sample misses the few rows of an embedding that a step touches, so it cannot prove stillness.
        unproven = still & (parameters.sizes > _SAMPLE // 2)
        still &= ~unproven
        doubtful = [int(index) for index in np.flatnonzero(unproven) if parameters.tensors[index].requires_grad]
        known = self._checksums
        self._checksums = dict(zip(doubtful, checksums([parameters.tensors[i] for i in doubtful]), strict=True))
        for index in known.keys() & self._checksums.keys():
            still[index] = known[index] == self._checksums[index]
            moved[index] = not still[index]
        return Moves(moved, still, share)
