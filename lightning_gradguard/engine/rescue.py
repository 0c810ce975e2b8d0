"""Keeps a NaN out of the model, for those who ask for it."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.evidence.non_finite import holding, is_not_finite


def drop_update(optimizer: Optimizer) -> None:
    """An optimizer passes over parameters without a gradient, and leaves their state alone."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class BufferBackup:
    """The forward pass has put its NaN into running statistics long before any gradient shows it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._places: list[tuple[nn.Module, str]] = []
        self._copies: list[Tensor | None] = []

    def save(self, search: bool) -> None:
        """Copy the buffers; with ``search``, look for new ones first."""
        if search or not self._places:
            self._places = [
                (module, name)
                for module in self._module.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if not is_lazy(buffer) and buffer.is_floating_point() and buffer.layout == torch.strided
            ]
        buffers = [getattr(module, name) for module, name in self._places]
        self._copies = [buffer if buffer is None else buffer.detach().clone() for buffer in buffers]

    def restore_spoiled(self) -> None:
        pairs = zip((getattr(module, name) for module, name in self._places), self._copies, strict=True)
        intact = [(buffer, saved) for buffer, saved in pairs if buffer is not None and saved is not None]
        for buffer, saved in holding(is_not_finite, [(pair, pair[0]) for pair in intact]):
            if buffer.shape == saved.shape:
                buffer.data.copy_(saved)
