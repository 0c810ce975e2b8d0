"""Puts the ranks' views of sharded parameters together, from their summaries alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.histograms import Sample
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.updates import Updates


@record
class Shard:
    """What one rank knows of a window's sharded parameters.

    Attributes:
        shares: One over the number of ranks that hold the same piece.
        sizes: The number of elements in the piece.
        norms: As in ``Gradients``.
        samples: For histograms.
    """

    shares: Floats
    sizes: Floats
    norms: Floats
    updates: Updates
    samples: Sequence[Sample]


def whole(gradients: Gradients, pieces: Sequence[Shard | None]) -> tuple[Gradients, Updates] | None:
    """The window as a single process would have seen it; None if the ranks' pieces do not fit."""
    parts = [piece for piece in pieces if piece and piece.norms.shape == gradients.norms.shape]
    if len(parts) < len(pieces):
        return None
    shares, sizes = np.array([part.shares for part in parts]), np.array([part.sizes for part in parts])
    each = [part.updates for part in parts]
    updates = replace(
        each[0],
        applied=_norm([updates.applied for updates in each], shares),
        moved=np.any([updates.moved for updates in each], axis=0),
        frozen_moved=np.any([updates.frozen_moved for updates in each], axis=0),
        still=np.all([updates.still for updates in each] | (sizes == 0), axis=0) & sizes.any(axis=0),
        moved_share=_mean([updates.moved_share for updates in each], sizes),
        sizes=_mean([updates.sizes for updates in each], sizes),
        ratios=_mean([updates.ratios for updates in each], sizes),
    )
    return replace(gradients, norms=_norm([part.norms for part in parts], shares[:, None])), updates


def _norm(pieces: Sequence[Floats], shares: Floats) -> Floats:
    """An empty shard has no gradient although all is well, so one piece with a gradient is enough."""
    norms = np.array(pieces)
    with np.errstate(over="ignore"):
        total = np.sqrt((np.square(np.maximum(norms, 0)) * shares).sum(axis=0))
    largest = norms.max(axis=0)
    return np.asarray(np.where(largest < 0, largest, total))


def _mean(pieces: Sequence[Floats], sizes: Floats) -> Floats:
    values = np.array(pieces)
    weights = sizes * ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.asarray((np.nan_to_num(values) * weights).sum(axis=0) / weights.sum(axis=0))
