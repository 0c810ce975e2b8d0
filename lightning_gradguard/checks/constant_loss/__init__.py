"""A loss that does not move."""

from __future__ import annotations

from typing import Any

from torchmetrics import Metric
from typing_extensions import override

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common.settings import Count, SettingError, is_unset, positive_int


class ConstantLoss(Check):
    """Reports a loss that is constant, or flat at a level that shows nothing was learned.

    A loss that is merely flat within its batch noise, as in fine-tuning, is ``info``. It is a warning with a second
    sign: it sits at chance, the outputs barely depend on the input, or the weights barely move.

    Args:
        monitor: A logged name, or a torchmetrics metric or its attribute name, to watch instead of the loss.
        patience: For how many batches a value must be constant.

    Raises:
        ValueError: If an argument is of the wrong kind.

    Example::

        from lightning_gradguard import ConstantLoss, GradGuard

        guard = GradGuard(constant_loss=ConstantLoss(monitor="train_accuracy"))
    """

    rules = rules_in(__name__)

    def __init__(self, *, monitor: str | Metric | None = None, patience: Count = 50) -> None:
        monitor = None if is_unset(monitor) else monitor
        if not (monitor is None or isinstance(monitor, Metric) or (isinstance(monitor, str) and monitor.strip())):
            raise SettingError(f"`monitor` must be a logged name or a torchmetrics metric, not {monitor!r}")
        self.monitor = monitor
        self.patience = positive_int("patience", patience)

    @override
    def _requests(self) -> dict[str, Any]:
        return {"monitor": self.monitor}
