"""Whether the weights move, and what one optimizer step does to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.common.devices import Pending, known, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import FROZEN, checksums, gradient_norms, gradient_norms_later
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.evidence.parameters import Floats, Mask, ParameterTable
from lightning_gradguard.evidence.weights import SAMPLE, WeightSample, sample_weights, touched_elements

_DIRECTIONS = 5


@record
class Updates:
    """One value for each parameter, over a window.

    Attributes:
        moved: The weights differ from those of the last window.
        moved_share: The share of their elements that do, from a sample; NaN if unknown.
        still: The weights are proven identical to those of the last window; of a sparse table, the rows that had a
            gradient then.
        replaced: Another tensor has taken this name since then.
        applied: The gradient norms as one optimizer step found them; NaN where no step was inspected.
        ratios: The size of that step's update relative to the weights, from a sample.
        decaying: That update did little but pull the weights towards zero.
        sizes: The root mean square of the weights at that step.
        frozen_moved: That step changed it, although it required no gradient.
        uphill: One number, in the first windows: the mean cosine of the weights' change with the gradient before it.
        steps: The step that was inspected, or NaN.
    """

    moved: Mask
    moved_share: Floats
    still: Mask
    replaced: Mask
    applied: Floats
    ratios: Floats
    decaying: Mask
    sizes: Floats
    frozen_moved: Mask = field(default_factory=lambda: np.zeros(1, dtype=bool))
    uphill: float = math.nan
    steps: Floats = field(default_factory=lambda: np.full(1, np.nan))


@record
class _Step:
    """One optimizer step that is inspected. Its numbers stay on the device until the window ends."""

    number: int
    tensors: Sequence[Tensor]
    places: Sequence[tuple[Tensor, ...] | None]
    pending: list[Pending[Any]]

    def sample(self) -> None:
        pairs = zip(self.tensors, self.places, strict=True)
        self.pending.append(sample_weights([each if at is None else each.detach()[at] for each, at in pairs]))


class UpdateReader:
    """Compares the weights from one window to the next, and inspects one step of each optimizer per window."""

    def __init__(self) -> None:
        self._table: ParameterTable | None = None
        self._sample = WeightSample([], np.zeros(0))
        self._slopes: WeightSample | None = None
        self._uphill, self._directions = math.nan, _DIRECTIONS
        self._checksums: dict[int, bytes | None] = {}
        self._touched: dict[int, tuple[Tensor, ...]] = {}
        self._sparse: set[int] = set()
        self._moves: tuple[Mask, Floats, Mask, Mask] | None = None
        self._begun: WeakKeyDictionary[Optimizer, _Step] = WeakKeyDictionary()
        self._inspected: list[_Step] = []
        self.done: WeakSet[Optimizer] = WeakSet()

    def compare_weights(self, table: ParameterTable, unfrozen: Mask) -> None:
        """Note what is proven about each parameter since the last call. The gradients are those of the next update.

        ``unfrozen`` parameters may be frozen just now, for another optimizer's turn.
        """
        sizes, earlier = table.parameters.sizes, self._sample
        present = np.flatnonzero(sizes > 0)
        self._take_samples([table.tensors[index] for index in present.tolist()])
        change, share = np.full((2, len(sizes)), np.nan)
        replaced = np.zeros(len(sizes), dtype=bool)
        if table is self._table:
            change[present], share[present], *_ = self._sample.change_since(earlier)
        elif self._table is not None:
            old, self._touched, self._sparse = self._table.named(), {}, set()
            replaced[:] = [old.get(name, new) is not new for name, new in zip(table.names, table.tensors, strict=True)]
        self._table = table
        moved, still = change > 0, change == 0
        # A sample misses the few rows of an embedding that a step touches, so it cannot prove stillness.
        unproven = still & (sizes > SAMPLE // 2)
        still &= ~unproven
        doubtful = [at for at in np.flatnonzero(unproven).tolist() if unfrozen[at] or table.tensors[at].requires_grad]
        for index, same in self._compare_closely(table.tensors, doubtful).items():
            still[index], moved[index] = same, not same
        self._moves = moved, share, still, replaced

    def before_step(self, optimizer: Optimizer, number: int, may_overflow: bool) -> None:
        """Inspect the step that the optimizer is about to make. Only a norm that ``may_overflow`` is read at once."""
        self.done.add(optimizer)
        held = [tensor for tensor in tensors_of(optimizer) if not is_lazy(tensor)]
        # Torch's optimizers pass over what has no gradient.
        careful = type(optimizer).__module__.startswith("torch.")
        tensors = [each for each in held if each.requires_grad or each.grad is not None or not careful]
        # A fused optimizer divides by the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        scale = scale.reshape(()) if isinstance(scale, Tensor) else None
        norms = known(gradient_norms(tensors, scale).each) if may_overflow else gradient_norms_later(tensors, scale)
        step = self._begun[optimizer] = _Step(number, tensors, list(map(touched_elements, tensors)), [norms])
        step.sample()

    def after_step(self, optimizer: Optimizer) -> bool:
        """Says whether this step was inspected."""
        if optimizer not in self._begun:
            return False
        self._inspected.append(self._begun.pop(optimizer))
        self._inspected[-1].sample()
        return True

    def take(self, tensors: Sequence[Tensor]) -> Updates:
        unknown, nowhere = (math.nan, math.nan, 0.0, math.nan, math.nan), np.zeros(len(tensors), dtype=bool)
        inspected = self._read_steps()
        steps = np.array([inspected.get(id(tensor), unknown) for tensor in tensors]).reshape(-1, 5)
        moved, share, still, replaced = self._moves or (nowhere, np.full(len(tensors), np.nan), nowhere, nowhere)
        self._moves, self.done = None, WeakSet()
        applied, ratios, decaying, sizes, at = steps.T
        uphill, self._uphill = self._uphill, math.nan
        frozen = applied == FROZEN
        frozen_moved, (applied, ratios, sizes) = (
            frozen & (ratios > 0),
            np.where(frozen, np.nan, [applied, ratios, sizes]),
        )
        return Updates(
            moved, share, still, replaced, applied, ratios, (decaying > 0) & ~frozen, sizes, frozen_moved, uphill, at
        )

    def _take_samples(self, tensors: Sequence[Tensor]) -> None:
        """Of the weights, and in the first windows of the gradients, which tell the direction of the next change."""
        earlier, slopes, pending = self._sample, self._slopes, [sample_weights(tensors)]
        if self._directions:
            self._directions -= 1
            dense = [None if each.grad is None or each.grad.is_sparse else each.grad for each in tensors]
            pending.append(sample_weights([torch.empty(0) if each is None else each for each in dense]))
        self._sample, *rest = results(pending)
        self._slopes = next(iter(rest), None)
        self._uphill = math.nan if slopes is None else self._sample.cosine(earlier, slopes)

    def _compare_closely(self, tensors: Sequence[Tensor], doubtful: Sequence[int]) -> dict[int, bool]:
        """Which are as at the last call, by checksums. Of a sparse table, only rows that had a gradient are read."""
        earlier, before = self._checksums, self._touched
        now = {index: at for index in doubtful if (at := touched_elements(tensors[index])) is not None}
        self._touched, self._sparse = now, self._sparse | now.keys()
        whole = [index for index in doubtful if index not in self._sparse]
        parts = [tensors[index].detach()[at] for places in (before, now) for index, at in places.items()]
        sums = iter(checksums([*(tensors[index] for index in whole), *parts]))
        of_whole, of_before, of_now = ({index: next(sums) for index in group} for group in (whole, before, now))
        self._checksums = of_whole | of_now
        latest = of_whole | of_before
        return {index: earlier[index] == latest[index] for index in doubtful if earlier.get(index) and index in latest}

    def _read_steps(self) -> dict[int, tuple[float, ...]]:
        steps, self._inspected = self._inspected, []
        read = iter(results([part for step in steps for part in step.pending]))
        inspected: dict[int, tuple[float, ...]] = {}
        for step, norms, before, after in zip(steps, read, read, read, strict=True):
            change = after.change_since(before)
            rows = zip(
                norms.tolist(), change.ratio.tolist(), change.decayed.tolist(), change.size.tolist(), strict=True
            )
            for key, row in zip(map(id, step.tensors), rows, strict=True):
                # Of two steps that concern a parameter, the one that found the larger gradient counts.
                inspected[key] = max((*row, step.number), inspected.get(key, row))
        return inspected
