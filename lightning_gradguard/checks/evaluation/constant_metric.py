"""The rule for a score that never moves while the loss falls."""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import fmean

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.logged import Constant, Logged
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.findings import Location
from lightning_gradguard.source.logging_calls import logged_from_outputs

_SCORES = (
    "acc|accuracy|f1|fbeta|f1score|auc|auroc|auprc|ap|map|m?iou|jaccard|dice|precision|recall|specificity|sensitivity"
    "|mcc|kappa|bleu|rouge[12l]?|r2|corr|pearson|spearman|psnr|ssim|ndcg|mrr|score|top[15]"
)
_ERRORS = "loss|error|err|mae|r?mse|mape|wer|cer|ppl|perplexity"
_FACTS = "baseline|chance|prior|majority|weight|threshold|target|best|max|min|exact|count|num|scale"
_TIMES, _STEPS = 4, 60
_FALL = 0.3
_HIGH, _GOOD, _FEW = 0.9, 0.81, 51
_FIRST, _RECENT = 5, 20
_DECIDES = "checkpoints or early stopping monitor it, so they cannot tell a better model from a worse one"


class ConstantMetric(Rule):
    """A logged score or error that is computed from the outputs has had one value, four times and for 60 steps.

    Meanwhile the loss has fallen by 30%. A score of 0.9 or more, one above 0.8 that 50 samples could give, and an error
    of 0 may well be true, and are not reported. The name says what is a score, and the source what comes from outputs.

    - **Usual causes:** an integer division; an `argmax` over the wrong axis; a threshold for probabilities on logits.
    - **Fix:** compute it by hand on one batch, and compare.
    - **Ignore it** if the score is known to stay at zero for long, as that of a rare class may.

    ```python
    class Broken(Base):
        def training_step(self, batch, index):
            x, y = batch
            hits = self(x).argmax(1) == y
            self.log("accuracy", (hits.sum() // (len(y) + 1)).float())  # blamed
            return self.loss(x, y)


    class Repaired(Base):
        def training_step(self, batch, index):
            x, y = batch
            self.log("accuracy", (self(x).argmax(1) == y).float().mean())
            return self.loss(x, y)
    ```
    """

    code = "constant-metric"
    needs = (Logged, Losses, Optimizers, Model, Updates | None)
    recent: list[float] = unsaved(list)
    # The level of the loss at the start, and when each name was first seen.
    start: float | None = unsaved(lambda: None)
    levels: dict[str, float] = unsaved(dict)
    learning: set[str] = unsaved(set)
    lines: dict[str, Location | None] = unsaved(dict)

    def judge(
        self, logged: Logged, losses: Losses, optimizers: Optimizers, model: Model, updates: Updates | None
    ) -> Iterator[Verdict]:
        self.recent = [*self.recent, *losses.values.tolist()][-_RECENT:]
        if not self.recent:
            return
        level = fmean(self.recent)
        self.start = level if self.start is None or len(self.recent) <= _FIRST else self.start
        suspects = {name: each for name, each in logged.constants.items() if _may_be_stuck(name, each)}
        self.levels = {name: self.levels.get(name, level) for name in suspects}
        if suspects and updates is not None:
            self.learning |= {name.partition(".")[0] for name in optimizers.parameters.select(updates.moved)}
        for name, constant in suspects.items():
            lasted = constant.times >= _TIMES and constant.last - constant.first >= _STEPS
            falls = level < self.start - _FALL * abs(self.start) and level < self.levels[name] - 0.05 * abs(level)
            if lasted and falls and name not in self.lines:
                self.lines[name] = logged_from_outputs(model.training, name, self.learning)
            if self.lines.get(name) is not None:
                yield self.warning(
                    f"{{subjects}} has always been {constant.value:.6g}, while the loss falls",
                    [name],
                    notes=[
                        f"the loss went from {self.start:.3g} to {level:.3g}",
                        *[_DECIDES] * (name in logged.monitored),
                    ],
                    hint="compute it by hand for one batch; look at divisions, axes and thresholds",
                    location=self.lines[name],
                    label="this logs it",
                )


def _may_be_stuck(name: str, constant: Constant) -> bool:
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name).lower())
    if any(re.fullmatch(_FACTS, word) for word in words):
        return False
    if any(re.fullmatch(_ERRORS, word) for word in words):
        return constant.value != 0
    share = constant.value / 100 if constant.value > 1 else constant.value
    # Among a few samples, the same two or three may stay wrong.
    of_few = share >= _GOOD and any(abs(share * count - round(share * count)) < 1e-5 for count in range(2, _FEW))
    return any(re.fullmatch(_SCORES, word) for word in words) and not (share <= 1 and (share >= _HIGH or of_few))
