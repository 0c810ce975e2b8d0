"""The rule for validation inputs that are prepared differently."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lightning_gradguard.checks.lines import at
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.inputs import InputStatistics
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.evidence.validation import Validation
from lightning_gradguard.signals import Unchanged, Undecided
from lightning_gradguard.source.modes import outside_model

# In standard deviations of the training inputs, and as a ratio of the two.
_SHIFT, _RATIO = 0.75, 2.5
_EXTREME_SHIFT, _EXTREME_RATIO = 6, 8
_STANDARD_ERRORS = 5
_FEWEST_BATCHES, _FEWEST_VALUES = 3, 24
_RECENT = 15
_MANY = 0.15
_LOSS = re.compile(r"(val[a-z]*[_/.])?loss([_/.](val\w*|epoch))?(/dataloader_idx_0)?", re.IGNORECASE)
_ACCURACY = re.compile(r"(?<![a-z])acc(uracy)?(?![a-z])", re.IGNORECASE)


class _Difference(NamedTuple):
    channel: int
    share: float
    training: tuple[float, float]
    validation: tuple[float, float]
    extreme: bool

    @property
    def note(self) -> str:
        (mean, spread), (own_mean, own_spread) = self.training, self.validation
        # The mean of a constant would be a sample's own value.
        own = f"{own_mean:.2g} and {own_spread:.2g}" if own_spread > 1e-4 * abs(own_mean) else "and it is constant"
        numbers = f"{mean:.2g} and {spread:.2g} in training, {own} in validation"
        return f"the mean and spread of channel {self.channel} are {numbers}"


class ValidationMismatch(Rule):
    """At the first layer, a channel has another mean or spread in validation than in training, and validation is worse.

    The mean must differ by 0.75 standard deviations, or the spread by a factor of 2.5. Worse means a loss 30% above the
    training loss, or an accuracy well below what that loss stands for. Without either, only an extreme difference
    counts.

    - **Usual causes:** a normalisation, a division by 255 or an order of channels that only training has.
    - **Fix:** share that part of the preparation, with the statistics of the training set.
    - **Ignore it** if the validation data comes from another domain or time on purpose.

    ```python
    class Broken(Base):
        rows = 960

        def val_dataloader(self):
            return self.train_dataloader()

        def validation_step(self, batch, index):
            x, y = batch
            self.log("val_loss", F.cross_entropy(self.head(self.encoder(x / 8 + 0.5)), y))  # blamed


    class Repaired(Broken):
        def validation_step(self, batch, index):
            self.log("val_loss", self.loss(*batch))
    ```
    """

    code = "validation-mismatch"
    needs = (InputStatistics | None, Validation | None, Losses | None, Model)
    recent: list[float] = unsaved(list)
    scores: Validation | None = unsaved(lambda: None)
    is_cross_entropy: bool = unsaved(bool)
    doubt: str = unsaved(str)

    def judge(
        self, inputs: InputStatistics | None, scores: Validation | None, losses: Losses | None, model: Model
    ) -> Iterator[Verdict]:
        self.scores = scores or self.scores
        if losses is not None:
            self.recent = [*self.recent, *losses.values.tolist()][-_RECENT:]
            chance = losses.over_chance
            self.is_cross_entropy |= chance is not None and chance.highest < math.inf and not chance.squared
        if inputs is None or inputs.training is None or inputs.validation is None:
            self.doubt = inputs.unseen if inputs else self.doubt
            yield Undecided(self.doubt) if self.doubt else Unchanged()
            return
        self.doubt, found = "", _difference(inputs.training, inputs.validation)
        if found is None:
            return
        worse = self._how_much_worse()
        if worse is None and not found.extreme:
            self.doubt = "validation inputs differ, and nothing that it logs can be compared with training"
            yield Undecided(self.doubt)
        elif worse != "":
            yield self.warning(
                "{subjects} is fed other values in validation than in training",
                [inputs.layer],
                notes=[
                    found.note,
                    *[f"{found.share:.0%} of the channels differ"] * (inputs.training.shape[2] > 1),
                    *filter(None, [worse]),
                ],
                hint="prepare both alike: the same scaling, normalisation and order of channels",
                **at(
                    outside_model(inputs.stack) if model.loop else inputs.stack[-1:],
                    "the validation inputs go into the model here",
                ),
            )
        elif self.reported:
            yield Unchanged()

    def _how_much_worse(self) -> str | None:
        """Empty if it is not, and None if there is no telling."""
        if self.scores is None or not self.recent:
            return None
        level, logged = fmean(self.recent), self.scores.logged
        for name, value in logged.items():
            if _LOSS.fullmatch(name):
                worse = value > level + 0.3 * abs(level)
                return f"`{name}` is {value:.3g}, and the training loss {level:.3g}" if worse else ""
        for name, value in logged.items():
            if _ACCURACY.search(name) and self.is_cross_entropy and 0 <= value <= 100:
                # The geometric mean of the right class's probability is seldom above the accuracy.
                worse = (value if value <= 1 else value / 100) < math.exp(-level) - 0.1
                return f"`{name}` is {value:.3g}, though the training loss is only {level:.3g}" if worse else ""
        return None


def _difference(training: Floats, validation: Floats) -> _Difference | None:
    """That of the channel which differs most."""
    if len(training) < _FEWEST_BATCHES or min(each[:, 2, 0].sum() for each in (training, validation)) < _FEWEST_VALUES:
        return None
    if not (np.isfinite(training).all() and np.isfinite(validation).all()):
        return None
    (mean, spread), (own_mean, own_spread) = _pooled(training), _pooled(validation)
    # A channel that is nearly always the same, such as a corner pixel or a rare flag, has no spread to go by.
    floor = max(np.median(spread) / 4, 1e-12)
    unit = np.maximum(spread, floor)
    error = training[:, 0].std(axis=0) * math.sqrt(1 / len(training) + 1 / len(validation))
    shift = np.abs(own_mean - mean) / unit * (np.abs(own_mean - mean) > _STANDARD_ERRORS * error)
    steady = np.sqrt(training[:, 1]).min(axis=0) > spread / 2
    ratio = np.where(steady, np.maximum(own_spread, floor / 100) / unit, 1)
    ratio = np.where(spread > floor, np.maximum(ratio, 1 / ratio), np.maximum(ratio, 1))
    excess = np.maximum(shift / _SHIFT, ratio / _RATIO)
    channel, share = int(excess.argmax()), float(np.mean(excess > 1))
    extreme = bool(shift[channel] > _EXTREME_SHIFT or ratio[channel] > _EXTREME_RATIO)
    # Among many channels, one may stand out by chance.
    if not share or (share < _MANY and shift[channel] <= 2 * _SHIFT):
        return None
    return _Difference(
        channel, share, (mean[channel], spread[channel]), (own_mean[channel], own_spread[channel]), extreme
    )


def _pooled(batches: Floats) -> tuple[Floats, Floats]:
    return batches[:, 0].mean(axis=0), np.sqrt(batches[:, 1].mean(axis=0) + batches[:, 0].var(axis=0))
