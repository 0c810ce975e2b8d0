"""Sees through FSDP: which parameter a gathered tensor stands for, and which operations are FSDP's own."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
FSDP_FOLDER = os.path.join(_TORCH, "distributed", "fsdp", "")
_MODULE = os.path.join(_TORCH, "nn", "modules", "module.py")

PASSING = "RegisterPostBackwardFunction"
"""The node through which FSDP2 leads a module's inputs, unchanged."""


class Gathered:
    """A step computes with gathered tensors, while the model and its optimizer hold the shards.

    FSDP2 gathers into a second parameter. FSDP splits one flat parameter, and gives a view of each part its shape.

    Attributes:
        exists: Whether either is in use.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        modules = [] if model is None else list(model.modules())
        self._pairs = [pair for module in modules for group in _groups_of(module) for pair in group.fsdp_params]
        self._shards: dict[int, Tensor] = {}
        self._flattened = any(_is_flattened(each) for module in modules for each in module._parameters.values())
        self.exists = bool(self._pairs) or self._flattened

    def original(self, tensor: Tensor) -> Tensor:
        """The parameter that a tensor stands for, or else the tensor itself."""
        if self._flattened and _is_flat(flat := tensor._base):
            return next((p for p, view in zip(flat._params, flat._tensors, strict=True) if view is tensor), tensor)  # type: ignore[union-attr]
        if self._pairs and isinstance(tensor, nn.Parameter) and id(tensor) not in self._shards:
            # A module has no second parameter before its first call.
            made = [pair for pair in self._pairs if hasattr(pair, "_unsharded_param")]
            self._shards.update((id(pair._unsharded_param), pair.sharded_param) for pair in made)
            self._pairs = [pair for pair in self._pairs if not hasattr(pair, "_unsharded_param")]
        return self._shards.get(id(tensor), tensor)

    def leaf_at(self, node: Any) -> Tensor | None:
        """The tensor whose gradient a node collects, if any."""
        sources = node.next_functions
        if not sources:
            return self.original(node.variable) if hasattr(node, "variable") else None
        split, part = sources[0]
        if not self._flattened or split is None or not split.next_functions:
            return None
        flat: Any = getattr(split.next_functions[0][0], "variable", None)
        leaf: Tensor | None = flat._params[part - sum(flat._is_padding_mask[:part])] if _is_flat(flat) else None
        return leaf


def is_run_by_fsdp(frame: FrameType | None) -> bool:
    """Whether the operation that ``frame`` dispatches belongs to FSDP and not to a module that it wraps."""
    while frame is not None and (file := frame.f_code.co_filename).startswith(_TORCH) and file != _MODULE:
        if file.startswith(FSDP_FOLDER):
            return True
        frame = frame.f_back
    return False


def _groups_of(module: nn.Module) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state") or (state := module._get_fsdp_state()) is None:  # type: ignore[operator]
        return []
    # Older releases of torch have one group for each module.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _is_flattened(parameter: Tensor | None) -> bool:
    """While its module runs, a plain view takes the parameter's place."""
    return _is_flat(parameter._base) if type(parameter) is Tensor else hasattr(parameter, "_fsdp_flattened")


def _is_flat(tensor: Tensor | None) -> bool:
    """Without ``use_orig_params`` it has no ``_params``, and is itself what the model and the optimizer hold."""
    return getattr(tensor, "_params", None) is not None and hasattr(tensor, "_is_padding_mask")
