"""The rule for a gradient that is carried past an update which no optimizer's step has announced."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lightning_gradguard.checks.lines import at
from lightning_gradguard.engine.rule import Rule, Verdict, setting, unsaved
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.passes import Addition, Backward, Passes, Step
from lightning_gradguard.signals import Symptom, Unchanged
from lightning_gradguard.source.calls import updates_by_hand

_ALONG = 0.5
_IN_CLOSURE = 2


@dataclass
class _Chain:
    last: Addition
    length: int = 0


class CarriedOver(Rule):
    """The weights change between backward passes, and the earlier gradient is still there, untouched, in the next.

    That is an update written by hand, five times in a row; or a closure that never clears, twice in one step. Weights
    that are pushed aside for a second pass, as in adversarial training, are not reported.
    """

    code = "uncleared-gradient"
    needs = (Passes, Model)
    patience: int = setting(5)
    chains: dict[str, _Chain] = unsaved(dict)
    found: Symptom | None = unsaved(lambda: None)
    seen_since_gap: bool = unsaved(bool)

    def judge(self, passes: Passes, model: Model) -> Iterator[Verdict]:
        for event in passes.events:
            if event is None:
                self.found = self.found if self.seen_since_gap else None
                self.chains, self.seen_since_gap = {}, False
            elif isinstance(event, Step):
                self.chains = {name: chain for name, chain in self.chains.items() if name not in event.members}
            elif names := self._extend(event):
                self.seen_since_gap = True
                self.found = self._symptom(event, sorted({*names, *(self.found.subjects if self.found else ())}), model)
        yield self.found or Unchanged(() if passes.events else None)

    def _extend(self, backward: Backward) -> list[str]:
        due = []
        for name, addition in backward.additions.items():
            chain = self.chains.setdefault(name, _Chain(addition))
            last, chain.last = chain.last, addition
            if last is addition or not addition.before.any() or not np.array_equal(addition.before, last.after):
                chain.length = 0
            elif (change := addition.weights - last.weights).any():
                # A moving average is also set by hand, but not by its gradient.
                along = abs(change @ last.after) > _ALONG * np.linalg.norm(change) * np.linalg.norm(last.after)
                chain.length = chain.length + 1 if along or backward.in_closure else 0
            if chain.length >= (_IN_CLOSURE if backward.in_closure else self.patience):
                due.append(name)
        return due

    def _symptom(self, backward: Backward, names: list[str], model: Model) -> Symptom:
        place, hint = at(backward.stack, "this adds to the gradient of the last pass"), "at the start of the closure"
        if not backward.in_closure:
            hint = "after each update, or set each `.grad` to None"
            for update in updates_by_hand(model.training)[:1]:
                place = {"location": update, "label": "this uses the gradients of earlier passes again"}
        between = "calls of the optimizer's closure" if backward.in_closure else "updates"
        return self.warning(
            f"the gradient of {{subjects}} is not cleared between {between}",
            names,
            notes=[
                "the weights change from one backward pass to the next, and each pass adds to the sum of all so far"
            ],
            hint=f"call `zero_grad()` {hint}",
            explains=("exploding-gradient",),
            **place,
        )
