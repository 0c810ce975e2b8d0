"""A rule in a run. From what it yields follow what has resolved and whether it has passed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args

import numpy as np

from lightning_gradguard.common.plain import to_plain
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.batches import Batches
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.leftovers import Leftovers
from lightning_gradguard.evidence.logged import Logged
from lightning_gradguard.evidence.looks.look import LayerLooks, LeakLooks, LossLooks
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.modes import Modes
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Parameters, realign
from lightning_gradguard.evidence.passes import Passes
from lightning_gradguard.evidence.symmetry import EqualUnits
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.signals import Recovery, Symptom, TooEarly, Unchanged, Undecided

Evidence = Mapping[type, Any]
"""Records by their class."""

# These are always at hand, and so are no occasion to judge.
_BACKGROUND = {Model, Traces}
# Other evidence comes only when something happens, so that its absence is no reason to doubt.
_OF_EACH_WINDOW = {Gradients, Updates, Losses, Optimizers, Graphs, Leftovers, Window, Passes, EqualUnits}
_OF_EACH_WINDOW |= {LossLooks, LeakLooks, LayerLooks, Modes, Batches, Logged}


class RunningRule:
    """Wraps a rule under a name that is unique in the run.

    Attributes:
        needs: The class of each argument of its ``judge``.
        required: Those that it cannot do without.
        judged: It has had its evidence at least once.
        suspicions: Those of its latest judgement.
        doubt: Why that was no verdict, if so.
        progress: None once its silence means something.
    """

    def __init__(self, name: str, rule: Rule) -> None:
        self.name, self.rule = name, rule
        needs = rule.needs if isinstance(rule.needs, tuple) else (rule.needs,)
        self.needs: list[type] = [next(iter(get_args(need)), need) for need in needs]
        self.required: list[type] = [need for need in needs if not get_args(need)]
        self.judged = False
        self.suspicions: list[Suspicion] = []
        self.doubt: Undecided | TooEarly | None = None
        self._standing: dict[str, set[str]] = {}
        self._names: Sequence[str] = ()
        self._fields = fields(rule)
        self._wanted, self._occasions = frozenset(self.required), frozenset(self.needs) - _BACKGROUND
        self._needs_rows = Gradients in self.required and not rule.every_window
        self.progress = self._progress()

    def is_due(self, evidence: Evidence) -> bool:
        kinds = evidence.keys()
        if not kinds >= self._wanted or kinds.isdisjoint(self._occasions):
            return False
        return not self._needs_rows or len(evidence[Gradients].norms) > 0

    def judge(self, evidence: Evidence) -> list[Symptom | Recovery]:
        """What the rule says, and a recovery for whatever it no longer says."""
        rule = self.rule
        if Gradients in self.needs and Gradients in evidence:
            self._align(evidence[Gradients].parameters)
            rule.batches += evidence[Gradients].batches
        said = list(rule.judge(*map(evidence.get, self.needs)) or ())
        signals: list[Symptom | Recovery] = []
        self.judged, self.suspicions, doubt = True, [], None
        for each in said:
            if isinstance(each, Unchanged):
                doubt = self.doubt if len(said) == 1 and each.subjects is None else doubt
            elif isinstance(each, Suspicion):
                self.suspicions.append(each)
            elif isinstance(each, Undecided | TooEarly):
                doubt = doubt or each
            elif isinstance(each, Symptom | Recovery):
                signals.append(replace(each, rule=self.name))
            else:
                raise TypeError(f"a check yields symptoms and recoveries, not {each!r}")
        self.doubt = doubt
        self.progress = self._progress()
        if self._standing:
            signals += self._no_longer_said(said)
        for signal in signals:
            self.note(signal)
        return signals

    def note(self, signal: Symptom | Recovery) -> None:
        """Keep track of what stands."""
        subjects = self._standing.pop(signal.code, set())
        if isinstance(signal, Symptom):
            subjects |= set(signal.subjects or [""])
        else:
            subjects -= set(signal.subjects or subjects)
        if subjects:
            self._standing[signal.code] = subjects
        self.rule.reported = frozenset().union(*self._standing.values())

    @property
    def saved_fields(self) -> list[str]:
        return [each.name for each in self._fields if not each.metadata.keys() & {"setting", "unsaved"}]

    def state(self) -> dict[str, Any]:
        memory = {name: to_plain(getattr(self.rule, name)) for name in self.saved_fields}
        return {"batches": self.rule.batches, "parameters": list(self._names), "memory": memory}

    def restore(self, state: Mapping[str, Any]) -> None:
        """A field that the state lacks keeps its default, and one that the rule has lost is passed over."""
        self.rule.batches, self._names = int(state["batches"]), tuple(state["parameters"])
        for each in self._fields:
            default, value = getattr(self.rule, each.name), state["memory"].get(each.name)
            if "per parameter" in each.metadata:
                values = np.zeros(len(self._names)) if value is None else np.reshape(value, len(self._names))
                setattr(self.rule, each.name, values.astype(default.dtype))
            elif each.name in state["memory"]:
                value = to_plain(value)  # a copy, which the rule may change
                setattr(self.rule, each.name, replace(default, **value) if _is_record(default) else value)
        self.progress = self._progress()

    def _progress(self) -> TooEarly | None:
        if isinstance(self.doubt, TooEarly):
            return self.doubt
        if self.rule.batches < self.rule.patience and Gradients in self.required:
            return TooEarly(self.rule.batches, self.rule.patience)
        awaited = None if self.judged else self._wanted - _BACKGROUND
        return TooEarly(0, 1) if awaited and awaited <= _OF_EACH_WINDOW else None

    def _no_longer_said(self, said: Iterable[Verdict]) -> list[Recovery]:
        gone = {code: set(subjects) for code, subjects in self._standing.items()}
        for each in said:
            if isinstance(each, Undecided) or (isinstance(each, Unchanged) and each.subjects is None):
                return []
            if isinstance(each, Unchanged):
                gone = {code: subjects.difference(each.subjects or ()) for code, subjects in gone.items()}
            elif isinstance(each, Symptom) and each.code in gone:
                gone[each.code] -= set(each.subjects or [""])
        return [Recovery(code, sorted(subjects), rule=self.name) for code, subjects in gone.items() if subjects]

    def _align(self, parameters: Parameters) -> None:
        if parameters.names is not self._names:
            for name in (each.name for each in self._fields if "per parameter" in each.metadata):
                setattr(self.rule, name, realign(getattr(self.rule, name), self._names, parameters.names, 0))
            self._names = parameters.names


def _is_record(value: object) -> bool:
    return is_dataclass(value)
