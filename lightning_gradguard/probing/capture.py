"""Takes the arguments that a module really gets in training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_gradguard.interruptions import pass_on_interruption
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.copying import tensors_in
from lightning_gradguard.probing.limits import Budget, reason_for
from lightning_gradguard.probing.shrinking import smaller_calls


class Capture:
    """While entered, keeps a copy of the module's first call, or of its first with gradients enabled if one follows.

    Attributes:
        call: What was captured, if anything.
        obstacle: Why a call could not be kept; empty if none was seen.
    """

    def __init__(self, module: nn.Module, max_elements: int, batch_size: int | None = None) -> None:
        self.call: Call | None = None
        self.obstacle = ""
        self._module = module
        self._max_elements = max_elements
        self._batch_size = batch_size
        self._settled = False

    def __enter__(self) -> Capture:
        self._handle = self._module.register_forward_pre_hook(self._keep, with_kwargs=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.remove()

    def _keep(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        # A deep copy of the module, made during the batch, carries this hook too.
        if module is not self._module or self._settled or (self.call and not torch.is_grad_enabled()):
            return
        self._settled = torch.is_grad_enabled()
        try:
            self.call = keep(Call(module, args, kwargs), self._max_elements, self._batch_size)
        except Exception as error:  # this runs inside the user's forward, which must go on
            pass_on_interruption(error)
            self.obstacle = reason_for(error)


def keep(call: Call, max_elements: int, batch_size: int | None) -> Call:
    """A copy of a call's arguments, cut to a few samples if they are too large.

    Raises:
        OverBudget: If they still are.
    """
    with internals.unobserved(), torch.inference_mode(False):
        if _elements(call) > max_elements:
            call = next(smaller_calls(call, batch_size), call)
        Budget(max_elements=max_elements).check_size(_elements(call))
        return call.snapshot()


def _elements(call: Call) -> int:
    return sum(tensor.numel() for tensor in tensors_in((call.args, call.kwargs)))


def hookable(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that take a hook without any effect: one would take a transformer layer off its fused inference path."""
    fused = (each for each in modules.values() if isinstance(each, nn.TransformerEncoderLayer) and not each.training)
    barred = {id(inner) for layer in fused for inner in layer.modules()}
    return {
        name: module
        for name, module in modules.items()
        if id(module) not in barred
        and not isinstance(module, torch.jit.ScriptModule)
        and type(module).forward is not nn.Module.forward
    }
