"""Symptoms in, findings out: applies ``ignore``, merges by cause and resolves."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_gradguard.common import names
from lightning_gradguard.common.plain import from_plain, to_plain
from lightning_gradguard.engine.advice import as_shown, in_library
from lightning_gradguard.engine.claims import Claims
from lightning_gradguard.engine.ignore import IgnoreList
from lightning_gradguard.engine.links import brings_about, explains
from lightning_gradguard.findings import SEVERITY_RANK, Finding
from lightning_gradguard.signals import Recovery, Symptom

_PLACEHOLDER = re.compile(r"\{(?:subjects|(?P<one>[\w ]*)\|(?P<many>[\w ]*))\}")
_WAIT_FOR_CAUSE = 20
_WAIT_FOR_MORE_SUBJECTS = 100
_MAX_CASES = 200
_MAX_IGNORE_ENTRIES = 6


@dataclass
class _Case:
    """A finding, and what is needed to revise it. Only the fields are saved.

    Attributes:
        claims: The rules and ranks that hold it.
        inherited: It is a warning or an error from before a resume, and has not been seen since.
    """

    symptom: Symptom
    step: int
    open_subjects: list[str]
    remarks: dict[str, str] = field(default_factory=dict)
    resolved_step: int | None = None
    finding: Finding = field(init=False)

    def __post_init__(self) -> None:
        self.claims, self.inherited = Claims(), False


class Diagnosis:
    """The findings of one run.

    Attributes:
        parameters: The names of the trainable parameters, for grouping subjects by module.
        revision: Grows whenever a finding is added or changed.
        explained: The codes of symptoms that became notes, and the code of the finding that has each.
        ruled_out: Gives a note for a symptom that any fault might have explained, and none does.
    """

    def __init__(self, ignore: IgnoreList, world_size: int = 1) -> None:
        self._world_size = world_size
        self.ignore = ignore
        self.parameters: Sequence[str] = ()
        self.revision = 0
        self.explained: dict[str, str] = {}
        self.ruled_out: Callable[[], str] = str
        self._cases: list[_Case] = []
        self._waiting: dict[tuple[object, ...], tuple[Symptom, int]] = {}

    @property
    def findings(self) -> list[Finding]:
        return [case.finding for case in self._cases]

    @property
    def inherited(self) -> list[Finding]:
        """The open findings from before a resume that have not been seen since."""
        return [case.finding for case in self._cases if case.inherited and case.resolved_step is None]

    def hear(self, signals: Iterable[Symptom | Recovery], step: int, patient: bool = True) -> list[Finding]:
        """Take in what the checks said, and return the findings to announce.

        Args:
            signals: What they said.
            step: When.
            patient: Whether a symptom may wait for its cause.
        """
        news: list[_Case | None] = []
        for signal in sorted(signals, key=lambda signal: not (isinstance(signal, Symptom) and signal.explains)):
            if isinstance(signal, Recovery):
                self._recover(signal, step)
            elif (subjects := self.ignore.remaining_subjects(signal)) is not None:
                symptom = replace(signal, subjects=tuple(subjects))
                if symptom.follows:
                    earlier, since = self._waiting.get(_key(symptom), (symptom, step))
                    self._waiting[_key(symptom)] = replace(symptom, ranks=_joined(earlier, symptom)), since
                elif not self._same_as(symptom) and (cause := self._attach(symptom)):
                    news.append(self._raise(cause, symptom, step))
                else:
                    news.append(self._open(symptom, step))
        for key, (symptom, since) in list(self._waiting.items()):
            if cause := self._attach(symptom):
                del self._waiting[key]
                news.append(self._raise(cause, symptom, step))
            elif not patient or step - since >= _WAIT_FOR_CAUSE or self._same_as(symptom):
                del self._waiting[key]
                news.append(self._open(symptom, step))
        return [case.finding for case in {id(case): case for case in news if case is not None}.values()]

    def standing(self, rank: int) -> list[Symptom]:
        """The symptoms of one rank that have not resolved."""
        symptoms = [replace(c.symptom, subjects=c.open_subjects) for c in self._cases if c.resolved_step is None]
        symptoms += [symptom for symptom, _ in self._waiting.values()]
        # A job may be resumed with fewer ranks.
        return [each for each in symptoms if rank in [other % self._world_size for other in each.ranks or [rank]]]

    def state(self) -> dict[str, Any]:
        return {
            "cases": to_plain(self._cases),
            "waiting": to_plain(list(self._waiting.values())),
            "explained": dict(self.explained),
            "used": sorted(self.ignore.used),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for data in state["cases"]:
            symptom = from_plain(Symptom, data["symptom"])
            # A part that failed is switched on again.
            if symptom.code != "check-failed" and self.ignore.remaining_subjects(symptom) is not None:
                case = _Case(symptom, data["step"], list(data["open_subjects"]), dict(data["remarks"]))
                case.resolved_step, case.finding = data["resolved_step"], from_plain(Finding, data["finding"])
                case.claims.add(replace(symptom, ranks=()), case.open_subjects)
                case.inherited = symptom.severity != "info"
                self._cases.append(case)
        for data, since in state["waiting"]:
            symptom = from_plain(Symptom, data)
            if self.ignore.remaining_subjects(symptom) is not None:
                self._waiting[_key(symptom)] = symptom, since
        self.explained = dict(state["explained"])
        self.ignore.used.update(state["used"])
        self.revision += 1

    def _same_as(self, symptom: Symptom) -> list[_Case]:
        return [case for case in self._cases if case.resolved_step is None and _is_same(case.symptom, symptom)]

    def _open(self, symptom: Symptom, step: int) -> _Case | None:
        """Start or extend a finding; return it if it is news."""
        if (confirmed := self._confirm(symptom)) is not None:
            return confirmed
        same = self._same_as(symptom) or self._same_but_for_the_line(symptom)
        known = {subject for case in same for subject in case.open_subjects}
        fresh = [subject for subject in symptom.subjects if subject not in known]
        holders = same or self._of_other_rules(symptom)
        for case in holders:
            if (shared := [name for name in symptom.subjects if name in case.open_subjects]) or not symptom.subjects:
                case.claims.add(symptom, shared)
        if holders and not same:
            return None
        if not same or (fresh and step - same[-1].step > _WAIT_FOR_MORE_SUBJECTS):
            return self._add(replace(symptom, subjects=tuple(fresh)), step)
        case = same[-1]
        worse = SEVERITY_RANK[symptom.severity] > SEVERITY_RANK[case.symptom.severity]
        better = worse or (case.symptom.location is None and symptom.location is not None)
        located = better and case.symptom.tentative and not symptom.tentative
        ranks = tuple(symptom.ranks) if located else _joined(case.symptom, symptom)
        if fresh or better or len(ranks) > len(case.symptom.ranks):
            subjects = tuple(dict.fromkeys([*case.symptom.subjects, *fresh]))
            case.symptom = replace(symptom if better else case.symptom, subjects=subjects, ranks=ranks)
            if symptom.part and not in_library(symptom) and symptom.location not in (None, case.symptom.location):
                earlier = case.remarks.get("lines")
                case.remarks["lines"] = f"{earlier + ',' if earlier else 'the same holds at'} {symptom.location}"
            if fresh:
                case.claims.add(symptom, fresh)
                case.open_subjects += fresh
                case.remarks.pop("recovery", None)
            case.step = step if worse else case.step
            self._write(case)
        grown = bool(fresh) and case.symptom.severity != "info"
        return case if worse or located or grown else None

    def _confirm(self, symptom: Symptom) -> _Case | None:
        """Bring up to date the inherited finding that this symptom shows again; its line may have moved."""
        subjects = set(symptom.subjects or [""])
        alike = [
            case
            for case in self._cases
            if case.inherited and case.resolved_step is None and case.symptom.code == symptom.code
            if symptom.severity != "info" and not subjects.isdisjoint(case.open_subjects or [""])
        ]
        case = max(alike, key=lambda case: _is_same(case.symptom, symptom), default=None)
        if case is not None:
            case.claims.add(symptom, symptom.subjects)
            case.inherited, case.open_subjects = False, case.claims.subjects
            case.symptom = replace(symptom, subjects=case.open_subjects)
            case.remarks.pop("recovery", None)
            self._write(case)
        return case

    def _same_but_for_the_line(self, symptom: Symptom) -> list[_Case]:
        """One rule may find the line that another could not, and a later step that of a tentative symptom."""
        return [
            case
            for case in (self._same_as(replace(symptom, location=None)) if symptom.subjects else [])
            if case.symptom.tentative
            or (case.symptom.rule != symptom.rule and set(case.open_subjects) == set(symptom.subjects))
        ]

    def _of_other_rules(self, symptom: Symptom) -> list[_Case]:
        """Their findings, if together they say all that the symptom does."""
        cases = [
            case
            for case in self._cases
            if case.symptom.code == symptom.code and case.symptom.rule != symptom.rule
            if case.resolved_step is None and SEVERITY_RANK[case.symptom.severity] >= SEVERITY_RANK[symptom.severity]
        ]
        known = {subject for case in cases for subject in case.open_subjects}
        return cases if symptom.subjects and known >= set(symptom.subjects) else []

    def _add(self, symptom: Symptom, step: int) -> _Case | None:
        if len(self._cases) >= _MAX_CASES:
            # A fault that comes and goes must not fill the memory.
            spent = (case for case in self._cases if case.resolved_step is not None or case.symptom.severity == "info")
            oldest = next(spent, None)
            if oldest is not None:
                self._cases.remove(oldest)
        case = _Case(symptom, step, list(symptom.subjects))
        case.claims.add(symptom, symptom.subjects)
        for earlier in self._cases:
            related = _explains(case, earlier.symptom) or earlier.symptom.code in symptom.explains
            if earlier.resolved_step is None and related:
                code = earlier.symptom.code
                case.remarks[code] = f"this may explain the {code} finding of step {earlier.step}"
        if "*" in symptom.follows and symptom.severity != "info" and (note := self.ruled_out()):
            case.remarks["ruled out"] = note
        self._cases.append(case)
        self._write(case)
        return case

    def _raise(self, cause: _Case, effect: Symptom, step: int) -> _Case | None:
        """An error must not hide in a warning, on which no action is taken."""
        if effect.severity != "error" or cause.symptom.severity == "error" or not brings_about(cause.symptom, effect):
            return None
        cause.symptom, cause.step = replace(cause.symptom, severity="error"), step
        self._write(cause)
        return cause

    def _attach(self, symptom: Symptom) -> _Case | None:
        """Make a symptom a note on the finding that explains it, if there is one."""
        causes = [case for case in self._cases if _explains(case, symptom)]
        if not causes:
            return None
        cause = max(causes, key=lambda case: (symptom.code in case.remarks, SEVERITY_RANK[case.symptom.severity]))
        if symptom.code not in cause.remarks and not self._same_as(symptom):
            cause.remarks[symptom.code] = f"as a result, {self._message(symptom)} [{symptom.code}]"
            self.explained[symptom.code] = cause.symptom.code
            self._write(cause)
        return cause

    def _recover(self, recovery: Recovery, step: int) -> None:
        recovered = set(recovery.subjects)
        for key, (symptom, _) in list(self._waiting.items()):
            if _concerns(recovery, symptom) and (not recovered or recovered >= set(symptom.subjects or [""])):
                del self._waiting[key]
        for case in self._cases:
            if case.symptom.code != recovery.code or case.resolved_step is not None:
                continue
            if not case.claims.withdraw(recovery):
                continue
            remaining = case.open_subjects = case.claims.subjects
            case.resolved_step = None if case.claims else step
            if (held := case.claims.symptoms) and case.symptom.rule not in held:
                # What the first rule said is no longer true.
                case.symptom = replace(next(iter(held.values())), subjects=remaining, severity=case.symptom.severity)
            case.remarks.pop("recovery", None)
            if 0 < len(remaining) < len(case.symptom.subjects):
                case.remarks["recovery"] = f"since step {step} this holds only for {self._describe(remaining)}"
            self._write(case)

    def _write(self, case: _Case) -> None:
        symptom = as_shown(case.symptom)
        case.finding = Finding(
            code=symptom.code,
            severity=symptom.severity,
            message=self._message(symptom),
            subjects=tuple(symptom.subjects),
            step=case.step,
            location=symptom.location,
            label=symptom.label,
            hint="\n".join(filter(None, [symptom.hint, self._how_to_ignore(case.symptom)])),
            notes=(*symptom.notes, *case.remarks.values()),
            resolved_step=case.resolved_step,
        )
        self.revision += 1

    def _message(self, symptom: Symptom) -> str:
        def fill(match: re.Match[str]) -> str:
            if match["one"] is None:
                return self._describe(symptom.subjects)
            return match["one" if len(symptom.subjects) == 1 else "many"]

        ranks = symptom.ranks if len(symptom.ranks) < self._world_size else ()
        where = f", on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""
        return _PLACEHOLDER.sub(fill, symptom.message) + where

    def _describe(self, subjects: Sequence[str]) -> str:
        return names.describe(subjects, self.parameters)

    def _how_to_ignore(self, symptom: Symptom) -> str:
        if symptom.code.startswith("check-") or (symptom.severity != "warning" and not in_library(symptom)):
            return ""
        groups = (
            names.outermost(symptom.subjects, self.parameters) if self._are_parameters(symptom) else symptom.subjects
        )
        if len(groups) > _MAX_IGNORE_ENTRIES:
            groups = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", group) for group in groups))
        entries = [f"{symptom.code}:{group}" for group in groups]
        if not 0 < len(entries) <= _MAX_IGNORE_ENTRIES:
            entries = [symptom.code]
        return f"if this is intended, use `GradGuard(ignore={json.dumps(entries, ensure_ascii=False)})`"

    def _are_parameters(self, symptom: Symptom) -> bool:
        return set(symptom.subjects) <= set(self.parameters)


def _concerns(recovery: Recovery, symptom: Symptom) -> bool:
    elsewhere = recovery.ranks and symptom.ranks and set(recovery.ranks).isdisjoint(symptom.ranks)
    return (symptom.code, symptom.rule) == (recovery.code, recovery.rule) and not elsewhere


def _joined(one: Symptom, other: Symptom) -> tuple[int, ...]:
    return tuple(sorted({*one.ranks, *other.ranks}))


def _is_same(one: Symptom, other: Symptom) -> bool:
    if one.part and (one.code, one.part, one.message) == (other.code, other.part, other.message):
        return True
    # One line of a library may serve several of the user's layers.
    apart = one.built and other.built and one.built.source != other.built.source
    return _key(one) == _key(other) and not apart


def _key(symptom: Symptom) -> tuple[object, ...]:
    # What concerns the whole run, like its loss, is one finding whichever line is blamed.
    location = symptom.location if symptom.subjects or not symptom.follows else None
    # A run may be resumed from another folder.
    return symptom.code, symptom.cause, location and (os.path.basename(location.file), location.line, location.function)


def _explains(case: _Case, symptom: Symptom) -> bool:
    return case.resolved_step is None and explains(replace(case.symptom, subjects=case.open_subjects), symptom)
