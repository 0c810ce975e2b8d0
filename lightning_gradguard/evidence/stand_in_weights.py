"""Lets one rank run a sharded model alone. The values are wrong, so only the shape of the graph means anything."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.common.names import class_names
from lightning_gradguard.evidence.numerics import local
from lightning_gradguard.tracing.sharding import FSDP_FOLDER, Gathered


def can_stand_alone(model: nn.Module) -> bool:
    """Without ``use_orig_params``, FSDP's layers have no parameters to replace, only views of freed memory."""
    return not any(name.endswith("_flat_param") for name, _ in model.named_parameters())


@contextmanager
def standing_alone(model: nn.Module, true_shapes: Mapping[int, Sequence[int]]) -> Iterator[None]:
    """Replace the parameters by whole ones, and take the sharding's hooks and wrappers out of the way."""
    with ExitStack() as undo:
        gathered = Gathered(model)
        stand_ins = {id(each): _stand_in(gathered.original(each), true_shapes) for each in model.parameters()}
        for module in list(model.modules()):
            attributes = vars(module)
            for table in (module._parameters, attributes):
                _change(table, {key: stand_ins[id(old)] for key, old in table.items() if id(old) in stand_ins}, undo)
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = attributes[name]
                kept = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_of_sharding(hook))
                _change(attributes, {name: kept}, undo)
            children = {key: each for key, each in module._modules.items() if each is not None}
            wrappers = {key: each for key, each in children.items() if "FullyShardedDataParallel" in class_names(each)}
            _change(module._modules, {key: wrapper.module for key, wrapper in wrappers.items()}, undo)
            if hasattr(type(module), "_get_fsdp_state"):
                # `register_fsdp_forward_method` wraps methods; `unshard` and its like ask for the state.
                methods = {key: each.__wrapped__ for key, each in attributes.items() if _is_wrapped_method(each)}
                _change(attributes, {**methods, "_get_fsdp_state": _no_state}, undo)
        yield


def _stand_in(parameter: Tensor, true_shapes: Mapping[int, Sequence[int]]) -> nn.Parameter:
    """Its rows overlap, so that it takes next to no memory. This rank's own values give it the right scale."""
    shape = true_shapes.get(id(parameter), parameter.shape)
    length = sum(shape) + 1
    values = local(parameter).detach().flatten()[:length]
    values = values if len(values) else values.new_full((1,), 0.01)
    values = values.repeat(math.ceil(length / len(values)))
    return nn.Parameter(torch.as_strided(values, tuple(shape), (1,) * len(shape)), parameter.requires_grad)


def _change(table: MutableMapping[str, Any], changes: Mapping[str, Any], undo: ExitStack) -> None:
    for key, value in changes.items():
        undo.callback(partial(table.__setitem__, key, table[key]) if key in table else partial(table.pop, key))
        table[key] = value


def _is_of_sharding(hook: Any) -> bool:
    owner = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return owner.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))


def _is_wrapped_method(attribute: Any) -> bool:
    return isinstance(attribute, MethodType) and attribute.__code__.co_filename.startswith(FSDP_FOLDER)


def _no_state() -> None:
    """Whatever would gather weights fails on this, which only ends the replay."""
