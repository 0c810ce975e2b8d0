"""The rule for a NaN that only validation meets."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.validation import Validation
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.calls import non_finite_return
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.source.logging_calls import logging_line

_LOSS = re.compile(r"loss|(?<![a-z])(nll|r?mse|mae|ce|bce|kl|elbo|cost)(?![a-z])", re.IGNORECASE)
_TOTAL = re.compile(r"(val[a-z]*[_/.])?loss([_/.](val\w*|epoch))?", re.IGNORECASE)
_HINT = (
    "look for NaNs in the validation data, and at what `validation_step` does differently from `training_step`, "
    "such as a `log` of raw scores or a mean over nothing"
)


class NonFiniteValidation(Rule):
    """A validation loss that is NaN or Inf is a warning, and so is a NaN that checkpoints or early stopping monitor.

    A NaN in another metric beside finite ones, or in `val_loss_cats` beside a finite `val_loss`, is `info`: a class
    that is absent gives one. So is one that `validation_step` returns in place of a loss, as in `return math.nan`.
    """

    code = "non-finite"
    needs = (Validation, Model)

    def judge(self, validation: Validation, model: Model) -> Iterator[Verdict]:
        logged, returned = validation.logged, validation.returned
        undefined = [name for name, value in logged.items() if math.isnan(value)]
        # The best loss so far starts at infinity.
        losses = [name for name in logged if _LOSS.search(name) and "best" not in name.lower()]
        totals = [name for name in losses if math.isfinite(logged[name])]
        parts = {name for name in undefined if any(total in name for total in totals)}
        spoilt = [name for name in losses if name not in totals and name not in parts]
        spoilt += [name for name in undefined if name in validation.monitored or len(undefined) == len(logged)]
        # What a step returns may be a metric: one that it logs, or any beside the total loss.
        unlogged = all(map(math.isfinite, logged.values())) and not any(map(_TOTAL.fullmatch, losses))
        is_loss = unlogged or (not losses and math.isnan(returned or 0))
        only_returned = not spoilt and is_loss and not math.isfinite(returned or 0)
        kind = model.classes.get("", object)
        placeholder = non_finite_return(kind, "validation_step", validation.spoilt_tensor) if only_returned else None
        if placeholder and not validation.spoilt_buffers:
            hint = "nothing, if there is no loss to give"
            yield self.info(
                "validation returns NaN or Inf",
                location=placeholder,
                label="this probably returns it in place of a loss",
                hint=hint,
                outside_hint=hint,
                cause="placeholder",
            )
        elif spoilt or only_returned:
            yield self._warning(list(dict.fromkeys(spoilt)), validation.spoilt_buffers, model)
        elif undefined:
            hint = "look for a ratio of zero to zero, as for a class that the validation data lacks"
            yield self.info("validation gives NaN for {subjects}", undefined, hint=hint, cause="validation metric")

    def _warning(self, logged: Sequence[str], buffers: Sequence[str], model: Model) -> Symptom:
        what = names.listing(logged) if logged else "the loss"
        if buffers:
            hint = "find the batch that brought it in; training does not use running statistics, but evaluation does"
            message = f"a NaN in {{subjects}} spoils {what} in validation"
            return self.warning(message, buffers, hint=hint, cause="buffers")
        step = locate_function(getattr(model.training, "validation_step", None))
        line = logging_line(model.training, logged[0]) if logged else None
        return self.warning(
            f"validation gives NaN or Inf for {'{subjects}' if logged else what}",
            logged,
            location=line or step,
            label="this logs it" if line else "it is computed here",
            hint=_HINT,
            cause="validation",
        )
