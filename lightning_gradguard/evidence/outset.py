"""The model as ``fit`` finds it, before any hook of the training has run."""

from __future__ import annotations

from torch import nn

from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.model import modules_of


@record
class Outset:
    """By then a strategy has wrapped the model.

    Attributes:
        training: The names of the modules in train mode.
        trainable: The ``id`` of each parameter that requires a gradient.
    """

    training: frozenset[str] = frozenset()
    trainable: frozenset[int] = frozenset()


def read_outset(model: nn.Module) -> Outset:
    return Outset(
        frozenset(name for name, module in modules_of(model).items() if module.training),
        frozenset(id(parameter) for parameter in model.parameters() if parameter.requires_grad),
    )
