"""Gradient histograms with one bucket per power of two, which heavy tails cannot flatten."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import (
    FROZEN,
    NO_GRADIENT,
    if_readable,
    spread_samples,
    stacked,
    stored_values,
    widened,
)
from lightning_gradguard.evidence.parameters import Floats, ParameterTable

_SAMPLE = 4096
_SMALLEST_SAMPLE = 256
_OCTAVES_BELOW_BULK = 12
_LOWEST_OCTAVE = np.finfo(float).minexp


@record
class HistogramSettings:
    """The arguments of ``GradientHistograms``."""

    every_n_steps: int
    max_parameters: int


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """The finite values of one tensor, counted in buckets that end at ``edges``."""

    name: str
    minimum: float
    maximum: float
    total: float
    total_of_squares: float
    edges: Sequence[float]
    counts: Sequence[float]


@record
class Sample:
    """Some values of a gradient, each standing for ``weight`` elements, and its exact extremes."""

    name: str
    step: int
    values: Floats
    extremes: Floats
    weight: float


class HistogramReader:
    """Samples the gradients of at most ``max_parameters``, of which this rank has one of several ``pieces`` each.

    Attributes:
        trainable: How many parameters there were to choose from.
        samples: Those that have not been taken, by step and name.
    """

    def __init__(self, max_parameters: int, pieces: int) -> None:
        self.max_parameters, self.trainable = max_parameters, 0
        self._count = max(_SAMPLE // pieces, _SMALLEST_SAMPLE)
        self.samples: dict[tuple[int, str], Sample] = {}

    def read(self, table: ParameterTable, norms: Floats, step: int, loss_scale: float) -> None:
        trainable = np.flatnonzero(norms != FROZEN)
        self.trainable = len(trainable)
        chosen = [index for index in evenly(trainable, self.max_parameters).tolist() if norms[index] != NO_GRADIENT]
        # A batch with several backward passes gives each parameter's gradient in one of them.
        named = [(table.names[i], table.tensors[i].grad) for i in chosen if (step, table.names[i]) not in self.samples]
        read = [(name, if_readable(_with_extremes, gradient)) for name, gradient in named if gradient is not None]
        values = {name: each for name, each in read if each is not None}
        lengths, taken = spread_samples([value for value, _ in values.values()], self._count)
        ends = stacked([end for _, ends in values.values() for end in ends])
        sampled, extremes = Pending(lambda *arrays: arrays, taken, ends).result()
        parts = np.split(sampled, np.cumsum(lengths)[:-1].astype(int))
        for (name, (value, _)), part, bounds in zip(values.items(), parts, extremes.reshape(-1, 2), strict=False):
            weight = value.numel() / max(len(part), 1)
            self.samples[step, name] = Sample(name, step, part / loss_scale, bounds / loss_scale, weight)

    def take(self) -> list[Sample]:
        samples, self.samples = self.samples, {}
        return list(samples.values())


def _with_extremes(gradient: Tensor) -> tuple[Tensor, Sequence[Tensor]] | None:
    values = stored_values(gradient.detach())
    return (values, torch.aminmax(widened(values))) if values.numel() else None


def evenly(indices: NDArray[np.intp], limit: int) -> NDArray[np.intp]:
    """At most ``limit`` of the indices, spread over all of them."""
    return indices if len(indices) <= limit else indices[np.linspace(0, len(indices) - 1, limit).round().astype(int)]


def merged(samples: Sequence[Sample]) -> list[tuple[int, Histogram]]:
    """One histogram for each gradient and step that has a finite value."""
    groups: dict[tuple[int, str], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.step, sample.name), []).append(sample)
    counted = ((step, _count(name, group)) for (step, name), group in groups.items())
    return [(step, histogram) for step, histogram in counted if histogram is not None]


def _count(name: str, pieces: Sequence[Sample]) -> Histogram | None:
    parts = [(np.sort(piece.values[np.isfinite(piece.values)]), piece.weight) for piece in pieces]
    parts = [(values, weight) for values, weight in parts if len(values)]
    if not parts:
        return None
    known = [bound for piece in pieces for bound in piece.extremes.tolist() if math.isfinite(bound)]
    known += [float(values[end]) for values, _ in parts for end in (0, -1)]
    minimum, maximum = min(known), max(known)
    edges = _edges(np.concatenate([values for values, _ in parts]), minimum, maximum)
    up_to = np.sum([weight * values.searchsorted(edges, side="right") for values, weight in parts], axis=0).tolist()
    counts = [later - earlier for earlier, later in pairwise([0.0, *up_to])]
    # An empty bucket is needed only to mark where the next full one begins.
    kept = [index for index, (count, following) in enumerate(pairwise([*counts, 1.0])) if count or following]
    with np.errstate(over="ignore"):
        return Histogram(
            name=name,
            minimum=minimum,
            maximum=maximum,
            total=sum(weight * float(values.sum()) for values, weight in parts),
            total_of_squares=sum(weight * float(values @ values) for values, weight in parts),
            edges=[edges[index] for index in kept],
            counts=[counts[index] for index in kept],
        )


def _edges(sample: Floats, minimum: float, maximum: float) -> list[float]:
    """The finest bucket follows the bulk, however far above it the extremes are."""
    sizes = np.abs(sample[sample != 0])
    top = math.frexp(max(-minimum, maximum))[1]
    bulk = math.frexp(np.partition(sizes, len(sizes) // 2)[len(sizes) // 2])[1] if len(sizes) else top
    powers = [math.ldexp(1.0, octave) for octave in range(max(bulk - _OCTAVES_BELOW_BULK, _LOWEST_OCTAVE), top)]
    edges = [-power for power in reversed(powers)] + powers
    return [*(edge for edge in edges if minimum <= edge < maximum), maximum]
