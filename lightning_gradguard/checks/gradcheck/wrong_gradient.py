"""The rule for a backward that is not the derivative of its forward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.probes import Probe, Probes
from lightning_gradguard.signals import Symptom, Unchanged, Undecided


class WrongGradient(Rule):
    """A backward pass disagrees with float64 finite differences. See [Probes](probes.md).

    - **Usual causes:** a mistake in a custom Function's `backward`; a write through `.data` in a forward pass.
    - **Fix:** derive the backward again, and test it with `probe()`.
    - **Ignore it** for a surrogate that is meant to differ, such as a clamp that passes gradients through.
      Straight-through estimators and gradient reversal are recognised.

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
    decided: bool = False
    unprobed: str = ""

    def judge(self, batch: Probes) -> Iterator[Verdict]:
        for probe in batch.probes:
            subject, verdict = probe.result.subject, probe.result.verdict
            self.decided |= verdict != "inconclusive"
            if probe.judgement.impure:
                self.unprobed = self.unprobed or f"`{subject}` was {probe.result.reason}"
            elif verdict == "failed":
                self.culprits[subject] = probe.culprit
                yield self._symptom(probe, certain=batch.named or not probe.judgement.guess)
            elif verdict == "passed":
                self.culprits.pop(subject, None)
        yield Unchanged(list(self.culprits.values()))
        if self.unprobed and not self.reported:  # or a finding could not resolve
            yield Undecided(self.unprobed)
        elif not self.decided:
            yield Undecided(batch.obstacle or "no probe reached a verdict")

    def _symptom(self, probe: Probe, certain: bool) -> Symptom:
        judgement = probe.judgement
        if judgement.function:
            label = f"the backward of `{judgement.function}` is not the derivative of its forward"
            hint = "derive this backward again, and test it with `probe()`"
        else:
            label = "probably the cause: autograd does not see all that this forward does"
            hint = "look for a write through `.data` or under `no_grad`"
        if certain:  # a warning gets its `ignore` entry from the diagnosis
            hint += f'; if the difference is meant, add "{self.code}:{probe.culprit}" to `ignore`'
        return self.symptom(
            "error" if certain else "warning",
            "the backward of {subjects} disagrees with finite differences",
            [probe.culprit],
            location=judgement.location,
            label=label,
            notes=judgement.reason.split("; "),
            hint=hint,
        )
