"""Strategies whose workers are child processes: the parent's callback still gets the results."""

import time

import lightning as L
import torch
from distributed.pair import succeed
from distributed.subjects import ReadsInWorkers
from kit import ENCODER, QUIET, Classifier, ForgottenEncoder, alerts, classification, marked_line, only

from lightning_gradguard import Check, GradGuard, StaleWeights, Symptom


def parent(strategy, callback, *kinds, before=()):
    told = []
    for kind in kinds:
        arguments = {**QUIET, "devices": 2, "strategy": strategy, "max_steps": 60}
        try:
            L.Trainer(**arguments, callbacks=[*before, callback]).fit(kind(), classification())
        except Exception as error:
            told.append(str(error))
        told.append((alerts(callback), callback.probes))
    return told


def as_parent(*arguments):
    return only(succeed(parent, *arguments, ranks=1, joined=False))


def test_findings_and_probes_reach_the_parent_of_ddp_spawn():
    outcome = as_parent("ddp_spawn", GradGuard(), ReadsInWorkers)
    findings, probes = only(outcome.value)
    assert only(findings).subjects == ENCODER
    assert probes
    assert outcome.printed.count("error[stale-weights]") == 1


class SlowLastLook(Check):
    """Keeps the first rank busy for longer than the other takes to exit."""

    def examine(self, window):
        if window.final and torch.distributed.get_rank() == 0:
            time.sleep(1.5)
        return ()


def test_they_reach_it_when_the_workers_raise():
    outcome = as_parent("ddp_fork", GradGuard(action="raise", extra_checks=[SlowLastLook()]), ForgottenEncoder)
    error, (findings, _) = outcome.value
    assert "GradGuardError" in error
    assert only(findings).code == "stale-weights"
    assert outcome.printed.count("GradGuard: 1 error") == 1
    assert "TCPStore" not in outcome.printed


class RaisesOnNaN(Classifier):
    def forward(self, x):
        hidden = (self.encoder(x) + (-9 if self.global_step == 12 else 9)).sqrt()  # here
        return self.head(torch.distributions.Normal(hidden, 1.0, validate_args=True).mean)


def test_the_reason_why_the_workers_crash_reaches_it():
    outcome = as_parent("ddp_fork", GradGuard(extra_checks=[SlowLastLook()]), RaisesOnNaN)
    error, (findings, _) = outcome.value
    assert outcome.printed.count("GradGuard: 1 error") == 1
    assert "TCPStore" not in outcome.printed
    assert "invalid values" in error
    assert only(findings).location.line == marked_line(RaisesOnNaN)


class CutInTheLastBatch(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach()) if self.global_step == 59 else super().forward(x)


class LastWord(Check):
    codes = ("last-word",)

    def examine(self, window):
        return [Symptom(code="last-word", severity="error", message="it is over")] * (window.step == 59)


def test_stop_raises_nothing_when_all_ranks_meet_a_fault_that_ddp_has_no_time_to_notice():
    guard = GradGuard(action="stop", extra_checks=[LastWord()])
    findings, _ = only(as_parent("ddp_fork", guard, CutInTheLastBatch).value)
    assert {finding.code for finding in findings} == {"no-gradient", "last-word"}


class LateSecondRank(L.Callback):
    """Lets the first rank leave results for the parent before the second has set up."""

    def setup(self, trainer, pl_module, stage):
        time.sleep(0.5 * trainer.global_rank)


def two_fits():
    return parent("ddp_fork", StaleWeights(), ForgottenEncoder, Classifier, before=[LateSecondRank()])


def test_a_healthy_fit_replaces_the_findings_of_the_one_before():
    broken, healthy = only(succeed(two_fits, ranks=1, joined=False)).value
    assert (len(broken[0]), len(healthy[0])) == (1, 0)
