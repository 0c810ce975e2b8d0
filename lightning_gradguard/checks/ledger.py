"""Per-parameter counters that survive changes to the model, and checkpoints."""

from __future__ import annotations

from typing import Any

import numpy as np

from lightning_gradguard.observe.observations import Floats, Mask, Window
from lightning_gradguard.observe.parameters import Parameters, realign


class Ledger:
    """Named columns of numbers, one per parameter, all starting at zero."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._columns: dict[str, Floats] = {}

    def align(self, parameters: Parameters) -> None:
        """Follow the table of parameters."""
        names = parameters.names
        if names is not self._names:
            self._columns = {key: realign(values, self._names, names, 0) for key, values in self._columns.items()}
            self._names = names

    def __getitem__(self, column: str) -> Floats:
        if column not in self._columns:
            self._columns[column] = np.zeros(len(self._names))
        return self._columns[column]

    def __setitem__(self, column: str, values: Any) -> None:
        self[column][:] = values

    def flag(self, column: str) -> Mask:
        return self[column] > 0

    def extend_streak(self, column: str, window: Window, holds: Mask, breaks: Mask) -> None:
        """Count the batches in which something held since it last broke. ``<column>_since`` is the first one's step.

        Args:
            column: The name of the counter.
            window: The window whose rows the masks match.
            holds: Where it held.
            breaks: Where it broke. A row that is in neither mask changes nothing.
        """
        if not len(holds):
            return
        counted = holds & ~np.logical_or.accumulate(breaks[::-1])[::-1]
        length = np.where(breaks.any(axis=0), 0, self[column])
        begins = (length == 0) & counted.any(axis=0)
        self[f"{column}_since"][begins] = window.steps[counted.argmax(axis=0)][begins]
        self[column] = length + window.spans @ counted

    def memory(self) -> dict[str, Any]:
        return {"names": list(self._names), "columns": {key: values.tolist() for key, values in self._columns.items()}}

    def recall(self, memory: dict[str, Any]) -> None:
        self._names = list(memory["names"])
        columns = memory["columns"].items()
        self._columns = {key: np.array(values, dtype=np.float64).reshape(len(self._names)) for key, values in columns}
