"""Histograms with one bucket per power of two, which heavy tails cannot flatten."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.observe.numerics import fetch, fetch_vectors, spread_sample, stored_values
from lightning_gradguard.observe.observations import Sample
from lightning_gradguard.signals import Histogram

_SAMPLE = 4096
_SMALLEST_SAMPLE = 256
_OCTAVES_BELOW_BULK = 12


def samples(gradients: Mapping[str, Tensor], step: int, loss_scale: float, pieces: int) -> list[Sample]:
    """Sample gradients, of which this rank has one of several ``pieces`` each."""
    values = {name: stored_values(gradient.detach()) for name, gradient in gradients.items()}
    values = {name: value for name, value in values.items() if value.numel()}
    taken = [spread_sample(value, max(_SAMPLE // pieces, _SMALLEST_SAMPLE)) for value in values.values()]
    extremes = fetch([bound for value in values.values() for bound in torch.aminmax(value)]).reshape(-1, 2)
    parts = np.split(fetch_vectors(taken), np.cumsum([len(part) for part in taken])[:-1].astype(int))
    return [
        Sample(name, step, part / loss_scale, bounds / loss_scale, value.numel() / len(part))
        for (name, value), part, bounds in zip(values.items(), parts, extremes, strict=False)
    ]


def merged(samples: Sequence[Sample]) -> list[tuple[int, Histogram]]:
    """One histogram for each gradient and step that has a finite value."""
    groups: dict[tuple[int, str], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.step, sample.name), []).append(sample)
    counted = ((step, _count(name, group)) for (step, name), group in groups.items())
    return [(step, histogram) for step, histogram in counted if histogram is not None]


def _count(name: str, pieces: Sequence[Sample]) -> Histogram | None:
    sample = np.concatenate([piece.values for piece in pieces])
    extremes = np.concatenate([piece.extremes for piece in pieces])
    weight = np.repeat([piece.weight for piece in pieces], [len(piece.values) for piece in pieces])
    finite = np.isfinite(sample)
    sample, weight = sample[finite], weight[finite]
    if not len(sample):
        return None
    known = [float(sample.min()), float(sample.max()), *extremes[np.isfinite(extremes)].tolist()]
    minimum, maximum = min(known), max(known)
    top = int(np.frexp(max(-minimum, maximum))[1])
    # The finest bucket follows the bulk, however far above it the extremes are.
    octaves = np.frexp(sample[sample != 0])[1]
    bulk = int(np.median(octaves)) if len(octaves) else top
    powers = np.ldexp(1.0, np.arange(max(bulk - _OCTAVES_BELOW_BULK, np.finfo(float).minexp), top))
    edges = np.concatenate([-powers[::-1], powers])
    edges = np.append(edges[(edges >= minimum) & (edges < maximum)], maximum)
    counts = np.bincount(np.searchsorted(edges, sample), weight, minlength=len(edges))
    # An empty bucket is needed only to mark where the next full one begins.
    keep = (counts > 0) | np.append(counts[1:] > 0, True)
    with np.errstate(over="ignore"):
        squares = float(np.square(sample) @ weight)
    return Histogram(
        name=name,
        minimum=minimum,
        maximum=maximum,
        total=float(sample @ weight),
        total_of_squares=squares,
        edges=edges[keep].tolist(),
        counts=counts[keep].tolist(),
    )
