"""All checks behind one callback."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from lightning_gradguard.checks.base import Check
from lightning_gradguard.checks.batch_mixing import BatchMixing
from lightning_gradguard.checks.constant_loss import ConstantLoss
from lightning_gradguard.checks.evaluation import Evaluation
from lightning_gradguard.checks.gradcheck import GradCheck
from lightning_gradguard.checks.gradient_scale import GradientScale
from lightning_gradguard.checks.histograms import GradientHistograms
from lightning_gradguard.checks.initial_scale import InitialScale
from lightning_gradguard.checks.learning_rate import LearningRate
from lightning_gradguard.checks.loss_inputs import LossInputs
from lightning_gradguard.checks.missing_gradients import MissingGradients
from lightning_gradguard.checks.non_finite import NonFinite
from lightning_gradguard.checks.stale_weights import StaleWeights
from lightning_gradguard.checks.training_data import TrainingData
from lightning_gradguard.checks.uncleared_gradients import UnclearedGradients
from lightning_gradguard.checks.weight_integrity import WeightIntegrity
from lightning_gradguard.common.settings import (
    Count,
    Names,
    SettingError,
    flag,
    one_of,
    positive_int,
    strings,
    suggestion,
)
from lightning_gradguard.engine import failures
from lightning_gradguard.engine import ignore as ignoring
from lightning_gradguard.engine.judging import reject_duplicates
from lightning_gradguard.engine.options import Options
from lightning_gradguard.hosts.lightning.callback import EngineCallback

CHECKS = (
    ConstantLoss,
    MissingGradients,
    StaleWeights,
    GradCheck,
    NonFinite,
    GradientScale,
    UnclearedGradients,
    BatchMixing,
    LossInputs,
    LearningRate,
    InitialScale,
    TrainingData,
    Evaluation,
    WeightIntegrity,
)
Arguments = Mapping[str, Any] | None
CODES = (*(code for check in CHECKS for code in check.codes), *failures.CODES)


class GradGuard(EngineCallback):
    """Says why a model does not learn. It only watches: training stays bit-identical.

    Each check is ``True`` for its defaults, ``False`` for off, a mapping of its arguments, or a configured instance.

    Args:
        constant_loss: Reports a loss that does not move.
        missing_gradients: Reports parameters whose gradient is None or zero, and loss terms that have none.
        stale_weights: Reports parameters that get a gradient but no update.
        gradcheck: Compares backward passes with float64 finite differences.
        non_finite: Reports where the first NaN or Inf was born.
        gradient_scale: Reports vanishing and exploding gradients.
        uncleared_gradients: Reports gradients that pile up across optimizer steps.
        batch_mixing: Reports a sample's output that depends on the other samples by mistake.
        loss_inputs: Reports predictions and targets that do not suit the loss.
        learning_rate: Reports a rate that is too high or low, a schedule on the wrong clock, and steps uphill.
        initial_scale: Reports initial weights and inputs whose size or sameness hinders learning.
        training_data: Reports batches that are sorted by class, or repeated.
        evaluation: Reports wrong modes, validation inputs that are prepared otherwise, and scores that are stuck.
        weight_integrity: Reports weights that are lost in saving or resuming, change while frozen, or differ by rank.
        histograms: Logs gradient histograms.
        extra_checks: Your own checks.
        ignore: Findings to drop: a code, a glob over module and parameter names, or ``code:glob``.
        action: What a finding does besides being reported: ``"warn"`` nothing, ``"stop"`` ends training, and
            ``"raise"`` raises ``GradGuardError``.
        action_on: The lowest severity that triggers ``action``: ``"error"`` or ``"warning"``.
        every_n_steps: How often gradients are read.
        trace: Whether a step may be traced to find the line at fault, once for each suspicion.
        replay: Whether a batch that ends the run may be run once more to trace it.
        verbose: Whether findings and the summary are shown in the terminal.

    Raises:
        ValueError: If a setting is wrong. The message names it.

    Example::

        from lightning import Trainer
        from lightning_gradguard import GradGuard

        guard = GradGuard(ignore="teacher", action="stop")
        trainer = Trainer(callbacks=[guard])
    """

    def __init__(
        self,
        *,
        constant_loss: ConstantLoss | bool | Arguments = True,
        missing_gradients: MissingGradients | bool | Arguments = True,
        stale_weights: StaleWeights | bool | Arguments = True,
        gradcheck: GradCheck | bool | Arguments = True,
        non_finite: NonFinite | bool | Arguments = True,
        gradient_scale: GradientScale | bool | Arguments = True,
        uncleared_gradients: UnclearedGradients | bool | Arguments = True,
        batch_mixing: BatchMixing | bool | Arguments = True,
        loss_inputs: LossInputs | bool | Arguments = True,
        learning_rate: LearningRate | bool | Arguments = True,
        initial_scale: InitialScale | bool | Arguments = True,
        training_data: TrainingData | bool | Arguments = True,
        evaluation: Evaluation | bool | Arguments = True,
        weight_integrity: WeightIntegrity | bool | Arguments = True,
        histograms: GradientHistograms | bool | Arguments = True,
        extra_checks: Sequence[Check] | None = (),
        ignore: Names = (),
        action: str = "warn",
        action_on: str = "error",
        every_n_steps: Count = 1,
        trace: bool = True,
        replay: bool = True,
        verbose: bool = True,
    ) -> None:
        self._members = [
            *_built_in("constant_loss", constant_loss, ConstantLoss),
            *_built_in("missing_gradients", missing_gradients, MissingGradients),
            *_built_in("stale_weights", stale_weights, StaleWeights),
            *_built_in("gradcheck", gradcheck, GradCheck),
            *_built_in("non_finite", non_finite, NonFinite),
            *_built_in("gradient_scale", gradient_scale, GradientScale),
            *_built_in("uncleared_gradients", uncleared_gradients, UnclearedGradients),
            *_built_in("batch_mixing", batch_mixing, BatchMixing),
            *_built_in("loss_inputs", loss_inputs, LossInputs),
            *_built_in("learning_rate", learning_rate, LearningRate),
            *_built_in("initial_scale", initial_scale, InitialScale),
            *_built_in("training_data", training_data, TrainingData),
            *_built_in("evaluation", evaluation, Evaluation),
            *_built_in("weight_integrity", weight_integrity, WeightIntegrity),
            *_built_in("histograms", histograms, GradientHistograms),
            *_extra(extra_checks),
        ]
        reject_duplicates(self._members)
        self._settings: dict[str, Any] = {
            "ignore": list(strings("ignore", ignore)),
            "action": one_of("action", action, ("warn", "stop", "raise")),
            "action_on": one_of("action_on", action_on, ("error", "warning")),
            "every_n_steps": positive_int("every_n_steps", every_n_steps),
            "trace": flag("trace", trace),
            "replay": flag("replay", replay),
            "verbose": flag("verbose", verbose),
        }
        self._options()  # raises for an unknown code

    def _checks(self) -> list[Check]:
        return self._members

    def _options(self) -> Options:
        codes = dict.fromkeys([*CODES, *(code for check in self._members for code in check.codes)])
        return replace(Options(**self._settings), ignore=ignoring.parse(self._settings["ignore"], codes))


def _built_in(name: str, value: object, kind: type[Check]) -> list[Check]:
    if value is None or isinstance(value, bool):
        return [] if value is False else [kind()]
    if isinstance(value, Mapping):
        known = inspect.signature(kind).parameters
        if (wrong := next((key for key in value if key not in known), None)) is not None:
            raise SettingError(f"`{name}` has no setting `{wrong}`{suggestion(str(wrong), known)}")
        try:
            return [kind(**value)]
        except SettingError as error:
            raise SettingError(f"in `{name}`, {error}") from None
    if not isinstance(value, kind):
        raise SettingError(f"`{name}` must be True, False, a mapping or a `{kind.__name__}(...)`, not {value!r}")
    return [value]


def _extra(checks: object) -> list[Check]:
    listed = list(checks) if isinstance(checks, list | tuple) else [checks] * (checks is not None)
    for check in listed:
        if not isinstance(check, Check):
            raise SettingError(f"`extra_checks` takes instances of `Check`, not {check!r}")
    return cast(list[Check], listed)
