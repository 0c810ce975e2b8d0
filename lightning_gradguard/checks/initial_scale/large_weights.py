"""The rule for initial weights that blow up the first loss."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from lightning_gradguard.checks.initial_scale.input_scale import LARGE_INPUT, has_high_loss
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.looks.layers import Gain, Start
from lightning_gradguard.evidence.looks.look import LayerLooks
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.initialisers import RANDOM, initialiser_of

_GAIN = 3.5


class LargeWeights(Rule):
    """The first loss is four times chance, or 30 times for a squared error, and layers multiply their input by 3.5.

    Draw each weight with a standard deviation of about `fan_in ** -0.5`. A resumed run is not judged.
    """

    code = "bad-init"
    needs = (LayerLooks, Model)
    found: list[Symptom] = unsaved(list)

    def judge(self, looks: LayerLooks, model: Model) -> Iterator[Verdict]:
        self.found += [each for look in looks.fresh for start in look.of(Start) for each in self._judge(start, model)]
        yield from self.found

    def _judge(self, start: Start, model: Model) -> Iterator[Symptom]:
        layers, chance = start.layers, start.chance
        if not layers or not has_high_loss(start) or layers[0].size > LARGE_INPUT:
            return
        large = [layer for layer, after in zip_longest(layers, layers[1:]) if _amplifies(layer, after)]
        # A large error may also come from large targets.
        if not large or (chance.squared and layers[-1].size * layers[-1].gain < _GAIN * layers[0].size):
            return
        first, last = large[0], layers[-1]
        yield self.warning(
            f"{{subjects}} {{starts|start}} too large: the first loss is {chance.lowest:.3g} times a constant guess's",
            [layer.weight for layer in large],
            cause="large",
            notes=[
                f"`{first.weight}` has a spread of {first.spread:.2g}, and multiplies its input by {first.gain:.2g}",
                f"activations grow from {first.size:.2g} there to about {last.size * last.gain:.2g} at the last layer",
            ],
            hint=f"scale the first weights by `fan_in ** -0.5`, here to about {first.spread / first.gain:.2g}",
            outside_hint="check the library's settings for the initial weights",
            explains=("exploding-gradient", "vanishing-gradient", "zero-gradient", "learning-rate"),
            location=initialiser_of(first.weight, model.classes, RANDOM, first.spread),
            label="the weights probably start here",
        )


def _amplifies(layer: Gain, after: Gain | None) -> bool:
    """A normalisation or a scale behind the layer may undo what its weights do."""
    if layer.gain < _GAIN or layer.sequel == "normalised":
        return False
    return after is None or layer.sequel == "saturating" or after.size > layer.size * layer.gain / 3
