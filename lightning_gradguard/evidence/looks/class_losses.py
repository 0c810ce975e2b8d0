"""The cross-entropies over class indices in a loss: torch's, and those that are written with ``gather``."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import RESHAPES, Operation, signed
from lightning_gradguard.evidence.live_graph import LiveGraph


@record
class ClassLoss:
    """It holds tensors, and so is for readers only.

    Attributes:
        operation: The one that picks the targets' entries.
        axis: That of the classes in its input.
        counted: Which targets count in the loss.
        ignored: Its ``ignore_index``; None if it is masked by hand.
    """

    operation: Operation
    axis: int
    targets: Tensor
    counted: Tensor
    ignored: int | None = None

    @property
    def scores(self) -> Operation:
        return self.operation.graded[0]

    def picking(self, rows: list[int]) -> Tensor:
        """The gradient for the scores that a few of the targets alone would give."""
        shape, flat = self.scores.shape, self.targets.reshape(-1)
        gradient = torch.zeros(shape, device=flat.device)
        by_row = gradient.view(-1, shape[self.axis], torch.Size(shape[self.axis :][1:]).numel())
        for row in rows:
            outer, inner = divmod(row, by_row.shape[2])
            by_row[outer, :, inner].index_fill_(0, flat[row : row + 1].long(), 1.0)
        return gradient


def class_losses(live: LiveGraph) -> Iterator[ClassLoss]:
    for each in (each for each in live.graph.tail if each.graded and each.graded[0].shape):
        if each.name.startswith("NllLoss") and (targets := live.saved(each, "target")) is not None:
            ignored = signed(live.option(each, "ignore_index"))
            yield ClassLoss(each, min(1, len(each.graded[0].shape) - 1), targets, targets != ignored, ignored)
        elif each.name == "Gather" and each.shape and each.shape[each.dims[0]] == 1 and _takes_logarithms(each):
            targets, weight = live.saved(each, "index"), live.weight_of(each)
            if targets is not None and weight is not None:
                yield ClassLoss(each, each.dims[0], targets, weight != 0)


def _takes_logarithms(gather: Operation) -> bool:
    scores = gather.graded[0]
    whole = torch.Size(scores.shape).numel() == torch.Size(gather.shape).numel() * scores.shape[gather.dims[0]]
    return whole and scores.before(RESHAPES).name == "LogSoftmax"
