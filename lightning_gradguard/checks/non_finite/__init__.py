"""The first NaN or Inf on its way to the weights."""

from __future__ import annotations

from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import flag


class NonFinite(Check):
    """Catches the first NaN or Inf before it reaches the weights, and names where it was born.

    To find the line, the batch is run once more under the tracer. A loss scaler's ordinary overflow is no finding, and
    a NaN that your own code discards is ``info``. A validation loss that is not finite is a warning.

    Args:
        skip_step: Drop such an update, put back the buffers that the NaN reached, and go on. The finding is then a
            warning. ``action="stop"`` and ``action="raise"`` protect the model in the same way.

    Raises:
        ValueError: If ``skip_step`` is not a bool.

    Example::

        from lightning_gradguard import GradGuard, NonFinite

        guard = GradGuard(non_finite=NonFinite(skip_step=True))
    """

    rules = rules_in(__name__)

    def __init__(self, *, skip_step: bool = False) -> None:
        self.skip_step = flag("skip_step", skip_step)

    @override
    def _requests(self) -> dict[str, Any]:
        return {"skip_step": self.skip_step}
