"""Turns what each rank has read in a window into the evidence of the whole job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_gradguard.common.records import record
from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.incidents import Incidents
from lightning_gradguard.engine.ranks import Ranks
from lightning_gradguard.engine.readers import Readers
from lightning_gradguard.evidence import shards
from lightning_gradguard.evidence.batches import Batches
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.histograms import Histogram, merged
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.replicas import Replica, Replicas
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.evidence.window import Window, window_of

Closed = tuple[dict[type, Any], list[tuple[int, Histogram]]]
"""The evidence, and the histograms of sharded gradients with their steps."""


@record
class _View:
    """What one rank tells the others."""

    losses: Losses | None = None
    shard: shards.Shard | None = None
    lost_at: int | None = None
    replica: Replica | None = None
    digests: Sequence[bytes] = ()


def close_window(
    readers: Readers | None, incidents: Incidents | None, ranks: Ranks, failures: Failures, final: bool
) -> Closed:
    """A rank that has no evidence takes part all the same, or the others would wait for it."""
    with failures.undisturbed():
        own = failures.attempt("GradGuard", _take, readers, incidents, final) if readers and incidents else None
    evidence, view = own or ({}, _View())
    views = ranks.gather(view)
    # One rank's shards alone would look like faults.
    if not evidence or readers is None or (view.shard is not None and len(views) < ranks.count):
        return {}, []
    with failures.undisturbed():
        return failures.attempt("GradGuard", _join, readers, evidence, view, views) or ({}, [])


def _take(readers: Readers, incidents: Incidents, final: bool) -> tuple[dict[type, Any], _View]:
    evidence, shard = readers.take(final), None
    incidents.optimizers = evidence.get(Optimizers)
    if readers.setup.sharded and {Gradients, Updates} <= evidence.keys():
        samples = readers.histograms.take() if readers.histograms else []
        shard = readers.shard(evidence[Gradients], evidence[Updates], samples)
    elif readers.setup.sharded:
        evidence.pop(Gradients, None)
    known = readers.table, evidence.get(Gradients), evidence.get(Optimizers)
    with readers.planner.allowance.spending():
        replica = readers.failures.attempt("replicas", readers.replicas.read, *known) if readers.replicas else None
    digests = (
        [each.digest for each in evidence[Batches].fresh] if Batches in evidence and readers.setup.splits_data else []
    )
    return evidence, _View(evidence.get(Losses), shard, incidents.lost_at, replica, digests)


def _join(readers: Readers, evidence: dict[type, Any], own: _View, views: Sequence[_View]) -> Closed:
    lost_at, histograms = own.lost_at, []
    if own.losses is not None and len(views) > 1:
        evidence[Losses] = _mean(own.losses, [view.losses for view in views if view.losses is not None])
    replicas = [view.replica for view in views if view.replica is not None]
    if readers.replicas is not None and len(replicas) == len(views) > 1:
        evidence[Replicas] = readers.replicas.compare(replicas)
    if own.digests and len(views) > 1 and all(len(view.digests) == len(own.digests) for view in views):
        equal = [sum(view.digests[at] == digest for view in views) - 1 for at, digest in enumerate(own.digests)]
        evidence[Batches] = replace(evidence[Batches], on_other_ranks=equal)
    if own.shard is not None:
        lost_at = min((view.lost_at for view in views if view.lost_at is not None), default=None)
        whole = shards.whole(evidence.pop(Gradients), [view.shard for view in views])
        if whole is not None:
            evidence[Gradients], evidence[Updates] = whole
            histograms = merged([sample for view in views if view.shard for sample in view.shard.samples])
    if {Gradients, Updates} <= evidence.keys():
        beside = evidence.get(Losses), evidence.get(Optimizers)
        evidence[Window] = window_of(evidence[Gradients], evidence[Updates], *beside, lost_at)
    return evidence, histograms


def _mean(own: Losses, losses: Sequence[Losses]) -> Losses:
    """The mean over the ranks of each batch's loss. Under accumulation, a step has several."""
    keys = [
        np.column_stack([one.steps, np.arange(len(one.steps)) - np.searchsorted(one.steps, one.steps)])
        for one in losses
    ]
    batches, owner = np.unique(np.vstack(keys), axis=0, return_inverse=True)
    owner = owner.reshape(-1)
    totals = np.bincount(owner, np.concatenate([one.values for one in losses]))
    monitored = own.monitored and _mean(own.monitored, [one.monitored for one in losses if one.monitored])
    return replace(own, steps=batches[:, 0], values=totals / np.maximum(np.bincount(owner), 1), monitored=monitored)
