"""Histograms with one bucket per power of two, which heavy tails cannot flatten."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_gradguard.observe.numerics import fetch, fetch_vectors, spread_sample, stored_values
from lightning_gradguard.observe.observations import Floats
from lightning_gradguard.signals import Histogram

_SAMPLE = 4096
_OCTAVES_BELOW_BULK = 12


def histograms(gradients: Mapping[str, Tensor], loss_scale: float) -> list[Histogram]:
    """One histogram for each gradient that has a finite value. Large gradients are sampled; extremes are exact."""
    values = {name: stored_values(gradient.detach()) for name, gradient in gradients.items()}
    values = {name: value for name, value in values.items() if value.numel()}
    samples = [spread_sample(value, _SAMPLE) for value in values.values()]
    extremes = fetch([bound for value in values.values() for bound in torch.aminmax(value)]).reshape(-1, 2)
    pieces = np.split(fetch_vectors(samples), np.cumsum([len(sample) for sample in samples])[:-1].astype(int))
    scale = loss_scale or 1.0
    counted = (
        count(name, piece / scale, bounds / scale, value.numel() / len(piece))
        for (name, value), piece, bounds in zip(values.items(), pieces, extremes, strict=False)
    )
    return [histogram for histogram in counted if histogram is not None]


def count(name: str, sample: Floats, extremes: Floats, weight: float) -> Histogram | None:
    """Count the finite values of a sample, each standing for ``weight`` elements."""
    sample = sample[np.isfinite(sample)]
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
    counts = np.bincount(np.searchsorted(edges, sample), minlength=len(edges))
    # An empty bucket is needed only to mark where the next full one begins.
    keep = (counts > 0) | np.append(counts[1:] > 0, True)
    with np.errstate(over="ignore"):
        squares = float(np.square(sample).sum() * weight)
    return Histogram(
        name=name,
        minimum=minimum,
        maximum=maximum,
        total=float(sample.sum() * weight),
        total_of_squares=squares,
        edges=edges[keep].tolist(),
        counts=(counts[keep] * weight).tolist(),
    )
