"""How much of a batch a loss leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import LossGraph, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.class_losses import class_losses
from lightning_gradguard.source.frames import Stack

_SAME_LOSS = frozenset({"Sum", "Mean", "MaskedFill", "Neg", "View"})


@record
class Ignored:
    """The targets of a cross-entropy that is all there is to learn from.

    Attributes:
        index: Its ``ignore_index``; None if it is masked by hand.
        total: How many there are.
        counted: How many are not ignored.
        only_class: The one class that those have, if so.
        empty: The share of the samples without any, if a sample has several targets.
    """

    index: int | None
    total: int
    counted: int
    only_class: int | None
    empty: float
    stack: Stack


@record
class Unaligned:
    """The samples of a CTC loss.

    Attributes:
        share: Of those that no alignment fits.
        frames: The median length of the input.
        labels: That of the target.
    """

    share: float
    frames: int
    labels: int
    stack: Stack


def read_ignored(live: LiveGraph) -> Iterator[Pending[object]]:
    for loss in live.graph.tail:
        if loss.name == "CtcLoss" and (losses := live.saved(loss, "result0")) is not None:
            lengths = [_lengths(live, loss, name) for name in ("input_lengths", "target_lengths")]
            yield Pending(partial(_unaligned, live.stack(loss)), losses.isinf().float().mean(), *lengths)
    for each in (each for each in class_losses(live) if _is_alone(live.graph, each.operation)):
        targets, counted = each.targets, each.counted
        classes = targets.where(counted, targets.max()).min(), targets.where(counted, targets.min()).max()
        finish = partial(_ignored, each.ignored, targets.numel(), live.stack(each.operation))
        yield Pending(finish, counted.sum(), torch.stack(classes), _empty(counted, live.graph))


def _is_alone(graph: LossGraph, loss: Operation) -> bool:
    """Label smoothing adds a term from the same scores. Beside any other, few labels are a known recipe."""
    return all(
        term is loss or term.before(_SAME_LOSS) is loss.graded[0].before(_SAME_LOSS) for term in graph.terms.graded
    )


def _empty(counted: Tensor, graph: LossGraph) -> Tensor:
    """The lowest share that any reading of the axes gives."""
    counts = [count for count in graph.samples if counted.numel() > count and not counted.numel() % count]
    if len(counts) < len(graph.samples) or not counts:
        return counted.new_zeros(())
    filled = [each for n in counts for each in (counted.reshape(n, -1).any(1), counted.reshape(-1, n).any(0))]
    by_sample = counted.ndim > 1 and counts == [len(counted)]
    return 1 - torch.stack([each.float().mean() for each in filled[: 1 if by_sample else None]]).max()


def _lengths(live: LiveGraph, loss: Operation, name: str) -> Tensor:
    lengths = live.saved(loss, name) if live.has(loss, name) else torch.tensor(live.option(loss, name), device="cpu")
    return torch.zeros((), device="cpu") if lengths is None else lengths.median()


def _unaligned(stack: Stack, share: Any, frames: Any, labels: Any) -> Unaligned:
    return Unaligned(float(share), int(frames), int(labels), stack)


def _ignored(index: int | None, total: int, stack: Stack, counted: Any, classes: Any, empty: Any) -> Ignored:
    only_class = int(classes[0]) if counted and classes[0] == classes[1] else None
    return Ignored(index, total, int(counted), only_class, float(empty), stack)
