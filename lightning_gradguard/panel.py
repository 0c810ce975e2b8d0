"""The checks of one run. A check that raises is switched off; the others go on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning_gradguard.common.plain import to_plain
from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.findings import CheckStatus, Finding
from lightning_gradguard.interruptions import pass_on_interruption, tolerating
from lightning_gradguard.signals import Signal, Symptom, failure

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check

_FAILED = "it failed; see the check-failed warning"


def name_of(check: Check) -> str:
    return type(check).__name__


def reject_duplicates(checks: Sequence[Check]) -> None:
    for name, count in Counter(map(name_of, checks)).items():
        if count > 1:
            raise SettingError(
                f"`{name}` is on this Trainer {count} times; `GradGuard()` already includes each built-in check, "
                "and takes a configured one as an argument"
            )


def _validated(said: Iterable[Signal]) -> list[Signal]:
    signals = list(said)
    for signal in signals:
        if not isinstance(signal, Signal):
            raise TypeError(f"a check yields symptoms and recoveries, not {signal!r}")
    return signals


class Panel:
    """Asks each check in turn."""

    def __init__(self, checks: Sequence[Check]) -> None:
        reject_duplicates(checks)
        self.checks = checks
        for check in checks:
            check._note_settings()
        self._off: dict[str, str] = {}
        self._all_failed = False
        self._methods: dict[str, list[tuple[str, Any]]] = {}

    def ask(self, method: str, *arguments: Any) -> list[Signal]:
        """Call a method on the checks that define it, and gather what they say."""
        if method not in self._methods:
            able = (check for check in self.checks if check._defines(method) and name_of(check) not in self._off)
            self._methods[method] = [(name_of(check), getattr(check, method)) for check in able]
        signals: list[Signal] = []
        vars(self).pop("wakes_at", None)  # any call may change it
        for name, function in self._methods[method]:
            try:
                if said := function(*arguments):
                    signals += _validated(said)
            except Exception as error:
                signals.append(self._fail(name, error))
        return signals

    @cached_property
    def wakes_at(self) -> float:
        """The first step on which any check wants to be called for each batch."""
        with tolerating():
            return min((c._wakes_at() for c in self.checks if name_of(c) not in self._off), default=math.inf)
        return 0  # staying awake is always right

    def fail_all(self) -> bool:
        """Switch everything off, and say whether that is news."""
        news, self._all_failed = not self._all_failed, True
        self._switch_off(self.checks, _FAILED)
        return news

    def skip_those_that_need_gradients(self, reason: str) -> None:
        self._switch_off([check for check in self.checks if check.needs_gradients], reason)

    def _switch_off(self, checks: Sequence[Check], reason: str) -> None:
        self._off = dict.fromkeys(map(name_of, checks), reason) | self._off
        self._methods = {}

    def memory(self) -> tuple[dict[str, Any], list[Signal]]:
        memories: dict[str, Any] = {}
        signals: list[Signal] = []
        for check in self.checks:
            if name_of(check) not in self._off:
                try:
                    memories[name_of(check)] = to_plain(check.memory())
                except Exception as error:
                    signals.append(self._fail(name_of(check), error))
        return memories, signals

    def recall(self, memories: dict[str, Any]) -> None:
        for check in self.checks:
            if name_of(check) in memories and name_of(check) not in self._off:
                check.recall(to_plain(memories[name_of(check)]))  # a copy, which the check may keep

    def statuses(self, findings: Sequence[Finding], explained: dict[str, str]) -> list[CheckStatus]:
        return [self._status(check, findings, explained) for check in self.checks if check.codes]

    def _fail(self, name: str, error: Exception) -> Symptom:
        if isinstance(error, SettingError):
            raise error
        pass_on_interruption(error)
        self._off[name], self._methods = _FAILED, {}
        return failure(name, error)

    def _status(self, check: Check, findings: Sequence[Finding], explained: dict[str, str]) -> CheckStatus:
        name = name_of(check)
        own = [finding for finding in findings if finding.code in check.codes]
        counts = Counter(finding.code for finding in own if finding.severity != "info")
        found = [code if count == 1 else f"{code} ({count})" for code, count in counts.items()]
        found += [
            f"{code} (explained by {explained[code]})" for code in check.codes if code in explained.keys() - counts
        ]
        if found:
            resolved = bool(counts) and all(f.resolved_step is not None for f in own if f.severity != "info")
            return CheckStatus(name, "found", ", ".join(found) + "; resolved" * resolved)
        if name in self._off:
            return CheckStatus(name, "skipped", self._off[name])
        try:
            reason, (seen, needed) = check.skipped(), check.progress()
        except Exception as error:
            pass_on_interruption(error)
            return CheckStatus(name, "skipped", f"it raised {error!r}")
        if reason:
            return CheckStatus(name, "skipped", reason)
        if seen < needed:
            return CheckStatus(name, "too few steps", f"{seen} of {needed}")
        return CheckStatus(name, "passed", f"with {len(own)} info" if own else "")
