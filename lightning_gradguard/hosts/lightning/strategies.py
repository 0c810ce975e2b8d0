"""What each of Lightning's strategies does to parameters and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.common.names import class_names, clean
from lightning_gradguard.evidence.parameters import Floats

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_UNREADABLE = {
    "DeepSpeedStrategy": "DeepSpeed keeps the gradients to itself",
    "XLAStrategy": "reading gradients would make XLA compile on every step",
    "XLAFSDPStrategy": "reading gradients would make XLA compile on every step",
    "SingleDeviceXLAStrategy": "reading gradients would make XLA compile on every step",
}


def why_gradients_are_unreadable(trainer: Trainer) -> str:
    """Empty if they can be read."""
    return next((_UNREADABLE[name] for name in class_names(trainer.strategy) if name in _UNREADABLE), "")


def is_sharded(trainer: Trainer) -> bool:
    if {"FSDPStrategy", "ModelParallelStrategy"} & set(class_names(trainer.strategy)):
        return True
    return any(hasattr(parameter, "placements") for parameter in trainer.lightning_module.parameters())


def runs_in_child_process(trainer: Trainer) -> bool:
    """Whether the user's own objects stay behind in a parent, as under ``ddp_spawn``."""
    return bool({"_MultiProcessingLauncher", "_XLALauncher"} & set(class_names(trainer.strategy.launcher)))


def at_worker_exit(trainer: Trainer, callback: Callable[[BaseException], None]) -> None:
    """Be told what ends this child process. Lightning calls ``on_exception`` only in the parent."""
    run_stage = trainer._run_stage

    # Newer Pythons have forgotten the exception by the time that they run a finaliser.
    def run_and_tell() -> Any:
        del trainer._run_stage  # it could not be pickled
        try:
            return run_stage()
        except BaseException as ending:
            callback(ending)
            raise

    trainer._run_stage = run_and_tell  # type: ignore[method-assign]
    # For an end outside the loops. Unlike `atexit`, this also runs in a forked process.
    Finalize(None, callback, (SystemExit(),), exitpriority=100)


def rejects_unused_parameters(trainer: Trainer) -> list[str] | None:
    """If DDP raises after a backward pass that misses a parameter: the names that it overlooks."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, DistributedDataParallel) or wrapper.find_unused_parameters or wrapper.static_graph:
        return None
    return list(wrapper.parameters_to_ignore)


def unreplicated_parameters(trainer: Trainer) -> set[str] | None:
    """If DDP is meant to keep the ranks' weights equal: the names that it is told to leave alone."""
    wrapper, strategy = trainer.strategy.model, trainer.strategy
    if not isinstance(wrapper, DistributedDataParallel) or trainer.world_size < 2:
        return None
    hooks = [getattr(strategy, "_ddp_comm_hook", None), *(hook for hook, _ in getattr(wrapper, "_comm_hooks", ()))]
    kinds = [getattr(hook, "__name__", "") for hook in hooks] + [type(each).__name__ for each in trainer.optimizers]
    averages_later = any("localsgd" in name.lower() or name == "noop_hook" for name in kinds)
    whole = wrapper.process_group.size() == trainer.world_size
    return {clean(name) for name in wrapper.parameters_to_ignore} if whole and not averages_later else None


def splits_data(trainer: Trainer) -> bool:
    """Under tensor parallelism, ranks share their batches."""
    return trainer.world_size > 1 and bool({"DDPStrategy", "FSDPStrategy"} & set(class_names(trainer.strategy)))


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


def shares_of_whole(trainer: Trainer, tensors: Sequence[Tensor]) -> Floats:
    """For each parameter, one over the number of ranks that hold the same piece of it."""
    pieces: dict[int, int] = {}
    for module in trainer.strategy.model.modules() if trainer.strategy.model is not None else ():
        if "FullyShardedDataParallel" in class_names(module):
            wrapper: Any = module
            count = 1 if wrapper.sharding_strategy.name == "NO_SHARD" else wrapper.world_size
            pieces.update({id(parameter): count for parameter in module.parameters()})
    return np.array([pieces.get(id(tensor), _pieces(tensor)) / trainer.world_size for tensor in tensors])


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
