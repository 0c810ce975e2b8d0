"""Splits a call into the calls of custom Functions and submodules that it makes, so that each can be probed alone."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.autograd import Function

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.experiment import Experiment, Offsets
from lightning_gradguard.probing.functions import watching

# A recurrent cell calls the same thing at every time step; the first few stand for the rest.
_CALLS_KEPT = 3


@dataclass(frozen=True)
class Part:
    """An inner call, and the dotted name of the submodule that it is, or that makes it."""

    module: str
    call: Call


def parts_of(experiment: Experiment, offsets: Offsets, functions: Sequence[type[Function]]) -> list[Part]:
    """The calls of ``functions``, then those of the submodules, the deepest first."""
    recorder = _Recorder(functions)
    experiment.within(recorder.around).output(offsets)
    return sorted(recorder.parts, key=lambda part: (part.call.function is None, -part.module.count(".")))


class _Recorder:
    def __init__(self, functions: Sequence[type[Function]]) -> None:
        self.parts: list[Part] = []
        self._functions = functions
        self._running = [""]
        self._calls: Counter[tuple[str, object]] = Counter()

    @contextmanager
    def around(self, target: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in target.named_modules() if isinstance(target, nn.Module) else ():
                if name:
                    enter = functools.partial(self._enter, name)
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(watching(self._functions, self._keep))
            yield

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(name)
        self._keep(Call(module, args, kwargs))

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def _keep(self, call: Call) -> None:
        key = (self._running[-1], call.function)
        self._calls[key] += 1
        if self._calls[key] <= _CALLS_KEPT:
            self.parts.append(Part(self._running[-1], call.snapshot()))
