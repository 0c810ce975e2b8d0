"""What the readers of a graph's numbers have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import RESHAPES, SELECTIONS
from lightning_gradguard.tracing.magnitudes import positions, unravel

Record = TypeVar("Record")

ELEMENTS = 2**12
"""How many are read of one tensor."""
KEEPING = RESHAPES | SELECTIONS | {"Expand"}
"""Give no number that their input lacks."""


@record
class Look:
    """What was read in the graph of one backward pass.

    Attributes:
        batch: How many batches had begun.
        step: The step.
        traced: Whether the records have their lines.
        records: Of the classes that the readers give.
        unseen: Why something could not be read, if so.
    """

    batch: int
    step: int
    traced: bool
    records: Sequence[object]
    unseen: str = ""

    def of(self, kind: type[Record]) -> list[Record]:
        return [record for record in self.records if isinstance(record, kind)]


@record
class Looks:
    """Those of a window. Most windows have none."""

    fresh: Sequence[Look] = ()


class LossLooks(Looks):
    """At what the loss is given: ``Squashed``, ``Scores``, ``TargetRange``, ``Ignored``, ``Reach``, and so on."""


class LeakLooks(Looks):
    """At what a prediction reads: ``Leak``."""


class LayerLooks(Looks):
    """At the inputs of layers: ``FirstLayer`` and ``Start``."""


def rows_of(tensor: Tensor, limit: int) -> Tensor:
    """At most so many vectors of the last axis, spread over the other axes."""
    count = math.prod(tensor.shape[:-1])
    return tensor[unravel(positions(min(count, limit), count, tensor.device), tensor.shape[:-1])]
