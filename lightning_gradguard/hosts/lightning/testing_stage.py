"""Looks at the modes in ``Trainer.validate`` and ``Trainer.test``, where there is no training to watch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_gradguard.engine.diagnosis import Diagnosis
from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.ignore import IgnoreList
from lightning_gradguard.engine.judging import AnyCheck
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.running_rule import RunningRule
from lightning_gradguard.evidence.evaluation_noise import Evaluated, NoiseReader
from lightning_gradguard.evidence.model import Model, classes_of
from lightning_gradguard.findings import Finding
from lightning_gradguard.reporting.terminal import Terminal

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_PART = "evaluation"


class EvaluationWatch:
    """Its findings are printed and kept. They reach no logger, whose report stays that of the training."""

    def __init__(self, trainer: Trainer, module: LightningModule, checks: Sequence[AnyCheck], options: Options) -> None:
        device, callbacks = trainer.strategy.root_device, [type(each) for each in getattr(trainer, "callbacks", ())]
        rules = [RunningRule(*named) for check in checks for named in check._rules().items()]
        self._rules = [rule for rule in rules if Evaluated in rule.needs]
        self._options, self._failures, self._aloud = options, Failures(device), trainer.is_global_zero
        self._reader, self._model = NoiseReader(module, device), Model(classes_of(module), callbacks=callbacks)

    def begin_batch(self, data: Any) -> None:
        if self._rules:
            self._failures.attempt(_PART, self._reader.begin_batch, data, self._options.trace)

    def end_batch(self) -> None:
        if self._rules:
            self._failures.attempt(_PART, self._reader.end_batch)

    def finish(self) -> list[Finding]:
        self._reader.release()
        with self._failures.undisturbed():
            evidence = {
                Model: self._model,
                Evaluated: self._failures.attempt(_PART, self._reader.take),
            }
            said = [self._failures.attempt(_PART, rule.judge, evidence) or [] for rule in self._rules]
            diagnosis = Diagnosis(IgnoreList(self._options.ignore))
            news = diagnosis.hear([*(each for signals in said for each in signals), *self._failures.notices], 0, False)
            if self._aloud:
                self._failures.attempt("terminal", Terminal(self._options.verbose).announce, news)
        return diagnosis.findings
