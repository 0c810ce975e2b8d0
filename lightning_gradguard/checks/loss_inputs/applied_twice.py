"""The rule for a softmax or sigmoid that is applied twice."""

from __future__ import annotations

import math
from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import also_at, at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.look import Look
from lightning_gradguard.evidence.looks.squashed import Squashed
from lightning_gradguard.signals import Symptom


class AppliedTwice(LookRule):
    """A loss that applies a softmax or a sigmoid itself is given the result of one.

    It learns slowly, and its value has a floor.

    - **Usual causes:** a model that ends in `Softmax` or `Sigmoid`, before `cross_entropy` or a loss on logits.
    - **Fix:** pass the logits, and take probabilities only where you predict.
    - **Ignore it** if you mean to bound the logits to the range from 0 to 1.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(x)).softmax(1)  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head(self.encoder(x))
    ```
    """

    code = "loss-input"

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for each in look.of(Squashed):
            yield self.warning(
                f"the loss applies a {each.outer} to the result of a {each.inner}",
                cause=f"{each.outer} of {each.inner}",
                notes=[
                    *_limit(each),
                    *also_at(each.outer_stack, each.inner_stack, f"the loss's own {each.outer} is at"),
                ],
                hint=f"pass the logits to the loss; apply the {each.inner} only where you need probabilities",
                **at(each.inner_stack, f"the first {each.inner} is applied here"),
            )


def _limit(squashed: Squashed) -> list[str]:
    if squashed.outer == "sigmoid":
        return ["each probability that the loss sees lies between 0.5 and 0.73"]
    best = math.e / (math.e + squashed.width - 1) if squashed.width else 0
    return [f"among {squashed.width} classes, none can get a probability above {best:.2g}"] * bool(best)
