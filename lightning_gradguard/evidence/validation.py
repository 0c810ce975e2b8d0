"""The numbers that one pass over the validation data has given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.losses import as_returned, loss_in, scalar
from lightning_gradguard.evidence.non_finite import read_buffers
from lightning_gradguard.evidence.numerics import fetch


@record
class Validation:
    """A validation has ended.

    Attributes:
        logged: What it logged, by name.
        returned: The sum of the losses that its steps returned, if they did.
        monitored: The names that decide on checkpoints and early stopping.
        spoilt_buffers: The buffers that hold a NaN. They are read only if one of the numbers is not finite.
        spoilt_tensor: A returned loss that is not finite was a tensor, and no plain number.
    """

    logged: Mapping[str, float]
    returned: float | None = None
    monitored: Sequence[str] = ()
    spoilt_buffers: Sequence[str] = ()
    spoilt_tensor: bool = False


class ValidationReader:
    """Waits for the device once, when the validation ends."""

    def __init__(self) -> None:
        self._before: Mapping[str, Any] = {}
        # The sums of the losses, by whether they came as tensors.
        self._returned: dict[bool, Tensor] = {}

    def begin(self, logged: Mapping[str, Any]) -> None:
        self._before, self._returned = dict(logged), {}

    def note_batch(self, outputs: Any) -> None:
        if (loss := loss_in(outputs)) is not None:
            loss = loss.float()  # a sum in half precision would overflow
            is_tensor = isinstance(as_returned(outputs), Tensor)
            self._returned[is_tensor] = self._returned.get(is_tensor, 0) + loss

    def take(self, logged: Mapping[str, Any], monitored: Sequence[str], module: nn.Module) -> Validation:
        before, returned, self._before, self._returned = self._before, self._returned, {}, {}
        fresh = {name: scalar(value) for name, value in logged.items() if value is not before.get(name)}
        numbers = {name: value for name, value in fresh.items() if value is not None}
        values = fetch([*numbers.values(), *returned.values()])
        sums = dict(zip(returned, values[len(numbers) :].tolist(), strict=True))
        return Validation(
            dict(zip(numbers, values.tolist(), strict=False)),
            sum(sums.values()) if sums else None,
            monitored,
            () if np.isfinite(values).all() else read_buffers(module).names,
            not np.isfinite(sums.get(True, 0)),
        )
