"""The rule for units that start equal and stay so."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lightning_gradguard.engine.rule import Rule, Verdict, per_parameter, unsaved
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.symmetry import EqualUnits
from lightning_gradguard.source.initialisers import CONSTANT, initialiser_of

_UPDATES = 8


class StayEqual(Rule):
    """The units of a layer start with the same weights, and still have the same after eight updates.

    They get the same gradient, so the layer does the work of one unit. A head or a gate that starts at zero parts at
    its first update, and is not reported. A model in which all weights start at zero and none gets a gradient is.

    - **Usual causes:** one constant for all weights.
    - **Fix:** draw the weights at random, as torch's layers do by themselves.
    - **Ignore it** if the units are meant to be copies.

    ```python
    class Broken(Base):
        def __init__(self):
            super().__init__()
            for layer in (self.encoder[0], self.head):
                nn.init.constant_(layer.weight, 0.1)  # blamed
                nn.init.zeros_(layer.bias)


    class Repaired(Base):
        def __init__(self):
            super().__init__()
            nn.init.zeros_(self.head.weight)
    ```
    """

    code = "bad-init"
    needs = (EqualUnits, Gradients, Model)
    patience: int = _UPDATES
    fed: Floats = per_parameter()
    readings: int = unsaved(int)

    def judge(self, equal: EqualUnits, gradients: Gradients, model: Model) -> Iterator[Verdict]:
        self.fed += (gradients.norms > 0).sum(axis=0)
        self.readings += len(gradients.norms)
        if not equal.weights or self.readings < _UPDATES:
            return
        fed = dict(zip(gradients.parameters.names, self.fed.tolist(), strict=True))
        copies = [name for name, each in equal.weights.items() if each.moved and fed.get(name, 0) >= _UPDATES]
        idle = [name for name, each in equal.weights.items() if each.start == 0 and not fed.get(name)]
        if names := copies or (idle if equal.whole and gradients.norms.max() > 0 else []):
            first = equal.weights[names[0]]
            began = "as copies of each other" if math.isnan(first.start) else f"with every weight at {first.start:.3g}"
            effect = "do the work of one" if copies else "pass each other no gradient"
            yield self.warning(
                "the units of {subjects} started equal, and still are",
                names,
                cause="equal",
                notes=[f"the {first.units} units of `{names[0]}` began {began}, so they {effect}"],
                hint="draw the weights at random, as torch's layers do by themselves; only biases may be constant",
                outside_hint="check the library's settings for the initial weights",
                explains=("zero-gradient", "vanishing-gradient"),
                location=initialiser_of(names[0], model.classes, CONSTANT, first.start),
                label="the weights probably start here",
            )
