"""Takes the module calls that are not inside another."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lightning_gradguard.interruptions import tolerating
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call

_MAX_CALLS = 32


@contextmanager
def outermost_calls(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Call]]:
    """Fill a table with the first such call of each module. Its tensors are detached, not copied."""
    calls: dict[str, Call] = {}
    running: list[nn.Module] = []

    def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        # A distributed strategy calls the root with `training_step` in place of its `forward`.
        if module is not modules[name] or (not name and "forward" in vars(module)):
            return
        if not running and name not in calls and len(calls) < _MAX_CALLS:
            with tolerating(), internals.unobserved():  # the user's forward must go on
                calls[name] = Call(module, args, kwargs).with_tensors(lambda tensor, _: tensor.detach())
        running.append(module)

    def leave(module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and running and running[-1] is module:
            running.pop()

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield calls
