"""The settings that apply to all checks on a Trainer."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_gradguard.ignore import Entry


@dataclass(frozen=True)
class Options:
    """``GradGuard``'s arguments after validation. The defaults serve checks that run without one."""

    ignore: tuple[Entry, ...] = ()
    action: str = "warn"
    action_on: str = "error"
    every_n_steps: int = 1
    trace: bool = True
    replay: bool = True
