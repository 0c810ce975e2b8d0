"""Splits a call into the calls of custom Functions and submodules that it makes, so that each can be probed alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import nn

from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.experiment import Experiment, Offsets
from lightning_gradguard.probing.reach import Returned
from lightning_gradguard.probing.watching import watching_functions, watching_modules

# A recurrent cell calls the same thing at every time step; the first few stand for the rest.
_CALLS_KEPT = 3


@record
class Part:
    """An inner call, and the dotted name of the submodule that it is, or that makes it."""

    module: str
    call: Call


def parts_of(experiment: Experiment, offsets: Offsets) -> list[Part]:
    """The calls of the custom Functions in its graph, then those of the submodules, the deepest first."""
    functions = list(experiment.reach(offsets).functions)
    kept: list[tuple[str, Call, Returned | None]] = []
    names: dict[int, str] = {}
    calls: Counter[tuple[str, object]] = Counter()

    def keep(call: Call, frame: FrameType) -> None:
        running = (names.get(id(module)) for _, (module, _, _) in internals.module_calls(frame))
        name = next(filter(None, running), "")
        calls[name, call.function] += 1
        if calls[name, call.function] <= _CALLS_KEPT:
            kept.append(
                (name, call.snapshot(experiment.budget.max_elements), None if call.function else Returned(frame))
            )

    @contextmanager
    def around(target: Any) -> Iterator[None]:
        modules = dict(nn.Module.named_modules(target)) if isinstance(target, nn.Module) else {}
        modules.pop("", None)
        names.update({id(module): name for name, module in modules.items()})
        with watching_modules(modules.values(), keep), watching_functions(functions, keep):
            yield

    reach, outer, parts = experiment.within(around).reach(offsets), experiment.call, []
    for name, call, returned in kept:
        unused = reach.functions.get(call.function, frozenset()) if call.function else frozenset()
        if returned is not None:
            returned.note(reach)
            unused = returned.unused
        parts.append(Part(name, replace(call, unused=unused, second_order=outer.second_order, narrow=outer.narrow)))
    return sorted(parts, key=lambda part: (part.call.function is None, -part.module.count(".")))
