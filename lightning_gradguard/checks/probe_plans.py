"""What ``GradCheck`` probes and when: the modules that the user names, or else what it finds by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Protocol

from lightning_gradguard.common import settings
from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture

SHARDED = "its weights are sharded across ranks"


@dataclass(frozen=True)
class Target:
    """Something to probe.

    Attributes:
        subject: The name of its result.
        module: The submodule to blame; empty for a Function that none calls.
        call: The call, unless there is an ``obstacle``.
        max_elements: Its limit on size.
    """

    subject: str
    module: str
    call: Call | None
    max_elements: int
    obstacle: str = ""


class Plan(Protocol):
    """Captures calls during a batch and hands them over after it.

    Attributes:
        watching: Whether the present batch may give any.
    """

    watching: bool

    def before_batch(self, batch: Batch) -> None: ...

    def targets(self, batch: Batch) -> Iterator[Target]: ...

    def sleeps_until(self) -> int: ...

    def obstacle(self) -> str: ...

    def memory(self) -> dict[str, Any]: ...

    def recall(self, memory: dict[str, Any]) -> None: ...


class NamedModules:
    """Each named module, in the first batch that calls it and then at the interval.

    Raises:
        SettingError: If a pattern matches no submodule.
    """

    def __init__(self, run: Run, patterns: Sequence[str], every_n_steps: int, max_elements: int) -> None:
        self._every_n_steps, self._max_elements = every_n_steps, max_elements
        self._due_at: dict[str, int] = {}
        self._misses: dict[str, int] = {}
        self._captures: dict[str, Capture] = {}
        self._probed: set[str] = set()
        self.watching = False
        names = [name for name in run.modules() if name]
        for pattern in patterns:
            matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
            if not matches:
                nearest = settings.suggestion(pattern, names)
                raise settings.SettingError(f"`{pattern}` in `modules` matches no submodule{nearest}")
            self._due_at.update(dict.fromkeys(matches, 0))

    def before_batch(self, batch: Batch) -> None:
        self._captures = {}
        due = [name for name, step in self._due_at.items() if step <= batch.step]
        self.watching = bool(due)
        if not due:
            return
        batch.eager()
        modules = batch.run.modules()
        for name in due:
            if name in modules:
                capture = Capture(modules[name], self._max_elements, batch.size)
                self._captures[name] = batch.cleanup.enter_context(capture)
            else:
                self._postpone(name, batch.step)

    def targets(self, batch: Batch) -> Iterator[Target]:
        captures, self._captures = self._captures, {}
        for name, capture in captures.items():
            if capture.call is None and not capture.obstacle:
                self._postpone(name, batch.step)
                if name not in self._probed:  # an earlier verdict says more than this one
                    reason = f"it was not called at step {batch.step}, and is tried again later"
                    yield Target(name, name, None, self._max_elements, reason)
                continue
            self._misses.pop(name, None)
            self._probed.add(name)
            self._due_at[name] = (batch.step // self._every_n_steps + 1) * self._every_n_steps
            if batch.run.sharded and any(True for _ in batch.run.modules()[name].parameters()):
                yield Target(name, name, None, self._max_elements, SHARDED)
            else:
                yield Target(name, name, capture.call, self._max_elements, capture.obstacle)

    def sleeps_until(self) -> int:
        return min(self._due_at.values())

    def obstacle(self) -> str:
        return ""

    def memory(self) -> dict[str, Any]:
        return {"due_at": dict(self._due_at)}

    def recall(self, memory: dict[str, Any]) -> None:
        # The resumed run may name other modules.
        self._due_at.update({name: step for name, step in memory.get("due_at", {}).items() if name in self._due_at})

    def _postpone(self, name: str, step: int) -> None:
        """Wait ever longer, since each try costs a compiled model a slow batch; odd waits meet alternating branches."""
        misses = self._misses[name] = self._misses.get(name, 0) + 1
        self._due_at[name] = step + min(2**misses - 1, self._every_n_steps)
