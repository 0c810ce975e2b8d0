"""Which tensors of the batch are the class labels of the loss."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.batches import MAX_LABELS, fields_of, labels_in
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.class_losses import class_losses
from lightning_gradguard.evidence.parameters import Floats


@record
class LabelField:
    """The tensor at this place in the batch holds a loss's targets, among so many classes."""

    place: int
    classes: int


def read_labels(live: LiveGraph) -> Iterator[Pending[LabelField | None]]:
    fields = {at: each for at, each in fields_of(live.data).items() if each.numel() == len(each) or each.ndim == 2}
    targets = [(loss.targets, loss.scores.shape[loss.axis]) for loss in (class_losses(live) if fields else ())]
    targets += [(shares.argmax(1), shares.shape[1]) for shares in _soft_targets(live)]
    binary = (each for each in live.graph.tail if fields and each.name.startswith("BinaryCrossEntropy"))
    targets += [(saved, 2) for each in binary if (saved := live.saved(each, "target")) is not None]
    for wanted, classes in targets:
        for place, given in fields.items():
            fits = wanted.numel() == len(given) and given.numel() in (len(given), len(given) * classes)
            if fits and (labels := labels_in(given)) is not None:
                pair = wanted.detach().reshape(-1)[:MAX_LABELS].clone(), labels.clone()
                yield Pending(partial(_field, LabelField(place, classes)), *pair)


def _soft_targets(live: LiveGraph) -> Iterator[Tensor]:
    """What the logarithms of a softmax are multiplied with."""
    for product in (each for each in live.graph.tail if each.name == "Mul" and len(each.graded) == 1):
        if product.graded[0].name == "LogSoftmax":
            saved = live.saved(product, "other" if product.inputs[0] is not None else "self")
            if saved is not None and saved.ndim == 2:
                yield saved


def _field(found: LabelField, wanted: Floats, given: Floats) -> LabelField | None:
    """Labels that count from one are shifted on their way."""
    return found if np.array_equal(wanted, given) or np.array_equal(wanted, given - 1) else None
