"""The factor of a ``GradScaler``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def scale_of(scaler: Any) -> Tensor | None:
    """It stays on the device. None unless there is a scaler, and it is on."""
    if scaler is None or not scaler.is_enabled():
        return None
    scale = getattr(scaler, "_scale", None)
    return scale.reshape(()) if isinstance(scale, Tensor) else torch.tensor(scaler.get_scale())
