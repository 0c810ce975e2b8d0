"""What each of Lightning's strategies does to parameters and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from lightning_gradguard.common.names import class_names
from lightning_gradguard.hosts.parallel import has_shards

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
    return has_shards(trainer.lightning_module)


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


def splits_data(trainer: Trainer) -> bool:
    """Under tensor parallelism, ranks share their batches."""
    return trainer.world_size > 1 and bool({"DDPStrategy", "FSDPStrategy"} & set(class_names(trainer.strategy)))
