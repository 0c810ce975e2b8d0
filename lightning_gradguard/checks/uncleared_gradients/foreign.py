"""The rule for a gradient that another optimizer's backward pass has left behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_gradguard.checks.lines import also_at, at
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.passes import Backward, Passes, Step
from lightning_gradguard.signals import Symptom, Unchanged

_TIMES = 2


@dataclass(eq=False)
class _Pass:
    """A backward pass, and the parameters that an optimizer has stepped right after it."""

    backward: Backward
    served: set[str] = field(default_factory=set)


class ForeignPart(Rule):
    """At an optimizer's step, its gradient holds a part from a backward pass that was meant for another optimizer.

    That is the critic of a GAN, through which the generator's loss has passed. Leftovers that are cleared in time,
    several passes of its own, and a trunk that several heads share are not reported.
    """

    code = "uncleared-gradient"
    needs = Passes
    # For each parameter, the passes that its gradient is the sum of.
    parts: dict[str, list[_Pass]] = unsaved(dict)
    latest: _Pass | None = unsaved(lambda: None)
    counts: Counter[str] = unsaved(Counter)
    found: Symptom | None = unsaved(lambda: None)

    def judge(self, passes: Passes) -> Iterator[Verdict]:
        for event in passes.events:
            if event is None:
                self.found = self.found if self.counts else None
                self.parts, self.latest, self.counts = {}, None, Counter()
            elif isinstance(event, Step):
                self._step(event)
            else:
                self.latest = _Pass(event)
                for name, addition in event.additions.items():
                    self.parts[name] = [*(self.parts.get(name, ()) if addition.before.any() else ()), self.latest]
        yield self.found or Unchanged(() if passes.events else None)

    def _step(self, step: Step) -> None:
        if self.latest is not None:
            self.latest.served |= step.members & self.latest.backward.additions.keys()
        parts = {name: self.parts.pop(name) for name in list(self.parts) if name in step.members}
        foreign = {
            name: each
            for name, passes in parts.items()
            for each in passes[:-1]
            if _is_foreign(name, each, passes[-1], step)
        }
        self.counts.update(foreign.keys())
        if names := [name for name in foreign if self.counts[name] >= _TIMES]:
            source = foreign[names[0]].backward.stack
            self.found = self.warning(
                "the gradient of {subjects} holds a part that was meant for another optimizer",
                sorted(names),
                cause="foreign",
                notes=[
                    "the other optimizer's backward pass left it, and nothing cleared it before this one's own",
                    *also_at(source, (), "that pass runs at"),
                ],
                hint="call each optimizer's `zero_grad()` just before its own backward pass",
                **at(step.stack, "this step uses both parts"),
            )


def _is_foreign(name: str, earlier: _Pass, own: _Pass, step: Step) -> bool:
    others, order = earlier.served - step.members, list(earlier.backward.additions)
    alike = earlier.backward.stack == own.backward.stack and set(order) == own.backward.additions.keys()
    if not others or alike:
        return False
    # Gradients arrive in the reverse of the order in which the layers ran.
    passed_through = order.index(name) < min(map(order.index, others))
    return passed_through or others <= own.backward.additions.keys()
