"""The rule for inputs whose size saturates or starves the first layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.engine.rule import Verdict, unsaved
from lightning_gradguard.evidence.looks.layers import FirstLayer, Start
from lightning_gradguard.evidence.looks.look import LayerLooks, Look
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.signals import Symptom

LARGE_INPUT = 8
_SATURATING, _HUGE = 5, 25
# The first loss over chance. A trained model that meets a new task is confident and wrong too, but less so.
_HIGH, _HIGH_SQUARED = 4, 30
_COLUMN_RATIO = 100
_TINY = 0.03
_AT_CHANCE = 0.9
_SLOW_WINDOWS = 8
_STANDARDISE = "standardise each column with the mean and standard deviation of the training set"


class InputScale(LookRule):
    """A first layer, which is one whose input has no gradient, is fed values of a size that hinders learning.

    They saturate the tanh, sigmoid or gates behind it; or make the first loss many times chance; or leave its bias no
    say under SGD. Or one column is 100 times the usual one. Or they vary by under 0.03, and the loss stays at chance
    for 90 steps. A normalisation behind the layer excuses all but uneven columns.

    - **Usual causes:** pixels from 0 to 255, or divided by 255 twice; a column of prices, years or identifiers.
    - **Fix:** standardise each column with the statistics of the training set.
    - **Ignore it** if the model learns well enough as it is.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(128 + 40 * x))  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head(self.encoder(x))
    ```
    """

    code = "input-scale"
    needs = (LayerLooks, Traces, Losses, Optimizers)
    first_loss: float = unsaved(float)
    plain_descent: bool = unsaved(bool)
    windows_at_chance: int = unsaved(int)
    tiny: Look | None = unsaved(lambda: None)

    def judge(self, looks: LayerLooks, traces: Traces, losses: Losses, optimizers: Optimizers) -> Iterator[Verdict]:  # type: ignore[override]
        self.plain_descent = all(optimizer.name == "SGD" for optimizer in optimizers)
        for look in looks.fresh:
            for start in look.of(Start):
                self.first_loss = start.chance.lowest if has_high_loss(start) else 0.0
            self.tiny = look if any(map(_is_tiny, look.of(FirstLayer))) else None
        at_chance = losses.over_chance is not None and losses.over_chance.lowest >= _AT_CHANCE
        self.windows_at_chance = max(0, self.windows_at_chance + (1 if at_chance else -1))
        if self.tiny is not None and self.windows_at_chance >= _SLOW_WINDOWS and not self.faults:
            looks = replace(looks, fresh=[self.tiny])
        return self.follow(looks, traces)

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for layer in look.of(FirstLayer):
            if found := self._harm(layer):
                yield self.warning(
                    f"{{subjects}} is fed {found[0]}",
                    [layer.weight.removesuffix(".weight")],
                    cause=layer.weight,
                    notes=[found[1]],
                    hint=_STANDARDISE,
                    outside_hint=f"{_STANDARDISE}, or switch on the library's own scaling",
                    explains=("exploding-gradient", "vanishing-gradient", "zero-gradient", "learning-rate"),
                    **at(layer.stack, "the inputs reach the layer here"),
                )

    def _harm(self, layer: FirstLayer) -> tuple[str, str] | None:
        """What it is fed, and what that does."""
        drive, (column, largest) = layer.size * layer.gain, layer.largest
        if largest > _COLUMN_RATIO * max(layer.usual, 1) and drive > _SATURATING:
            fed = f"values of about {largest:.3g} in column {column}, beside a usual {layer.usual:.2g}"
            return fed, "the largest columns drown the others"
        fed = f"values of about {layer.size:.3g}"
        if layer.sequel != "normalised" and layer.size > LARGE_INPUT:
            if layer.sequel == "saturating" and drive > _SATURATING:
                return fed, f"its outputs are about {drive:.2g}, where the tanh or sigmoid behind it has no slope"
            if self.first_loss and drive > _SATURATING and layer.size > _HUGE:
                return (
                    fed,
                    f"its outputs are about {drive:.3g}, and the first loss is {self.first_loss:.3g} times chance",
                )
            if self.plain_descent and layer.size > _HUGE and drive > 1:
                return fed, f"at a rate that its weights can bear, a bias learns {layer.size**2:.1g} times more slowly"
        if _is_tiny(layer) and self.windows_at_chance >= _SLOW_WINDOWS:
            return (
                f"values that vary by only {layer.swing:.2g}",
                "all samples look alike to it, and the loss stays at chance",
            )
        return None


def has_high_loss(start: Start) -> bool:
    return start.chance.lowest >= (_HIGH_SQUARED if start.chance.squared else _HIGH)


def _is_tiny(layer: FirstLayer) -> bool:
    return 0 < layer.swing * max(layer.gain, 1) < _TINY and layer.sequel != "normalised"
