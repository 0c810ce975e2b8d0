"""Puts the ranks' views of sharded parameters together, from their summaries alone."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_gradguard.observe import buckets
from lightning_gradguard.observe.observations import Floats, Shard, Window


def whole(window: Window, pieces: Sequence[Shard | None]) -> Window:
    """The window as a single process would have seen it; without rows if the ranks' pieces do not fit."""
    own = window.shard
    parts = [piece for piece in pieces if own and piece and piece.norms.shape == own.norms.shape]
    if len(parts) < len(pieces):
        return replace(window, steps=window.steps[:0], spans=window.spans[:0], norms=window.norms[:0])
    shares = np.array([part.shares for part in parts])
    sizes = np.array([part.sizes for part in parts])
    parameters = copy.copy(window.parameters)
    parameters.sizes = (shares * sizes).sum(axis=0).round().astype(np.int64)
    moved = np.any([part.moved for part in parts], axis=0)
    return replace(
        window,
        parameters=parameters,
        norms=_norm([part.norms for part in parts], shares[:, None]),
        applied=_norm([part.applied for part in parts], shares),
        moved=moved,
        still=np.all([part.still | (part.sizes == 0) for part in parts], axis=0) & (parameters.sizes > 0),
        moved_share=_mean([part.moved_share for part in parts], sizes),
        update_ratios=_mean([part.update_ratios for part in parts], sizes),
        histograms=buckets.merged([sample for part in parts for sample in part.samples]),
    )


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
