"""Does each backward compute the derivative of its forward?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.probe_discovery import Discovery
from lightning_gradguard.checks.probe_plans import NamedModules, Plan, Target
from lightning_gradguard.checks.rounds import Rounds
from lightning_gradguard.common import names, settings
from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.probing.api import investigate, result_of
from lightning_gradguard.probing.limits import MAX_ELEMENTS, MAX_SECONDS, Budget
from lightning_gradguard.probing.verdicts import Judgement
from lightning_gradguard.signals import Recovery, Signal, Symptom
from lightning_gradguard.source.frames import origin_of

_CODE = "wrong-gradient"


class GradCheck(Check):
    """Compares backward passes with float64 finite differences, on a copy and at their real inputs.

    With no modules named it finds the custom ``autograd.Function`` classes and operators in the graph, and probes them
    and the modules that call them. Each round also probes one other submodule. A compiled model is then skipped.

    A named module is probed in the first batch that calls it and then at the interval. A compiled model runs those
    batches uncompiled.

    Args:
        modules: Names as in ``named_modules``, or globs over them such as ``"blocks.*.attn"``.
        every_n_steps: How often to probe. With no modules named, rounds also begin in the first and the 101st batch.
            From 1,000 up, a round probes only new Functions where more would take over 0.1% of the time.
        exhaustive: Also run ``torch.autograd.gradcheck`` on the copy, where the Jacobian has at most ``max_elements``
            entries. It takes two forwards for every input and weight, and two backwards for every output.
        max_seconds: A probe that takes longer ends as inconclusive.
        max_elements: A probe of more weights and inputs than this, or with intermediate results of more than eight
            times as many, ends as inconclusive.
        max_routine_elements: The same limit for submodules that are not named.

    Raises:
        ValueError: If a setting is out of range or, when training starts, an entry of ``modules`` matches nothing.

    Example::

        >>> from lightning.pytorch import Trainer
        >>> check = GradCheck(modules=["encoder", "blocks.*.attn"], every_n_steps=500)
        >>> trainer = Trainer(callbacks=[check])
    """

    codes = (_CODE,)

    def __init__(
        self,
        *,
        modules: str | Sequence[str] = (),
        every_n_steps: int = 1000,
        exhaustive: bool = False,
        max_seconds: float = MAX_SECONDS,
        max_elements: int = MAX_ELEMENTS,
        max_routine_elements: int = 1_000_000,
    ) -> None:
        super().__init__()
        self.modules = settings.strings("modules", modules)
        self.every_n_steps = settings.positive_int("every_n_steps", every_n_steps)
        self.exhaustive = settings.flag("exhaustive", exhaustive)
        self.max_seconds = settings.positive_number("max_seconds", max_seconds)
        self.max_elements = settings.positive_int("max_elements", max_elements)
        self.max_routine_elements = settings.positive_int("max_routine_elements", max_routine_elements)

    @override
    def start(self, run: Run) -> None:
        self._culprits: dict[str, str] = {}
        self._decided = False
        self._plan: Plan
        if self.modules:
            self._plan = NamedModules(run, self.modules, self.every_n_steps, self.max_elements)
        else:
            self._plan = Discovery(run, Rounds(0, self.every_n_steps), self.max_elements, self.max_routine_elements)

    @override
    def before_batch(self, batch: Batch) -> None:
        self._plan.before_batch(batch)

    @override
    def after_batch(self, batch: Batch) -> Iterable[Signal]:
        return self._probe_all(batch) if self._plan.watching else ()

    @override
    def sleeps_until(self) -> float:
        return self._plan.sleeps_until()

    @override
    def skipped(self) -> str:
        return "" if self._decided else self._plan.obstacle() or "no probe reached a verdict"

    @override
    def memory(self) -> dict[str, Any]:
        return {**self._plan.memory(), "culprits": dict(self._culprits), "decided": self._decided}

    @override
    def recall(self, memory: dict[str, Any]) -> None:
        self._plan.recall(memory)
        self._culprits = dict(memory["culprits"])
        self._decided = memory["decided"]

    def _probe_all(self, batch: Batch) -> Iterator[Signal]:
        for target in self._plan.targets(batch):
            if self.modules or not self._surrounds_a_culprit(target):
                yield from self._probe(target, batch.size)

    def _surrounds_a_culprit(self, target: Target) -> bool:
        """Such a module would only fail again, after comparing each of its weights."""
        others = (culprit for subject, culprit in self._culprits.items() if subject != target.subject)
        is_module = target.call is not None and target.call.function is None
        return is_module and any(names.is_within(culprit, target.module) for culprit in others)

    def _probe(self, target: Target, batch_size: int | None) -> Iterator[Signal]:
        budget = Budget(self.max_seconds, target.max_elements)
        if target.call is None:
            judgement = Judgement("inconclusive", target.obstacle)
        else:
            judgement = investigate(target.call, budget, batch_size, exhaustive=self.exhaustive)
        in_torch = judgement.location is not None and origin_of(judgement.location.file) == "framework"
        if judgement.verdict == "failed" and in_torch and not judgement.function:
            reason = "finite differences disagree with torch's own layer, which is too steep here for them to hold"
            judgement = Judgement("inconclusive", reason)
        if judgement.module:
            judgement = replace(judgement, module=f"{target.module}.{judgement.module}")
        if target.max_elements != self.max_elements:
            judgement = replace(judgement, reason=judgement.reason.replace("`max_elements=", "`max_routine_elements="))
        yield result_of(target.subject, judgement, budget.seconds)
        self._decided |= judgement.verdict != "inconclusive"
        if judgement.verdict == "failed":
            culprit = self._culprits[target.subject] = judgement.module or target.module or target.subject
            yield _symptom(culprit, judgement, certain=bool(self.modules) or not judgement.guess)
        elif judgement.verdict == "passed" and target.subject in self._culprits:
            culprit = self._culprits.pop(target.subject)
            if self.modules or culprit not in self._culprits.values():
                yield Recovery(_CODE, [culprit])


def _symptom(culprit: str, judgement: Judgement, certain: bool) -> Symptom:
    if judgement.function:
        label = f"the backward of `{judgement.function}` is not the derivative of its forward"
        hint = "derive this backward again, and test it with `probe()`"
    else:
        label = "probably the cause: autograd does not see all that this forward does"
        hint = "look for a write through `.data` or under `no_grad`"
    if certain:  # a warning gets its `ignore` entry from the diagnosis
        hint += f'; if the difference is meant, add "{_CODE}:{culprit}" to `ignore`'
    return Symptom(
        code=_CODE,
        severity="error" if certain else "warning",
        message="the backward of {subjects} disagrees with finite differences",
        subjects=[culprit],
        location=judgement.location,
        label=label,
        notes=judgement.reason.split("; "),
        hint=hint,
    )
