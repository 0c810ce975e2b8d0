"""Puts a window together from all that was collected since the last."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from lightning.pytorch import Trainer

from lightning_gradguard.observe import strategies
from lightning_gradguard.observe.losses import LossCollector
from lightning_gradguard.observe.numerics import local
from lightning_gradguard.observe.observations import Run, Shard, Window
from lightning_gradguard.observe.optimizers import OptimizerWatch
from lightning_gradguard.observe.readings import Readings
from lightning_gradguard.observe.tracer import Tracer
from lightning_gradguard.observe.weights import Moves


@dataclass
class Windows:
    """Empties the collectors into one window after another.

    Attributes:
        idle: As in ``Window``, so far; likewise ``passes`` and ``lost_at``.
        last: The latest window.
    """

    trainer: Trainer
    run: Run
    readings: Readings
    losses: LossCollector
    optimizers: OptimizerWatch
    tracer: Tracer
    idle: int = 0
    passes: int = 0
    lost_at: int | None = None
    last: Window | None = None

    def close(self, step: int, final: bool) -> Window:
        readings, optimizers = self.readings, self.optimizers
        readings.keep_row()
        parameters, rows = readings.parameters, readings.rows
        moves = readings.moves or Moves.unknown(len(parameters))
        loss_steps, losses = self.losses.take()
        applied, update_ratios, decaying = optimizers.take_inspections(parameters)
        window = self.last = Window(
            run=self.run,
            step=step,
            parameters=parameters,
            steps=np.array([step for step, _, _ in rows], dtype=np.int64),
            spans=np.array([span for _, span, _ in rows], dtype=np.float64),
            norms=np.array([norms for _, _, norms in rows]).reshape(len(rows), len(parameters)),
            idle=self.idle,
            losses=losses,
            loss_steps=loss_steps,
            loss_name=self.losses.name,
            passes=self.passes,
            moved=moves.moved,
            moved_share=moves.share,
            still=moves.still,
            applied=applied,
            update_ratios=update_ratios,
            optimizers=optimizers.states(parameters, self.trainer.lr_scheduler_configs),
            decaying=decaying,
            survivals=optimizers.leftovers.survivals(parameters) if self.run.watches_leftovers else None,
            leftovers_used_at=optimizers.leftovers.stepped_at,
            traces=self.tracer.take(),
            loss_scale=readings.loss_scale,
            lost_at=self.lost_at,
            final=final,
        )
        if self.run.sharded:
            window.shard = self._shard(window)
        readings.clear()
        self.idle = self.passes = 0
        return window

    def _shard(self, window: Window) -> Shard:
        parameters = window.parameters
        if self.trainer.strategy.model is not None:
            parameters.unflattened = strategies.unflattened_shapes(self.trainer.strategy.model)
        shares = strategies.shares_of_whole(self.trainer, parameters)
        share_of = dict(zip(parameters.names, shares.tolist(), strict=True))
        return Shard(
            shares=shares,
            sizes=np.array([local(tensor).numel() for tensor in parameters.tensors], dtype=np.float64),
            norms=window.norms,
            applied=window.applied,
            moved=window.moved,
            still=window.still,
            moved_share=window.moved_share,
            update_ratios=window.update_ratios,
            samples=[replace(one, weight=one.weight * share_of.get(one.name, 1)) for one in self.readings.samples],
        )
