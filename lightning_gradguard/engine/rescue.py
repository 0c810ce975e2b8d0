"""Keeps a NaN out of the model, for those who ask for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.common.names import clean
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
        self._places: list[tuple[str, nn.Module, str]] = []
        self._copies: list[Tensor | None] = []

    def save(self, search: bool) -> None:
        """Copy the buffers; with ``search``, look for new ones first."""
        if search or not self._places:
            self._places = [
                (clean(f"{prefix}.{name}".lstrip(".")), module, name)
                for prefix, module in self._module.named_modules()
                for name, buffer in module.named_buffers(recurse=False)
                if not is_lazy(buffer) and buffer.is_floating_point() and buffer.layout == torch.strided
            ]
        buffers = [getattr(module, name) for _, module, name in self._places]
        self._copies = [buffer if buffer is None else buffer.detach().clone() for buffer in buffers]

    def restore_spoiled(self, but: Callable[[str], bool] = lambda name: False) -> Callable[[], None]:
        """``but`` picks the names of buffers to leave alone. Returns a function that takes it all back."""
        places = zip(self._places, self._copies, strict=True)
        found = [(path, getattr(module, name), saved) for (path, module, name), saved in places if saved is not None]
        intact = [(each, each[1]) for each in found if each[1] is not None and each[1].shape == each[2].shape]
        spoiled = [(buffer, saved) for path, buffer, saved in holding(is_not_finite, intact) if not but(path)]
        were = [(buffer, buffer.detach().clone()) for buffer, _ in spoiled]
        _write(spoiled)
        return partial(_write, were)


def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, values in pairs:
        buffer.data.copy_(values)
