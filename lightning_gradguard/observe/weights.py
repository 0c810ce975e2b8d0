"""Tells whether weights move, without keeping a copy of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.observe.numerics import checksums, fetch_vectors, spread_sample
from lightning_gradguard.observe.observations import Floats, Mask
from lightning_gradguard.observe.parameters import Parameters

_SAMPLE = 64
_DECAY_COSINE = 0.7


class WeightSample:
    """A few elements of each of several tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        pieces = [spread_sample(tensor, _SAMPLE) for tensor in tensors]
        self._count = len(pieces)
        self._owners = np.repeat(np.arange(len(pieces)), [piece.shape[0] for piece in pieces])
        # Bounded, so that NaN compares equal to itself and no square overflows.
        self._values = np.fmax(np.fmin(fetch_vectors(pieces), 1e100), -1e100)

    def change_since(self, earlier: WeightSample) -> Floats:
        """The norm of each tensor's change over the norm of its values; NaN if they cannot be compared."""
        if not np.array_equal(self._owners, earlier._owners):
            return np.full(self._count, np.nan)
        change, before, after = map(self._norms, (self._values - earlier._values, earlier._values, self._values))
        size = np.maximum(before, after)
        return change / np.where(size > 0, size, 1)

    def share_changed_since(self, earlier: WeightSample) -> Floats:
        changed = np.bincount(self._owners, self._values != earlier._values, minlength=self._count)
        return changed / np.maximum(np.bincount(self._owners, minlength=self._count), 1)

    def decayed_since(self, earlier: WeightSample) -> Mask:
        """Whether each tensor's change points mostly towards zero."""
        if not np.array_equal(self._owners, earlier._owners):
            return np.zeros(self._count, dtype=bool)
        change = self._values - earlier._values
        inwards = -np.bincount(self._owners, change * earlier._values, minlength=self._count)
        return inwards > _DECAY_COSINE * self._norms(change) * self._norms(earlier._values)

    def _norms(self, values: Floats) -> Floats:
        return np.sqrt(np.bincount(self._owners, values * values, minlength=self._count))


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
        earlier, self._sample = self._sample, WeightSample([parameters.tensors[index] for index in present])
        change, share = np.full((2, len(parameters)), np.nan)
        if parameters is self._parameters:
            change[present] = self._sample.change_since(earlier)
            if not np.isnan(change[present]).any():
                share[present] = self._sample.share_changed_since(earlier)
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
