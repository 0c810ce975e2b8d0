"""Compares weights by a few of their elements, so that no copy of them is kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.evidence.numerics import spread_samples
from lightning_gradguard.evidence.parameters import Floats, Mask
from lightning_gradguard.tracing.magnitudes import unravel

SAMPLE = 64
_DECAY_COSINE = 0.7


class Change(NamedTuple):
    """How each tensor differs between two samples.

    Attributes:
        ratio: The norm of its change over the norm of its values; NaN if the samples cannot be compared.
        share: The share of its elements that have changed; likewise.
        decayed: Whether the change points mostly towards zero.
        size: The root mean square of its values.
    """

    ratio: Floats
    share: Floats
    decayed: Mask
    size: Floats


class WeightSample:
    """A few elements of each of several tensors."""

    def __init__(self, lengths: Sequence[int], values: Floats) -> None:
        self._lengths = lengths
        # Bounded, so that NaN compares equal to itself and no square overflows.
        self._values = np.fmax(np.fmin(values, 1e100), -1e100)

    def change_since(self, earlier: WeightSample) -> Change:
        count = len(self._lengths)
        if self._lengths != earlier._lengths:
            unknown = np.full(count, np.nan)
            return Change(unknown, unknown, np.zeros(count, dtype=bool), unknown)
        owners = np.repeat(np.arange(count), self._lengths)
        old, new = earlier._values, self._values
        step = new - old
        sums = [np.bincount(owners, x, count) for x in (step * step, old * old, new * new, step * old, step != 0)]
        change, before, after = np.sqrt(sums[:3])
        size = np.maximum(before, after)
        lengths = np.where(np.greater(self._lengths, 0), self._lengths, np.nan)  # an unreadable tensor gives no values
        return Change(
            ratio=change / np.where(size > 0, size, np.sign(lengths)),
            share=sums[4] / lengths,
            decayed=-sums[3] > _DECAY_COSINE * change * before,
            size=size / np.sqrt(lengths),
        )

    def cosine(self, earlier: WeightSample, slopes: WeightSample) -> float:
        """Between the change and the gradient, averaged over the tensors that have both; NaN if there is none."""
        if self._lengths != earlier._lengths or len(slopes._lengths) != len(self._lengths):
            return math.nan
        lengths, fitting = np.array(self._lengths), np.equal(self._lengths, slopes._lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths * fitting)
        step = (self._values - earlier._values)[np.repeat(fitting, lengths)]
        slope = slopes._values[np.repeat(fitting, slopes._lengths)]
        dots, steps, slants = (np.bincount(owners, x) for x in (step * slope, step * step, slope * slope))
        sizes = np.sqrt(steps) * np.sqrt(slants)
        return float(np.mean(dots[sizes > 0] / sizes[sizes > 0])) if (sizes > 0).any() else math.nan


def sample_weights(tensors: Sequence[Tensor]) -> Pending[WeightSample]:
    lengths, values = spread_samples(tensors, SAMPLE)
    return Pending(partial(WeightSample, lengths), values)


def touched_elements(weights: Tensor) -> tuple[Tensor, ...] | None:
    """If only their gradient is sparse, an index of the elements where it is largest: an update has to move those."""
    gradient = None if weights.is_sparse else weights.grad
    if gradient is None or not gradient.is_sparse or gradient.is_complex() or not gradient._values().numel():
        return None
    values = gradient._values().detach()
    largest = values.abs().flatten().topk(min(SAMPLE, values.numel())).indices
    entries, *within = unravel(largest, values.shape)
    return *gradient._indices()[:, entries], *within
