"""Which parts of the model are in eval mode while they train."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from lightning_gradguard.common import names
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.model import modules_of
from lightning_gradguard.tracing.noise import Effect


@record
class InEval:
    """A module that is in eval mode with all that it holds, and has weights that learn.

    Attributes:
        effects: What that switches off.
        was_training: It has been in train mode since ``fit`` began.
    """

    name: str
    effects: frozenset[Effect]
    was_training: bool


@record
class Modes:
    """As of the backward pass that ends a window.

    Attributes:
        in_eval: The outermost such modules.
        adapting: The frozen batch normalisations that are in train mode, and so go on changing their statistics.
    """

    in_eval: Sequence[InEval] = ()
    adapting: Sequence[str] = ()


class ModeReader:
    def __init__(self, training_at_first: frozenset[str]) -> None:
        self._trained = set(training_at_first)
        self._modes: Modes | None = None

    def read(self, model: nn.Module) -> None:
        modules = modules_of(model)
        self._trained.update(name for name, module in modules.items() if module.training)
        found: list[InEval] = []
        for name, module in modules.items():
            if module.training or (found and names.is_within(name, found[-1].name)):
                continue
            if not any(part.training for part in module.modules()) and _learns(module):
                effects = frozenset(filter(None, map(effect_of, module.modules())))
                found.append(InEval(name, effects, name in self._trained))
        adapting = [
            name for name, module in modules.items() if _adapts(module) and _is_frozen(modules[names.parent(name)])
        ]
        self._modes = Modes([each for each in found if each.effects], adapting)

    def take(self) -> Modes | None:
        modes, self._modes = self._modes, None
        return modes


def effect_of(module: nn.Module) -> Effect | None:
    """What one of torch's layers does in train mode only."""
    if isinstance(module, _DropoutNd):
        return "dropout" if module.p else None
    if isinstance(module, nn.MultiheadAttention) or (isinstance(module, nn.RNNBase) and module.num_layers > 1):
        return "dropout" if module.dropout else None
    if isinstance(module, _BatchNorm):
        return "batch statistics" if module.track_running_stats else None
    return "spectral norm" if "weight_u" in module._buffers or type(module).__name__ == "_SpectralNorm" else None


def _learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad and parameter.grad is not None for parameter in module.parameters())


def _is_frozen(module: nn.Module) -> bool:
    """A gradient shows that it is frozen only for another optimizer's turn."""
    flags = [parameter.requires_grad or parameter.grad is not None for parameter in module.parameters()]
    return bool(flags) and not any(flags)


def _adapts(module: nn.Module) -> bool:
    return module.training and effect_of(module) == "batch statistics"
