"""What happens to the weights between two epochs."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import Mask, Parameters, ParameterTable
from lightning_gradguard.evidence.weights import WeightSample, sample_weights

_FIRST_EPOCHS = 3
_REST = 1000
# Of the size of the weights; two independent draws differ by 1.4.
_UNRELATED, _RELATED = 1.0, 1.1
_UNDONE = 0.1


@record
class EpochChange:
    """Comes as an epoch begins: for the first few, for each after one that lost anything, and else now and then.

    Attributes:
        restored: The weights had moved in the last epoch, and are back where it began.
        redrawn: They had moved, and now have nothing in common with those at its end.
    """

    parameters: Parameters
    restored: Mask
    redrawn: Mask


class EpochReader:
    """Samples the weights that the first and the last batch of an epoch use, so the first may itself reset them."""

    def __init__(self) -> None:
        self._table: ParameterTable | None = None
        self._first: WeightSample | None = None
        self._last: WeightSample | None = None
        self._epochs = self._followed_at = 0

    def begin(self, table: ParameterTable, batches: int) -> EpochChange | None:
        first, last, self._first, self._last = self._first, self._last, None, None
        self._epochs += 1
        due = self._epochs <= _FIRST_EPOCHS or batches >= self._followed_at + _REST
        if not due and last is None:
            return None
        now, change = _sample(table), None
        if first is not None and last is not None and self._table is not None and table.names == self._table.names:
            progress, jump = last.change_since(first).ratio, now.change_since(last).ratio
            restored = now.change_since(first).ratio < _UNDONE * progress
            # What is drawn anew in every batch, as the head of a few-shot task is, has nothing to lose.
            redrawn = (progress > 0) & (progress < np.minimum(jump, _RELATED)) & (jump > _UNRELATED)
            change = EpochChange(table.parameters, restored, redrawn & ~restored)
        if due or (change is not None and np.any(change.restored | change.redrawn)):
            self._table, self._first, self._followed_at = table, now, batches
        return change

    def end(self) -> None:
        if self._first is not None and self._table is not None:
            self._last = _sample(self._table)


def _sample(table: ParameterTable) -> WeightSample:
    return sample_weights([torch.empty(0) if is_lazy(each) else each for each in table.tensors]).result()
