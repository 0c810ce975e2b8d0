"""The rule for a backward that is not the derivative of its forward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.probes import Probe, Probes
from lightning_gradguard.signals import Symptom, Unchanged, Undecided


class WrongGradient(Rule):
    """A backward pass disagrees with float64 finite differences. See [Probes](probes.md).

    - **Usual causes:** a mistake in a custom Function's `backward`; a write through `.data` in a forward pass.
    - **Fix:** derive the backward again, and test it with `probe()`.
    - **Ignore it** for a surrogate that is meant to differ, such as a clamp that passes gradients through.
      Straight-through estimators, gradient reversal and the adjoints of solvers are recognised.

    ```python
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.slope = slope
            return 2 * x

        @staticmethod
        def backward(ctx, grad):  # blamed
            return ctx.slope * grad, None


    class Broken(Base):
        def forward(self, x):
            return self.head(Double.apply(self.encoder(x), 3))


    class Repaired(Base):
        def forward(self, x):
            return self.head(Double.apply(self.encoder(x), 2))
    ```
    """

    code = "wrong-gradient"
    needs = Probes
    culprits: dict[str, str] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    decided: bool = False
    judged: set[str] = unsaved(set)
    unjudged: dict[str, str] = unsaved(dict)

    def judge(self, batch: Probes) -> Iterator[Verdict]:
        for probe in batch.probes:
            subject, verdict = probe.result.subject, probe.result.verdict
            self.decided |= verdict != "inconclusive"
            if probe.judgement.approximate:
                self.unjudged[subject] = f"`{subject}` is only close, which may be meant: {probe.result.reason}"
            elif verdict != "inconclusive" or probe.judgement.deliberate:
                self.judged.add(subject)
                self.unjudged.pop(subject, None)
            elif probe.judgement.impure:
                self.unjudged[subject] = f"`{subject}` was {probe.result.reason}"
            elif probe.required and (subject not in self.judged or probe.judgement.second_order):
                self.unjudged[subject] = f"`{subject}` was not judged: {probe.result.reason}"
            if verdict == "failed":
                self.culprits[subject] = probe.culprit
                if probe.judgement.function:
                    self.functions[subject] = probe.judgement.function
                yield self._symptom(probe, certain=batch.named or not probe.judgement.guess)
            elif verdict == "passed" or probe.judgement.approximate:
                self.culprits.pop(subject, None)
        # The model may have lost a Function since the checkpoint.
        for subject, function in self.functions.items():
            if batch.functions is not None and function not in batch.functions and subject not in self.judged:
                self.culprits.pop(subject, None)
        yield Unchanged(list(self.culprits.values()))
        gap = next(iter(self.unjudged.values()), batch.awaited)
        if gap and not self.reported:  # or a finding could not resolve
            yield Undecided(gap)
        elif not self.decided:
            yield Undecided(batch.obstacle or "no probe reached a verdict")

    def _symptom(self, probe: Probe, certain: bool) -> Symptom:
        judgement = probe.judgement
        message = "the backward of {subjects} disagrees with finite differences"
        if judgement.second_order:
            message = "the second derivative of {subjects} disagrees with finite differences"
        if judgement.function and judgement.second_order:
            label = f"autograd cannot follow all that the backward of `{judgement.function}` depends on"
            hint = "compute the backward with torch's operators from saved inputs and outputs, not from other results"
        elif judgement.function:
            label = f"the backward of `{judgement.function}` is not the derivative of its forward"
            hint = "derive this backward again, and test it with `probe()`"
        else:
            label = "probably the cause: autograd does not see all that this forward does"
            hint = "look for a write through `.data` or under `no_grad`"
        if certain:  # a warning gets its `ignore` entry from the diagnosis
            hint += f'; if the difference is meant, add "{self.code}:{probe.culprit}" to `ignore`'
        return self.symptom(
            "error" if certain else "warning",
            message,
            [probe.culprit],
            location=judgement.location,
            label=label,
            notes=judgement.reason.split("; "),
            hint=hint,
        )
