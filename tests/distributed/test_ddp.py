"""Two DDP ranks: one report, agreed actions, and no new way to hang."""

import numpy as np
import pytest
import torch
from distributed.pair import launch, succeed, train
from distributed.subjects import (
    Contrast,
    CountsCollectives,
    Cut,
    CutOnRankOne,
    NaNOnRankOne,
    Noisy,
    Recorder,
    SyncNorm,
)
from kit import (
    ENCODER,
    Classifier,
    ForgottenEncoder,
    ManualClassifier,
    Unlistable,
    alerts,
    events,
    fingerprint,
    marked_line,
    only,
)
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_gradguard import Check, GradCheck, GradGuard, GradGuardError

FIND_UNUSED = "ddp_find_unused_parameters_true"


def guarded(kind, settings=None, arguments=None):
    guard = GradGuard(**settings or {})
    train(kind, guard, **arguments or {})
    return alerts(guard)


def with_and_without(kind, settings, arguments):
    guard = GradGuard(**settings)
    hashes = [fingerprint(train(kind, *ours, logger=TensorBoardLogger("logs"), **arguments)) for ours in ([guard], [])]
    assert hashes[0] == hashes[1]
    return alerts(guard), guard.probes


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Noisy, {}),
        (Noisy, {"accumulate_grad_batches": 4}),
        (Noisy, {"strategy": FIND_UNUSED}),
        (Noisy, {"strategy": FIND_UNUSED, "accumulate_grad_batches": 4}),
        (Noisy, {"precision": "bf16-mixed"}),
        (ManualClassifier, {}),
    ],
)
def test_healthy_training_is_silent_and_bit_identical(kind, arguments):
    for rank in succeed(with_and_without, kind, {}, arguments):
        findings, probes = rank.value
        assert findings == []
        assert "passed" in {probe.verdict for probe in probes}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_finding_is_printed_and_logged_once_and_known_to_both_ranks(accumulate, tmp_path):
    logger = TensorBoardLogger(tmp_path, version=0)
    arguments = {"strategy": FIND_UNUSED, "logger": logger, "accumulate_grad_batches": accumulate}
    first, second = succeed(guarded, Cut, {}, arguments)
    finding = only(first.value)
    assert second.value == [finding]
    assert (finding.subjects, finding.location.line) == (ENCODER, marked_line(Cut))
    assert "rank" not in finding.message
    assert (first.printed.count("error[no-gradient]"), first.printed.count("GradGuard: 1 error")) == (1, 1)
    assert "no-gradient" not in second.printed
    only(list(tmp_path.rglob("events.*")))
    steps = [point.step for point in events(logger.log_dir).Scalars("gradguard/total_grad_norm")]
    assert len(set(steps)) == len(steps) > 2


@pytest.mark.parametrize(("kind", "code"), [(CutOnRankOne, "no-gradient"), (NaNOnRankOne, "non-finite")])
def test_a_fault_on_one_rank_is_reported_with_its_rank_and_line(kind, code):
    first, second = succeed(guarded, kind, {}, {"strategy": FIND_UNUSED})
    finding = only(first.value)
    assert (finding.code, finding.location.line) == (code, marked_line(kind))
    assert finding.message.endswith("on rank 1")
    assert (first.printed + second.printed).count(f"[{code}]") == 1


def recorded(kind):
    recorder = Recorder()
    train(kind, recorder)
    return recorder.losses


def test_the_loss_is_the_mean_over_ranks():
    alone = recorded(Classifier)
    assert len(alone) == 30
    for rank in succeed(recorded, Classifier):
        assert rank.value == pytest.approx(alone, rel=1e-4)


def acting(kind, action):
    guard, counter = GradGuard(action=action), CountsCollectives()
    try:
        trainer = train(kind, guard, counter, steps=200, strategy=FIND_UNUSED)
    except GradGuardError as error:
        return len(counter.counts), only(error.findings).code
    assert all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters())
    return len(counter.counts), None


@pytest.mark.parametrize("action", ["stop", "raise"])
@pytest.mark.parametrize(("kind", "code"), [(CutOnRankOne, "no-gradient"), (NaNOnRankOne, "non-finite")])
def test_an_action_ends_both_ranks_on_the_same_batch(kind, code, action):
    first, second = succeed(acting, kind, action)
    batches, raised = first.value
    assert second.value == first.value
    assert batches <= 20
    assert raised == (code if action == "raise" else None)


def added_collectives():
    counters = CountsCollectives(), CountsCollectives()
    train(Classifier, counters[0], GradGuard(), steps=260)
    train(Classifier, counters[1], steps=260)
    return np.diff(counters[0].counts) - np.diff(counters[1].counts)


def test_only_a_batch_that_ends_a_window_gains_collectives():
    for rank in succeed(added_collectives):
        late = np.flatnonzero(rank.value[150:])
        assert len(late) >= 1
        assert (np.diff(late) >= 40).all()


class Communicating(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.extend([SyncNorm(), Contrast()])


class CommunicatingAfterNaN(NaNOnRankOne):
    def mix(self, hidden):
        return Contrast()(SyncNorm()(hidden))


@pytest.mark.parametrize("modules", [(), ("encoder", "encoder.2", "encoder.3")])
def test_functions_that_communicate_are_not_probed(modules):
    for rank in succeed(with_and_without, Communicating, {"gradcheck": GradCheck(modules=modules)}, {}):
        findings, probes = rank.value
        assert findings == []
        reason = "communicates with other ranks" if modules else "not probed, since it uses `torch.distributed"
        refused = [probe for probe in probes if reason in probe.reason]
        assert len(refused) >= 2
        assert {probe.verdict for probe in refused} == {"inconclusive"}


def test_a_replay_stops_short_of_communication():
    for rank in succeed(with_and_without, CommunicatingAfterNaN, {}, {}):
        finding = only(rank.value[0])
        assert (finding.code, finding.location.line) == ("non-finite", marked_line(NaNOnRankOne))


def test_ddps_error_about_unused_parameters_gets_its_line_first():
    ranks = launch(guarded, Cut)
    printed = "".join(rank.printed for rank in ranks)
    assert printed.count("error[no-gradient]") == 1
    assert f"subjects.py:{marked_line(Cut)}" in printed
    assert any("not used in producing the loss" in rank.error for rank in ranks)


def test_stop_comes_before_ddps_error_about_unused_parameters():
    for rank in succeed(guarded, Cut, {"action": "stop"}):
        assert only(rank.value).subjects == ENCODER


def test_an_action_ends_a_job_that_hangs_on_a_parameter_unused_on_one_rank():
    first, second = launch(guarded, CutOnRankOne, {"action": "stop"})
    assert "on rank 1" in second.printed
    assert f"subjects.py:{marked_line(CutOnRankOne)}" in second.printed
    assert "GradGuardError" in second.error
    assert first.error


class CutInTheLastOfTwoBatches(CutOnRankOne):
    """The accumulated gradients hide the cut, and rank 0 waits in its backward pass."""

    start = 1

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == self.start:
            raise LookupError("past the guard")


def test_the_guard_does_not_wait_for_a_rank_that_is_stuck_in_ddp():
    _, second = launch(guarded, CutInTheLastOfTwoBatches, {}, {"accumulate_grad_batches": 2})
    assert "past the guard" in second.error


class UnfrozenLate(Classifier):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2).requires_grad_(False)

    def on_train_start(self):
        self.spare.requires_grad_(True)


def test_no_crash_is_foretold_for_a_parameter_that_ddp_does_not_know():
    for rank in succeed(guarded, UnfrozenLate):
        assert [finding for finding in rank.value if finding.severity == "error"] == []


class RaisesOnNaN(NaNOnRankOne):
    def mix(self, hidden):
        torch.distributions.Normal(hidden, 1.0, validate_args=True)
        return hidden


def test_a_rank_that_crashes_alone_says_why():
    _, second = launch(guarded, RaisesOnNaN)
    assert "invalid values" in second.error
    assert "made the step raise, on rank 1" in second.printed
    assert f"subjects.py:{marked_line(NaNOnRankOne)}" in second.printed


class GivesUpAfterNaN(NaNOnRankOne):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 14:
            raise LookupError


def test_an_error_that_the_ranks_have_not_shared_yet_is_printed_before_a_crash():
    _, second = launch(guarded, GivesUpAfterNaN)
    assert "LookupError" in second.error
    assert "on rank 1 (step 12)" in second.printed
    assert f"subjects.py:{marked_line(NaNOnRankOne)}" in second.printed


class Fails(Check):
    def __init__(self, ranks):
        self.ranks = ranks

    def examine(self, window):
        if torch.distributed.get_rank() in self.ranks:
            raise ZeroDivisionError


@pytest.mark.parametrize(("part", "ranks"), [("check", [1]), ("check", [0, 1]), ("reading", [0])])
def test_a_failure_of_ours_on_some_ranks_costs_one_warning(part, ranks):
    settings = {"extra_checks": [Fails(ranks)] * (part == "check"), "action": "raise", "action_on": "warning"}
    outcomes = succeed(with_and_without, Noisy if part == "check" else Unlistable, settings, {})
    for rank in outcomes:
        finding = only(rank.value[0])
        assert finding.code == "check-failed"
        assert finding.message.endswith(f"on rank {ranks[0]}") == (len(ranks) == 1)
    assert "".join(rank.printed for rank in outcomes).count("warning[check-failed]") == 1


def resumed():
    before, after = GradGuard(), GradGuard()
    train(ForgottenEncoder, before, steps=60).save_checkpoint("saved.ckpt")
    trainer = train(ForgottenEncoder, after, checkpoint="saved.ckpt")
    return alerts(before), alerts(after), trainer.global_step


def test_a_resumed_job_keeps_its_findings_and_shows_them_again():
    ranks = succeed(resumed)
    for before, after, step in (rank.value for rank in ranks):
        assert (only(after), step) == (only(before), 90)
    assert ranks[0].printed.count("error[stale-weights]") == 2
