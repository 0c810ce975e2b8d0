"""The readers of one run, and the evidence that they give at the end of a window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradguard.common.devices import bring
from lightning_gradguard.engine.failures import Failures, skipped
from lightning_gradguard.engine.host import Host, Setup
from lightning_gradguard.engine.options import Requests
from lightning_gradguard.engine.planner import Planner, Task
from lightning_gradguard.evidence.batches import Batches, BatchReader, describe_loader
from lightning_gradguard.evidence.checkpoints import CheckpointReader, Restored, Saved
from lightning_gradguard.evidence.crashes import Crash
from lightning_gradguard.evidence.epochs import EpochChange, EpochReader
from lightning_gradguard.evidence.evaluation_noise import Evaluated, HookCalls
from lightning_gradguard.evidence.gradients import GradientReader, Gradients
from lightning_gradguard.evidence.graph import Graphs, LossGraph
from lightning_gradguard.evidence.histograms import HistogramReader, Sample
from lightning_gradguard.evidence.inputs import InputStatistics
from lightning_gradguard.evidence.leftovers import LeftoverReader, Leftovers
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.logged import Logged, LoggedReader
from lightning_gradguard.evidence.looks.layers import LayerReader
from lightning_gradguard.evidence.looks.leaks import LeakReader
from lightning_gradguard.evidence.looks.look import LayerLooks, LeakLooks, Looks, LossLooks
from lightning_gradguard.evidence.looks.reader import LookReader, Read, read_loss
from lightning_gradguard.evidence.losses import Losses, LossReader
from lightning_gradguard.evidence.mixing import MixingReader, MixingTrials
from lightning_gradguard.evidence.model import Model, classes_of, has_frozen_tables
from lightning_gradguard.evidence.modes import ModeReader, Modes
from lightning_gradguard.evidence.non_finite import NonFiniteStep, SpoiledBuffers, read_buffers
from lightning_gradguard.evidence.numerics import local
from lightning_gradguard.evidence.optimizers import OptimizerReader, Optimizers
from lightning_gradguard.evidence.outset import Outset
from lightning_gradguard.evidence.parameters import ParameterTable
from lightning_gradguard.evidence.passes import Passes, PassReader
from lightning_gradguard.evidence.probes import DefaultProbeReader, NamedProbeReader, ProbeReader, Probes
from lightning_gradguard.evidence.replicas import ReplicaReader, Replicas
from lightning_gradguard.evidence.rounds import RoundReader
from lightning_gradguard.evidence.sample_counts import sample_counts
from lightning_gradguard.evidence.shards import Shard
from lightning_gradguard.evidence.symmetry import EqualUnits, SymmetryReader
from lightning_gradguard.evidence.traces import TraceReader
from lightning_gradguard.evidence.unregistered import find_unregistered
from lightning_gradguard.evidence.updates import UpdateReader, Updates
from lightning_gradguard.evidence.validation import Validation
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.sharding import Gathered

FROM_READER: dict[str, tuple[type, ...]] = {
    "losses": (Losses,),
    "optimizers": (Optimizers,),
    "validation": (Validation,),
    "gradients": (Gradients, Window),
    "updates": (Updates, Window),
    "graphs": (Graphs, LossLooks, LeakLooks, LayerLooks),
    **{kind.__name__: (kind,) for kind in (LossLooks, LeakLooks, LayerLooks)},
    "symmetry": (EqualUnits,),
    "passes": (Passes,),
    "modes": (Modes,),
    "noise": (Evaluated,),
    "hooks": (HookCalls,),
    "inputs": (InputStatistics,),
    "logged": (Logged,),
    "batches": (Batches,),
    "checkpoints": (Saved, Restored),
    "replicas": (Replicas,),
    "leftovers": (Leftovers,),
    "epochs": (EpochChange,),
    "buffers": (SpoiledBuffers,),
    "incidents": (Crash, NonFiniteStep),
    "probes": (Probes,),
    "mixing": (MixingTrials,),
}
"""The evidence that is lost with each."""

_MAX_GRAPHS = 8


class Readers:
    """A reader that no rule needs is None.

    Attributes:
        model: As of the last window.
        table: The parameters, likewise.
        compares_loss: Whether the loss is compared with chance.
        buffers_in_doubt: Whether the buffers are read at the end of this window even if it has no NaN.
        graphs: Those read in this window.
    """

    def __init__(
        self,
        host: Host,
        module: nn.Module,
        setup: Setup,
        model: Model,
        planner: Planner,
        failures: Failures,
        requests: Requests,
        wants: Callable[[type], bool],
        origins: Origins,
        outset: Outset,
        may_replay: bool,
    ) -> None:
        self.host, self.module, self.setup, self.model = host, module, setup, model
        self.planner, self.failures, self.wants = planner, failures, wants
        self.table = ParameterTable(module, None, host.true_shapes() if setup.sharded else None)
        self.gradients, self.updates, self.optimizers = GradientReader(), UpdateReader(), OptimizerReader(origins)
        self.losses = LossReader(module, host.logged, requests.monitor, host.manual)
        shapes = host.true_shapes if setup.sharded else None
        self.traces = TraceReader(module, host.replay if may_replay else None, host.device, shapes, setup.loop is None)
        self.modes = ModeReader(outset.training) if wants(Modes) else None
        self.batches = BatchReader() if wants(Batches) else None
        self.logged = LoggedReader() if wants(Logged) else None
        self.checkpoints: CheckpointReader | None = None
        compares = model.replicated and wants(Replicas)
        self.replicas = ReplicaReader(outset.trainable & setup.wrapped, setup.unreplicated or ()) if compares else None
        self.buffers_in_doubt = False
        self.leftovers = LeftoverReader() if wants(Leftovers) else None
        self.epochs = EpochReader() if wants(EpochChange) else None
        self.passes = PassReader() if wants(Passes) else None
        self.symmetry = SymmetryReader() if wants(EqualUnits) else None
        reads: dict[type[Looks], Read] = {LossLooks: read_loss, LayerLooks: LayerReader()}
        reads[LeakLooks] = LeakReader(partial(has_frozen_tables, module))
        self._looks = {kind: LookReader(read) for kind, read in reads.items() if wants(kind)}
        self.graphs: list[LossGraph] | None = [] if wants(Graphs) or self._looks else None
        self.compares_loss = not setup.sharded
        pieces = host.world_size if setup.sharded else 1
        self.histograms = HistogramReader(requests.histograms.max_parameters, pieces) if requests.histograms else None
        self.rounds: dict[Task, RoundReader] = {}
        self.probes: ProbeReader | None = None
        if requests.probes and wants(Probes):
            kind = NamedProbeReader if requests.probes.modules else DefaultProbeReader
            self.probes = self.rounds["probes"] = kind(module, setup.sharded, requests.probes)
        if requests.mixing and wants(MixingTrials):
            self.rounds["mixing"] = MixingReader(module, setup.sharded, requests.mixing, self._sample_counts)
        self._unregistered: dict[str, Tensor] = {}

    def refresh_table(self) -> None:
        sharded = self.setup.sharded
        # Sharding keeps tensors of its own beside the parameters.
        if self.planner.take("unregistered") and not sharded:
            self._unregistered = self.failures.attempt("unregistered", find_unregistered, self.module) or {}
        table = ParameterTable(self.module, self._unregistered, self.host.true_shapes() if sharded else None)
        if not table.same_as(self.table):
            self.gradients.follow(self.table, table)
            self.table, self.model = table, replace(self.model, classes=classes_of(self.module))

    def read_graph(self, loss: Tensor, data: Any) -> None:
        if self.graphs is None or len(self.graphs) >= _MAX_GRAPHS or loss.grad_fn is None:
            return
        names, planner = dict(zip(self.table.index, self.table.names, strict=True)), self.planner
        known = names, planner.step, self._sample_counts(data), Gathered(self.module), self.traces.recorder
        live = LiveGraph(loss, *known, data=data)
        self.graphs.append(live.graph)
        for kind, reader in self._looks.items():
            self.failures.attempt(kind.__name__, reader.look, live, planner.batches)

    def take(self, final: bool) -> dict[type, Any]:
        """This rank's evidence since the last call."""
        planner, attempt, table = self.planner, self.failures.attempt, self.table
        self.gradients.keep_row(planner.step, planner.span)
        losses = attempt("losses", self.losses.take)
        optimizers = attempt(
            "optimizers", self.optimizers.take, planner.step, planner.batches, table, self.host.schedulers()
        )
        records: list[object] = [self.model, losses, optimizers]
        # One wait for both.
        unread = [each for reader in (*self._looks.values(), self.batches) if reader for each in reader.pending]
        attempt("graphs", bring, unread)
        if self.batches is not None:
            records.append(
                attempt("batches", self.batches.take, describe_loader(self.host.loader(), self.model.overfits))
            )
        if self.logged is not None:
            records.append(
                attempt("logged", self.logged.take, self.host.last_computed(), self.host.monitored(), planner.step)
            )
        if not self.setup.unreadable:
            records.append(self.modes and self.modes.take())
            held = table.parameters.registered if optimizers is None else optimizers.held
            held = held | self.optimizers.awaiting_hooks(table)
            averaged = self.model.world_size > 1 and not self.model.manual
            gradients = attempt("gradients", self.gradients.take, planner.step, table.parameters, held, final, averaged)
            updates = attempt("updates", self.updates.take, table.tensors)
            records += [gradients, updates]
            if self.checkpoints is not None and updates is not None and gradients is not None:
                self.checkpoints.note_trained(
                    table.parameters.select(updates.moved & (gradients.norms > 0).any(axis=0))
                )
            self._tell_of_unreadable()
            if self.leftovers is not None:
                records.append(attempt("leftovers", self.leftovers.take, table))
            if self.graphs is not None and "graphs" not in self.failures.failed:
                records.append(Graphs(self.graphs))
                self.graphs = []
                for kind, reader in self._looks.items():
                    looks = attempt(kind.__name__, reader.take)
                    records.append(None if looks is None else kind(looks))
            if self.passes is not None:
                records.append(attempt("passes", self.passes.take))
            if self.symmetry is not None:
                records.append(attempt("symmetry", self.symmetry.take, table))
            if gradients is not None and self.wants(SpoiledBuffers) and not self.setup.sharded:
                finite = np.isfinite(gradients.norms).all() and (losses is None or np.isfinite(losses.values).all())
                if gradients.idle or not finite or self.buffers_in_doubt:
                    records.append(attempt("buffers", read_buffers, self.module))
                self.buffers_in_doubt = False
        return {type(record): record for record in records if record is not None}

    def shard(self, gradients: Gradients, updates: Updates, samples: list[Sample]) -> Shard:
        shares = self.host.shares(self.table.tensors)
        share_of = dict(zip(self.table.names, shares.tolist(), strict=True))
        sizes = np.array([local(tensor).numel() for tensor in self.table.tensors], dtype=np.float64)
        weighted = [replace(one, weight=one.weight * share_of.get(one.name, 1)) for one in samples]
        return Shard(shares, sizes, gradients.norms, updates, weighted)

    def _tell_of_unreadable(self) -> None:
        if names := list(self.gradients.unreadable):
            message = "the gradient of {subjects} has no norm in torch, and is not judged"
            self.failures.notices.append(skipped("unreadable gradients", message, subjects=names))
            self.gradients.unreadable.clear()

    def _sample_counts(self, data: Any) -> list[int]:
        return sample_counts(data, self.host.loader())
