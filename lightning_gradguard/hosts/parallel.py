"""What DDP, FSDP and tensor parallelism do to parameters and their gradients, under any host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.common.names import class_names, clean
from lightning_gradguard.evidence.parameters import Floats


def has_shards(model: nn.Module) -> bool:
    flattened = any("FullyShardedDataParallel" in class_names(module) for module in model.modules())
    return flattened or any(hasattr(parameter, "placements") for parameter in model.parameters())


def unreplicated_parameters(
    wrapper: object, optimizers: Sequence[object], world_size: int, hook: object = None
) -> set[str] | None:
    """If DDP is meant to keep the ranks' weights equal: the names that it is told to leave alone."""
    if not isinstance(wrapper, DistributedDataParallel) or world_size < 2:
        return None
    hooks = [hook, *(each for each, _ in getattr(wrapper, "_comm_hooks", ()))]
    kinds = [getattr(each, "__name__", "") for each in hooks] + [type(each).__name__ for each in optimizers]
    averages_later = any("localsgd" in name.lower() or name == "noop_hook" for name in kinds)
    whole = wrapper.process_group.size() == world_size
    return {clean(name) for name in wrapper.parameters_to_ignore} if whole and not averages_later else None


def reduction_is_unfinished(model: object) -> bool | None:
    """Whether DDP still waits for a gradient of the last backward pass; None if there is no telling."""
    check = getattr(getattr(model, "reducer", None), "_check_reducer_finalized", None)
    if check is None:
        return None
    try:
        check()
    except RuntimeError:
        return True
    return False


def shares_of_whole(model: nn.Module | None, tensors: Sequence[Tensor], world_size: int) -> Floats:
    """For each parameter, one over the number of ranks that hold the same piece of it."""
    pieces: dict[int, int] = {}
    for module in model.modules() if model is not None else ():
        if "FullyShardedDataParallel" in class_names(module):
            wrapper: Any = module
            count = 1 if wrapper.sharding_strategy.name == "NO_SHARD" else wrapper.world_size
            pieces.update({id(parameter): count for parameter in module.parameters()})
    return np.array([pieces.get(id(tensor), _pieces(tensor)) / world_size for tensor in tensors])


def unflattened_shapes(module: nn.Module) -> dict[int, Sequence[int]]:
    """The shapes that FSDP's parameters had before it flattened them, by ``id``."""
    shapes: dict[int, Sequence[int]] = {}
    for part in module.modules():
        flat = getattr(getattr(part, "_handle", None), "flat_param", None)
        shapes.update(zip(map(id, getattr(flat, "_params", None) or ()), getattr(flat, "_shapes", ()), strict=False))
    return shapes


def _pieces(tensor: Any) -> int:
    placements = getattr(tensor, "placements", ())
    return math.prod(tensor.device_mesh.size(axis) for axis, kind in enumerate(placements) if not kind.is_replicate())
