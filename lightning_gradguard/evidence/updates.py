"""Whether the weights move, and what one optimizer step does to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.evidence.numerics import checksums, gradient_norms
from lightning_gradguard.evidence.optimizers import tensors_of
from lightning_gradguard.evidence.parameters import Floats, Mask, ParameterTable
from lightning_gradguard.evidence.weights import SAMPLE, WeightSample


@dataclass(frozen=True)
class Updates:
    """One value for each parameter, over a window.

    Attributes:
        moved: The weights differ from those of the last window.
        moved_share: The share of their elements that do, from a sample; NaN if unknown.
        still: The weights are proven identical to those of the last window.
        replaced: Another tensor has taken this name since then.
        applied: The gradient norms as one optimizer step found them; NaN where no step was inspected.
        ratios: The size of that step's update relative to the weights, from a sample.
        decaying: That update did little but pull the weights towards zero.
    """

    moved: Mask
    moved_share: Floats
    still: Mask
    replaced: Mask
    applied: Floats
    ratios: Floats
    decaying: Mask


class UpdateReader:
    """Compares the weights from one window to the next, and inspects one step of each optimizer per window."""

    def __init__(self) -> None:
        self._table: ParameterTable | None = None
        self._sample = WeightSample([])
        self._checksums: dict[int, tuple[float, ...]] = {}
        self._moves: tuple[Mask, Floats, Mask, Mask] | None = None
        self._before: WeakKeyDictionary[Optimizer, tuple[list[Tensor], Floats, WeightSample]] = WeakKeyDictionary()
        self._inspected: dict[int, tuple[float, float, float]] = {}
        self.done: WeakSet[Optimizer] = WeakSet()

    def compare_weights(self, table: ParameterTable) -> None:
        """Note what is proven about each parameter since the last call."""
        sizes, earlier = table.parameters.sizes, self._sample
        present = np.flatnonzero(sizes > 0)
        self._sample = WeightSample([table.tensors[index] for index in present.tolist()])
        change, share = np.full((2, len(sizes)), np.nan)
        replaced = np.zeros(len(sizes), dtype=bool)
        if table is self._table:
            change[present], share[present], _ = self._sample.change_since(earlier)
        elif self._table is not None:
            known = self._table.named()
            replaced[:] = [
                known.get(name, new) is not new for name, new in zip(table.names, table.tensors, strict=True)
            ]
        self._table = table
        moved, still = change > 0, change == 0
        # A sample misses the few rows of an embedding that a step touches, so it cannot prove stillness.
        unproven = still & (sizes > SAMPLE // 2)
        still &= ~unproven
        doubtful = [int(index) for index in np.flatnonzero(unproven) if table.tensors[index].requires_grad]
        sums = self._checksums
        self._checksums = dict(zip(doubtful, checksums([table.tensors[index] for index in doubtful]), strict=True))
        for index in sums.keys() & self._checksums.keys():
            still[index] = sums[index] == self._checksums[index]
            moved[index] = not still[index]
        self._moves = moved, share, still, replaced

    def before_step(self, optimizer: Optimizer) -> None:
        """Inspect the step that the optimizer is about to make."""
        self.done.add(optimizer)
        tensors = [tensor for tensor in tensors_of(optimizer) if tensor.requires_grad and not is_lazy(tensor)]
        # A fused optimizer divides by the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        norms = gradient_norms(tensors, scale.reshape(()) if isinstance(scale, Tensor) else None).each
        self._before[optimizer] = tensors, norms, WeightSample(tensors)

    def after_step(self, optimizer: Optimizer) -> bool:
        """Says whether this step was inspected."""
        if not self._before or optimizer not in self._before:
            return False
        tensors, norms, sample = self._before.pop(optimizer)
        change = WeightSample(tensors).change_since(sample)
        rows = zip(norms.tolist(), change.ratio.tolist(), change.decayed.tolist(), strict=True)
        for key, row in zip(map(id, tensors), rows, strict=True):
            # Of two steps that concern a parameter, the one that found the larger gradient counts.
            self._inspected[key] = max(row, self._inspected.get(key, row))
        return True

    def take(self, tensors: Sequence[Tensor]) -> Updates:
        unknown, nowhere = (math.nan, math.nan, 0.0), np.zeros(len(tensors), dtype=bool)
        steps = np.array([self._inspected.get(id(tensor), unknown) for tensor in tensors]).reshape(-1, 3)
        moved, share, still, replaced = self._moves or (nowhere, np.full(len(tensors), np.nan), nowhere, nowhere)
        self._moves, self._inspected, self.done = None, {}, WeakSet()
        return Updates(moved, share, still, replaced, applied=steps[:, 0], ratios=steps[:, 1], decaying=steps[:, 2] > 0)
