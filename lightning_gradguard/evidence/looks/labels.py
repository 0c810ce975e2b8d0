"""Which tensors of the batch are the class labels of the loss."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.evidence.batches import MAX_LABELS, fields_of
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.class_losses import class_losses
from lightning_gradguard.evidence.parameters import Floats


@dataclass(frozen=True)
class LabelField:
    """The tensor at this place in the batch holds a loss's targets, among so many classes."""

    place: int
    classes: int


def read_labels(live: LiveGraph) -> Iterator[Pending[LabelField | None]]:
    fields = {at: each for at, each in fields_of(live.data).items() if each.numel() == len(each)}
    targets = [(loss.targets, loss.scores.shape[loss.axis]) for loss in (class_losses(live) if fields else ())]
    binary = (each for each in live.graph.tail if fields and each.name.startswith("BinaryCrossEntropy"))
    targets += [(saved, 2) for each in binary if (saved := live.saved(each, "target")) is not None]
    for wanted, classes in targets:
        for place, given in fields.items():
            if wanted.numel() == len(given):
                pair = (each.detach().reshape(-1)[:MAX_LABELS].clone() for each in (wanted, given))
                yield Pending(partial(_field, LabelField(place, classes)), *pair)


def _field(found: LabelField, wanted: Floats, given: Floats) -> LabelField | None:
    """Labels that count from one are shifted on their way."""
    return found if np.array_equal(wanted, given) or np.array_equal(wanted, given - 1) else None
