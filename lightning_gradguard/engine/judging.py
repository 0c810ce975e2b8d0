"""Gives the evidence to the rules of all checks, and says how each check stands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.engine.recheck import Recheck
from lightning_gradguard.engine.rule import Rule
from lightning_gradguard.engine.running_rule import Evidence, RunningRule
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.findings import CheckStatus, Finding
from lightning_gradguard.signals import Recovery, Symptom, Undecided

_STANDING = attrgetter("judged", "doubt", "progress")


class AnyCheck(Protocol):
    """What the engine needs of a check."""

    @property
    def codes(self) -> Sequence[str]: ...

    def _rules(self) -> Mapping[str, Rule]:
        """New ones, by a name that is unique among all checks."""

    def _requests(self) -> Mapping[str, Any]:
        """Its fields of ``Requests``."""


def name_of(check: object) -> str:
    return type(check).__name__


def reject_duplicates(checks: Sequence[object]) -> None:
    for name, count in Counter(map(name_of, checks)).items():
        if count > 1:
            raise SettingError(
                f"`{name}` is on this Trainer {count} times; `GradGuard()` already includes each built-in check, "
                "and takes a configured one as an argument"
            )


class Judge:
    """Runs each rule when its evidence is there.

    Attributes:
        rules: All of them, by name.
        missing: Why a kind of evidence will not come.
        needless: Those of these kinds in which no fault could show.
    """

    def __init__(self, checks: Sequence[AnyCheck], planner: Planner, failures: Failures) -> None:
        reject_duplicates(checks)
        self.checks = checks
        self.missing: dict[type, str] = {}
        self.needless: set[type] = set()
        self._planner, self._failures, self._saw_gradient = planner, failures, False
        self.forget()

    def forget(self) -> None:
        self._by_check = [[RunningRule(*named) for named in check._rules().items()] for check in self.checks]
        self.rules = {rule.name: rule for rules in self._by_check for rule in rules}
        self._rechecks: dict[str, Recheck] = {}
        self._basis: list[object] = []
        self._statuses: list[CheckStatus] = []

    def wants(self, kind: type) -> bool:
        return kind not in self.missing and any(kind in rule.needs for rule in self.rules.values())

    def judge(self, evidence: Evidence, final: bool = False) -> list[Symptom | Recovery]:
        signals: list[Symptom | Recovery] = []
        if not self._saw_gradient and Gradients in evidence:
            self._saw_gradient = not (evidence[Gradients].norms <= 0).all()
        known = {**evidence, Traces: None}  # each rule gets its own
        for name, rule in self.rules.items():
            said = self._run(rule, name, known, final)
            if (recheck := self._rechecks.get(name)) is not None:
                said = recheck.combine(said, self._run(recheck.fresh, f"{name}, afresh", known, final))
                if not recheck.unconfirmed:
                    del self._rechecks[name]
                    self._planner.suspect(f"{name}, afresh", ())
            signals += said
        return signals

    def _run(self, rule: RunningRule, asker: str, known: dict[type, Any], final: bool) -> list[Symptom | Recovery]:
        """``asker`` is the name under which its traces are kept."""
        if not rule.is_due(known):
            return []
        if Traces in rule.needs:
            known[Traces] = self._planner.traces_for(asker, final)
        said = self._failures.attempt(rule.name, rule.judge, known) or []
        self._planner.suspect(asker, () if rule.name in self._failures.failed else rule.suspicions)
        return said

    def state(self) -> dict[str, Any]:
        states = {name: self._failures.attempt(name, rule.state) for name, rule in self.rules.items()}
        return {name: state for name, state in states.items() if state is not None}

    def restore(self, states: Mapping[str, Any], standing: Sequence[Symptom], explained: Collection[str]) -> None:
        """``explained`` has the codes of symptoms that are only notes."""
        alerts = [symptom for symptom in standing if symptom.severity != "info"]
        fresh = {name: rule for check in self.checks for name, rule in check._rules().items()}
        for name, rule in self.rules.items():
            subjects = [subject for each in alerts if each.rule == name for subject in each.subjects or [""]]
            # Once its cause is repaired, the memory of a mere consequence would pass for a fault of its own.
            if name in states and (subjects or getattr(rule.rule, "code", None) not in explained):
                rule.restore(states[name])
            if subjects and rule.saved_fields:
                self._rechecks[name] = Recheck(rule, RunningRule(name, fresh[name]), subjects)
        for symptom in standing:
            if symptom.rule in self.rules:
                self.rules[symptom.rule].note(symptom)

    def statuses(
        self, findings: Sequence[Finding], explained: Mapping[str, str], ignored: Collection[str]
    ) -> list[CheckStatus]:
        """``ignored`` has the codes of the warnings and errors that were dropped."""
        # Once the first windows are over, these seldom change.
        basis: list[object] = [*findings, dict(explained), set(ignored), dict(self.missing), len(self._failures.failed)]
        basis += [self._saw_gradient, *map(_STANDING, self.rules.values())]
        if basis != self._basis:
            self._basis = basis
            self._statuses = [
                _found(check, findings, explained) or self._without_finding(check, rules, findings, ignored)
                for check, rules in zip(self.checks, self._by_check, strict=True)
                if check.codes
            ]
        return list(self._statuses)

    def _without_finding(
        self, check: AnyCheck, rules: Sequence[RunningRule], findings: Sequence[Finding], ignored: Collection[str]
    ) -> CheckStatus:
        name = name_of(check)
        lacking = [self.missing[need] for rule in rules for need in rule.required if need in self.missing]
        judged = [rule for rule in rules if rule.judged]
        failed = self._failures.failed
        reasons = [reason for reason in lacking if reason in failed.values()]
        reasons += [failed[rule.name] for rule in rules if rule.name in failed]
        reasons += lacking
        reasons += [rule.doubt.reason for rule in judged if isinstance(rule.doubt, Undecided)]
        reasons += [] if rules else ["it has neither `examine` nor `rules`"]
        if reasons:
            applies = not rules or any(self.needless.isdisjoint(rule.required) for rule in rules)
            return CheckStatus(name, "skipped", reasons[0], applies)
        early = [progress for rule in rules if (progress := rule.progress)]
        if early or not judged:
            seen, needed = max(((each.seen, each.needed) for each in early), key=lambda pair: pair[1], default=(0, 1))
            return CheckStatus(name, "too few steps", f"{seen} of {needed}")
        if not self._saw_gradient and any(Gradients in rule.needs for rule in rules):
            return CheckStatus(name, "skipped", "no parameter has had a gradient")
        count = sum(finding.code in check.codes for finding in findings)
        details = [f"with {count} info"] * bool(count)
        details += [f"apart from the ignored {code}" for code in check.codes if code in ignored]
        return CheckStatus(name, "passed", "; ".join(details))


def _found(check: AnyCheck, findings: Sequence[Finding], explained: Mapping[str, str]) -> CheckStatus | None:
    own = [finding for finding in findings if finding.code in check.codes and finding.severity != "info"]
    counts = Counter(finding.code for finding in own)
    found = [code if count == 1 else f"{code} ({count})" for code, count in counts.items()]
    found += [f"{code} (explained by {explained[code]})" for code in check.codes if code in explained.keys() - counts]
    causes = {explained[code] for code in check.codes if code in explained.keys() - counts}
    behind = own + [finding for finding in findings if finding.code in causes and finding.severity != "info"]
    resolved = bool(behind) and all(finding.resolved_step is not None for finding in behind)
    return CheckStatus(name_of(check), "found", ", ".join(found) + "; resolved" * resolved) if found else None
