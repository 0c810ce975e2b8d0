"""What the engine needs to know of a plain loop."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, distributed, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gradguard.engine.host import Setup
from lightning_gradguard.engine.loose_ranks import LooseRanks
from lightning_gradguard.evidence.batches import Batches
from lightning_gradguard.evidence.checkpoints import Restored, Saved
from lightning_gradguard.evidence.logged import Logged
from lightning_gradguard.evidence.model import classes_of
from lightning_gradguard.evidence.optimizers import Schedulers, tensors_of
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.traces import Beginning
from lightning_gradguard.hosts import parallel
from lightning_gradguard.hosts.loop import intercepts, variables
from lightning_gradguard.hosts.loop.feed import Feed
from lightning_gradguard.hosts.loop.replay import Course
from lightning_gradguard.hosts.loop.words import in_a_loop
from lightning_gradguard.hosts.scaling import scale_of
from lightning_gradguard.hosts.undoing import undone
from lightning_gradguard.reporting.event_files import TensorBoard
from lightning_gradguard.reporting.loggers import local_path
from lightning_gradguard.reporting.report import Writer
from lightning_gradguard.reporting.report_file import ReportFile
from lightning_gradguard.source.frames import is_users_class
from lightning_gradguard.source.loops import as_class
from lightning_gradguard.tracing.mode import Enough, recording
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.recorder import Recorder

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]

_CPU = torch.device("cpu")
_UNSEEN: dict[type, str] = {
    Logged: "outside a Trainer, scores and validation losses are not seen; only modes and inputs are judged",
    **dict.fromkeys((Saved, Restored), "outside a Trainer, checkpoints are not seen; only drift is judged"),
}


class LoopHost:
    """See ``engine.host.Host``.

    Attributes:
        feed: Where the batches come from.
        course: How the present batch has run.
        scaler: The one that has scaled a loss, if any has.
        foreign_passes: How many backward passes were of other models.
        sees_batches: Whether the first batch was seen whole.
        stopping: Whether the loop is to end.
    """

    manual, in_child = True, False

    def __init__(self, model: Models, log_dir: str | os.PathLike[str] | None) -> None:
        self._model: nn.Module | None = _as_one(model)
        given = model.modules() if isinstance(model, nn.Module) else ()
        self._wrapper = next((each for each in given if isinstance(each, DistributedDataParallel)), None)
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank, self.world_size = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)
        self.feed, self.course = Feed(), Course()
        self.scaler: object = None
        self.foreign_passes = 0
        self.sees_batches = self.stopping = False
        self._folder = None if log_dir is None else _Folder(str(local_path(log_dir) or log_dir))
        self._steppers: list[weakref.ref[Any]] = []

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self._model.parameters()), _CPU) if self._model is not None else _CPU

    def adopt(self, wrapper: nn.Module) -> bool:
        """Says whether a wrapper that is called holds a watched module."""
        inner, model = wrapper, self._model
        while isinstance(inner, intercepts.WRAPPERS):
            inner = next(inner.children())
        if model is None or all(inner is not each for each in model.modules()):
            return False
        if isinstance(wrapper, OptimizedModule) and inner is model:
            self._model = _Compiled(model)
        self._wrapper = next(
            (each for each in wrapper.modules() if isinstance(each, DistributedDataParallel)), self._wrapper
        )
        return True

    def search(self, frames: Sequence[FrameType], origins: Origins) -> None:
        """An optimizer that holds none of the model's parameters matters only if none does."""
        assert self._model is not None
        found, own = variables.steppers(frames, classes_of(self._model)[""]), set(map(id, self._model.parameters()))
        optimizers = [each for each, _ in found if isinstance(each, Optimizer)]
        optimizers = [each for each in optimizers if not own.isdisjoint(map(id, tensors_of(each)))] or optimizers
        kept = [(each, origin) for each, origin in found if each in optimizers or not isinstance(each, Optimizer)]
        self._steppers = [weakref.ref(each) for each, _ in kept]
        for stepper, origin in kept:
            origins.note(stepper, origin)

    def close(self) -> None:
        """A guard is kept for its findings, and must not keep the model or the data."""
        self._model = self._wrapper = self.scaler = None
        self.feed, self.course = Feed(), Course()
        if self._folder is not None and "experiment" in vars(self._folder):
            with suppress(OSError):  # the writer has told of it
                self._folder.experiment.close()

    def ranks(self) -> LooseRanks:
        self._ranks = LooseRanks(self.rank, self.world_size)
        return self._ranks

    def remarks(self) -> Sequence[str]:
        foreign = f"{self.foreign_passes} backward passes did not reach the watched model, and were not judged"
        alone = "the ranks did not stay in step, so they were not compared; these findings are the first rank's"
        return [foreign] * bool(self.foreign_passes) + [alone] * self._ranks.stranded

    def module(self) -> nn.Module | None:
        return self._model

    def setup(self) -> Setup:
        assert self._model is not None
        frames, feed, wrapper = variables.frames_from(sys._getframe()), self.feed, self._wrapper
        if getattr(getattr(wrapper, "_join_config", None), "enable", False):
            self._ranks.strand()  # they may have unequal numbers of batches
        plan, may_break = variables.plan(frames, feed.length, getattr(feed.loader, "batch_size", None))
        unseen = {} if self.sees_batches else {Batches: "the batches were not seen to come from a `DataLoader`"}
        is_whole = wrapper is not None and len(list(wrapper.parameters())) == len(list(self._model.parameters()))
        running = [frame.f_code for frame in variables.users(frames)]
        return Setup(
            planned_steps=None if may_break else plan.steps,
            sharded=parallel.has_shards(self._model),
            unreadable="reading gradients would make XLA compile on every step" * (self.device.type == "xla"),
            plan=plan,
            validates=True,
            splits_data=wrapper is not None,
            unreplicated=parallel.unreplicated_parameters(wrapper, self.optimizers(), self.world_size)
            if is_whole
            else None,
            wrapped=frozenset(map(id, getattr(wrapper, "_module_parameters", ()))),
            loop=as_class(variables.functions(frames), classes_of(self._model)[""], running),
            unseen=_UNSEEN | unseen,
        )

    def writers(self) -> Mapping[str, Writer]:
        if self._folder is None:
            return {}
        curves = TensorBoard(self._folder, int)
        return {"report file": ReportFile([curves], lambda url: url_to_fs(url)[0]), "logging to TensorBoard": curves}

    def optimizers(self) -> Sequence[Optimizer]:
        return [each for stepper in self._steppers if isinstance(each := stepper(), Optimizer)]

    def schedulers(self) -> Schedulers:
        alive = (stepper() for stepper in self._steppers)
        found = [each for each in alive if each is not None and not isinstance(each, Optimizer)]
        parts = [part for each in found for part in getattr(each, "_schedulers", ())]
        return [(each, False, 1) for each in found if each not in parts]

    def loader(self) -> object:
        return self.feed.loader

    def logged(self) -> Mapping[str, Any]:
        return {}

    last_computed = logged

    def monitored(self) -> Sequence[str]:
        return ()

    def loss_divisor(self) -> int:
        return 1

    def loss_scale(self) -> Tensor | None:
        return scale_of(self.scaler)

    def true_shapes(self) -> Mapping[int, Sequence[int]]:
        return {} if self._model is None else parallel.unflattened_shapes(self._model)

    def shares(self, tensors: Sequence[Tensor]) -> Floats:
        return parallel.shares_of_whole(self._model, tensors, self.world_size)

    def reduction_is_unfinished(self) -> bool | None:
        return parallel.reduction_is_unfinished(self._wrapper)

    def replay(self, beginning: Beginning, recorder: Recorder, passes: int) -> None:
        """An exception only ends the trace: it may be the very one that is being explained."""
        assert self._model is not None
        if (statements := self.course.statements()) is None:
            recorder.trace.error = LookupError("the loop's statements cannot be run again")
            return
        steppers = [each for stepper in self._steppers if (each := stepper()) is not None]
        with ExitStack() as around:
            around.enter_context(intercepts.replaying())
            around.enter_context(
                undone(_with_others(self._model, statements.values), steppers, beginning, self.device, self.world_size)
            )
            if self.course.autocast is not None:
                around.enter_context(torch.autocast(self.device.type, self.course.autocast))
            with suppress(Enough, Exception), recording(recorder, rehearsed_passes=1):
                statements.run()

    def reword(self, text: str) -> str:
        return in_a_loop(text)

    def note_errors(self, count: int) -> None:
        """No callback monitors them."""

    def any_rank(self, decision: bool) -> bool:
        """Loose ranks take no vote."""
        return decision

    def stop(self) -> None:
        self.stopping = True


class _Compiled(nn.Module):
    """Marks a model as compiled, as torch's wrapper does."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._orig_mod = model


class _Folder:
    """As much of a logger as the writers need. Only the rank that writes opens a file."""

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir

    @cached_property
    def experiment(self) -> Any:
        from torch.utils.tensorboard.writer import SummaryWriter

        return SummaryWriter(self.log_dir)


def _with_others(model: nn.Module, values: Sequence[Any]) -> nn.Module:
    """A criterion or a teacher has state too, and may be an attribute of the loop's object."""
    held = (each for value in values if is_users_class(type(value)) for each in getattr(value, "__dict__", {}).values())
    return nn.ModuleList([model, *(each for each in (*values, *held) if issubclass(type(each), nn.Module))])


def _as_one(models: Models) -> nn.Module:
    if isinstance(models, nn.Module):
        return _unwrapped(models)
    named = models.items() if isinstance(models, Mapping) else enumerate(models)
    holder = nn.Module()
    holder._modules.update({str(name): _as_one(each) for name, each in named})
    return holder


def _unwrapped(model: Any) -> nn.Module:
    """Without the wrappers of Fabric and of data parallelism, which would show in every name."""
    if "_forward_module" in model._modules:
        return _unwrapped(model._modules["_forward_module"])
    if isinstance(model, OptimizedModule):
        return _Compiled(_unwrapped(model._orig_mod))
    return _unwrapped(model.module) if isinstance(model, intercepts.WRAPPERS) else model
