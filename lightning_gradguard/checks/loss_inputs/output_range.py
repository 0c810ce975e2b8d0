"""The rule for a last activation that cannot reach the targets."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import also_at, at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.evidence.looks.reach import Reach
from lightning_gradguard.signals import Symptom

_SHARE = 0.15
_FLOOR = 0.1


class OutputRange(LookRule):
    """In three batches, the last activation cannot give 15% of the targets, and that leaves a tenth of their variance.

    A scale or an offset after the activation is allowed for.

    - **Usual causes:** a ReLU or sigmoid at the end, with targets that are standardised or in their own units.
    - **Fix:** remove the activation, or scale the targets to its range.
    - **Ignore it** if the targets outside are noise, and the true values lie inside.

    ```python
    class Broken(Base):
        def loss(self, x, y):
            prediction = self(x).relu()  # blamed
            return F.mse_loss(prediction, x[:, :4])


    class Repaired(Base):
        def loss(self, x, y):
            return F.mse_loss(self(x), x[:, :4])
    ```
    """

    code = "output-range"
    confirmations = 3

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for each in look.of(Reach):
            if each.outside >= _SHARE and each.floor >= _FLOOR:
                units = ", once the scale and offset after it are undone" * each.rescaled
                yield self.warning(
                    f"the last activation, `{each.activation}`, cannot reach {each.outside:.0%} of the targets",
                    cause=each.activation,
                    notes=[
                        f"it gives {_span(each.bounds)}; the targets range from {_span(each.wanted)}{units}",
                        *also_at(each.loss_stack, each.stack, "they are compared at"),
                    ],
                    hint="remove the activation, or scale the targets to its range",
                    explains=("zero-gradient", "vanishing-gradient"),
                    **at(each.stack, "this limits the prediction"),
                )


def _span(ends: tuple[float, float]) -> str:
    return f"{ends[0]:.3g} to {ends[1]:.3g}"
