"""What the variables and the source of a running loop say: its optimizers, its schedulers and its length."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_gradguard.evidence.model import Plan
from lightning_gradguard.source import loops
from lightning_gradguard.source.frames import Frame, is_forwarding, origin_of
from lightning_gradguard.source.syntax import text_at
from lightning_gradguard.tracing.origins import Origin

_MAX_ITEMS = 64


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, without those of the frameworks."""
    frames: list[FrameType] = []
    while frame is not None:
        if origin_of(frame.f_code.co_filename) != "framework" and not is_forwarding(frame.f_code):
            frames.append(frame)
        frame = frame.f_back
    return frames


def users(frames: Sequence[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if origin_of(frame.f_code.co_filename) == "user"]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Its own, and the globals that it names."""
    code = frame.f_code
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return variables | dict(frame.f_locals)
    # Here a function has one copy of its variables. It is what `locals()` gave, and keeps alive what the user deletes.
    if {"locals", "vars"}.isdisjoint(code.co_names) or not loops.asks_for_locals(code):
        variables |= (own := frame.f_locals)
        own.clear()
    return variables


def spoilt_loss(frames: Sequence[FrameType]) -> Tensor | None:
    """A single number with a graph that is not finite, as a loop leaves it when it skips or ends on a NaN."""
    held = (value for frame in users(frames) for value in variables_of(frame).values())
    losses = (each for each in held if type(each) is Tensor and not each.ndim and each.grad_fn is not None)
    return next((each for each in losses if not each.isfinite()), None)


def steppers(frames: Sequence[FrameType], model: type) -> list[tuple[Any, Origin]]:
    """The optimizers and schedulers that the frames hold, each with the assignment that built it if that is known."""
    found: dict[int, tuple[Any, Origin]] = {}
    for frame in frames:
        variables = variables_of(frame)
        attributes = getattr(variables.get("self"), "__dict__", {})
        for name, value in [*variables.items(), *((f"self.{name}", each) for name, each in attributes.items())]:
            for stepper in _steppers_in(value):
                is_own = origin_of(frame.f_code.co_filename) == "user"
                built = loops.assignment_before(_frozen(frame), name, type(variables.get("self"))) if is_own else None
                if id(stepper) not in found or (built and not found[id(stepper)][1].stack):
                    found[id(stepper)] = stepper, Origin((built,) if built else ())
    codes = functions(frames)
    for key, (stepper, origin) in found.items():
        kind = type(stepper).__name__
        if not (origin.stack and text_at(origin.stack[0]).partition("(")[0].endswith(kind)):
            # The variable may have it from a factory.
            built = loops.only_call_of(kind, codes, model)
            found[key] = stepper, Origin((built,)) if built else origin
    return list(found.values())


def functions(frames: Sequence[FrameType]) -> list[Any]:
    """The user's code that runs in these frames, what it names, and the methods of the objects that it belongs to."""
    codes = []
    for frame in users(frames):
        variables = variables_of(frame)
        methods = vars(type(variables["self"])).values() if "self" in variables else ()
        named = [each.__code__ for each in (*variables.values(), *methods) if type(each) is FunctionType]
        codes += [frame.f_code, *(code for code in named if origin_of(code.co_filename) == "user")]
    return codes


def plan(frames: Sequence[FrameType], per_epoch: int | None, batch_size: object) -> tuple[Plan, bool]:
    """From the ``range`` of the loops around a call, and whether a ``break`` may end them early."""
    around = [loop for frame in users(frames) for loop in loops.around(_frozen(frame), variables_of(frame))]
    counts = [loop.count for loop in around]
    size = batch_size if isinstance(batch_size, int) else None
    if per_epoch is None and len(counts) == 1:
        return Plan(counts[0]), around[0].breaks
    if len(counts) != 2:
        return Plan(None, per_epoch, size), True
    per_epoch, epochs = counts[0] or per_epoch, counts[1]
    return Plan(per_epoch * epochs if per_epoch and epochs else None, per_epoch, size), any(x.breaks for x in around)


def _frozen(frame: FrameType) -> Frame:
    return Frame(frame.f_code, frame.f_lasti)


def _steppers_in(value: Any) -> Iterator[Any]:
    """Only types are asked, since any other question could run the user's code."""
    kind = type(value)
    held = value.values() if kind is dict else value if kind in (list, tuple) else [value]
    for each in islice(held, _MAX_ITEMS):
        # The wrappers of Fabric and Accelerate have no groups of their own.
        while issubclass(type(each), Optimizer) and "param_groups" not in vars(each):
            each = next((inner for inner in vars(each).values() if issubclass(type(inner), Optimizer)), None)
        if type(each).__name__ == "AcceleratedScheduler":
            each = each.scheduler
        if issubclass(type(each), Optimizer | LRScheduler):
            yield each
