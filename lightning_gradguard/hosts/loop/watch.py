"""The ``with`` block around a plain loop."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Generic, TypeVar

from torch import nn

from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.engine.engine import Engine
from lightning_gradguard.engine.host import Host
from lightning_gradguard.evidence import step_hooks
from lightning_gradguard.hosts.loop import intercepts
from lightning_gradguard.hosts.loop.batch_finder import BatchFinder, Stop
from lightning_gradguard.hosts.loop.host import LoopHost, Models

Guard = TypeVar("Guard")


class Watch(Generic[Guard]):
    """Entering it gives the guard. Leaving it removes every patch and hook, and gives the summary."""

    def __init__(
        self,
        guard: Guard,
        model: Models,
        log_dir: str | os.PathLike[str] | None,
        start: Callable[[object, Host], Engine],
    ) -> None:
        if not isinstance(log_dir, str | os.PathLike | None) or log_dir == "":
            raise SettingError(f"`log_dir` must be a path or None, not {log_dir!r}")
        _check_models(model)
        self._guard, self._arguments, self._start = guard, (model, log_dir), start
        self._installed = ExitStack()

    def __enter__(self) -> Guard:
        if intercepts.is_listening():
            raise SettingError("this thread is in a `watch` block already; one takes a list or dict of models")
        self._host = LoopHost(*self._arguments)
        self._engine = self._start(self, self._host)
        self._engine.begin_fit()
        self._finder = BatchFinder(self._host, self._engine)
        self._installed.enter_context(intercepts.listening(self._finder))
        self._installed.enter_context(step_hooks.noting_steps(partial(intercepts.tell_directly, "note_step")))
        return self._guard

    def __exit__(self, kind: object, exception: BaseException | None, traceback: TracebackType | None) -> bool:
        self._installed.close()
        stopped = isinstance(exception, Stop)
        try:
            if exception is None or stopped:
                self._finder.end()
            else:
                self._host.course.traceback = traceback
                self._finder.interrupt()
        finally:
            self._engine.finish(None if stopped else exception, even_unstarted=True)
            self._host.close()
        return stopped


def _check_models(models: object) -> None:
    if isinstance(models, Mapping | list | tuple) and models:
        for each in models.values() if isinstance(models, Mapping) else models:
            _check_models(each)
    elif not isinstance(models, nn.Module):
        raise SettingError(f"`model` must be a `torch.nn.Module`, or a list or dict of them, not {models!r:.80}")
