"""Splits a call into the calls of custom Functions and submodules that it makes, so that each can be probed alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from torch.autograd import Function

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.experiment import Experiment, Offsets
from lightning_gradguard.probing.watching import watching_functions, watching_modules

# A recurrent cell calls the same thing at every time step; the first few stand for the rest.
_CALLS_KEPT = 3


@dataclass(frozen=True)
class Part:
    """An inner call, and the dotted name of the submodule that it is, or that makes it."""

    module: str
    call: Call


def parts_of(experiment: Experiment, offsets: Offsets, functions: Sequence[type[Function]]) -> list[Part]:
    """The calls of ``functions``, then those of the submodules, the deepest first."""
    parts: list[Part] = []
    names: dict[int, str] = {}
    calls: Counter[tuple[str, object]] = Counter()

    def keep(call: Call, frame: FrameType) -> None:
        running = (names.get(id(module)) for _, (module, _, _) in internals.module_calls(frame))
        name = next(filter(None, running), "")
        calls[name, call.function] += 1
        if calls[name, call.function] <= _CALLS_KEPT:
            parts.append(Part(name, call.snapshot(experiment.budget.max_elements)))

    @contextmanager
    def around(target: Any) -> Iterator[None]:
        modules = dict(nn.Module.named_modules(target)) if isinstance(target, nn.Module) else {}
        modules.pop("", None)
        names.update({id(module): name for name, module in modules.items()})
        with watching_modules(modules.values(), keep), watching_functions(functions, keep):
            yield

    experiment.within(around).output(offsets)
    return sorted(parts, key=lambda part: (part.call.function is None, -part.module.count(".")))
