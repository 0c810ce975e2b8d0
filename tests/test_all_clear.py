""" "Passed" means that a check had its evidence and judged it."""

from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch
from kit import (
    QUIET,
    Classifier,
    ForgottenEncoder,
    ManualClassifier,
    alerts,
    classification,
    fit,
    marked_line,
    only,
    watch,
)

from lightning_gradguard import GradGuard, GradGuardError
from lightning_gradguard.engine.failures import Failures
from lightning_gradguard.engine.judging import Judge
from lightning_gradguard.engine.options import Requests
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.engine.running_rule import RunningRule
from lightning_gradguard.evidence.epochs import EpochChange
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.numerics import FROZEN, NO_GRADIENT
from lightning_gradguard.guard import CHECKS

every_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@pytest.fixture(scope="module")
def healthy():
    """All that the rules were given in a run that each check passes."""
    given, judge = [], Judge.judge

    def record(self, evidence, final=False):
        given.append(evidence)
        return judge(self, evidence, final)

    L.seed_everything(0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Judge, "judge", record)
        fit(ManualClassifier(), GradGuard(), steps=150)
    return given


def outcome(check, given, unavailable=()):
    failures = Failures(torch.device("cpu"))
    judge = Judge([check()], Planner(1, True, Requests()), failures)
    judge.missing.update(dict.fromkeys(unavailable, "it cannot be read"))
    for evidence in given:
        judge.judge(evidence)
    assert failures.failed == {}
    return only(judge.statuses([], {}, ())).outcome


def rules_of(check):
    return [RunningRule(*named) for named in check()._rules().items()]


def without(kinds, given):
    return [{kind: record for kind, record in evidence.items() if kind not in kinds} for evidence in given]


@every_check
def test_a_check_passes_with_its_evidence_and_not_without(check, healthy):
    assert outcome(check, healthy) == "passed"
    needed = {kind for rule in rules_of(check) for kind in rule.needs} - {Model}
    assert outcome(check, without(needed, healthy)) != "passed"


@every_check
def test_nor_when_one_of_its_rules_lacks_one_kind(check, healthy):
    regular = {kind for evidence in healthy for kind in evidence} - {Model, EpochChange}  # one epoch resets nothing
    for kind in {kind for rule in rules_of(check) for kind in rule.required}:
        assert outcome(check, healthy, unavailable=[kind]) == "skipped", kind
        if kind in regular:
            assert outcome(check, without({kind}, healthy)) != "passed", kind


@pytest.mark.parametrize("nothing", [NO_GRADIENT, FROZEN])
@pytest.mark.parametrize("check", [c for c in CHECKS if any(Gradients in rule.needs for rule in rules_of(c))])
def test_nor_when_no_parameter_had_a_gradient(check, nothing, healthy):
    def emptied(record):
        return replace(record, norms=np.full_like(record.norms, nothing)) if type(record) is Gradients else record

    assert outcome(check, [{kind: emptied(r) for kind, r in evidence.items()} for evidence in healthy]) != "passed"


def test_a_check_says_what_ignore_took_from_it(capsys):
    fit(ForgottenEncoder(), GradGuard(ignore="encoder"), steps=40)
    assert "passed: StaleWeights (apart from the ignored stale-weights)" in capsys.readouterr().err


class InputsNeedGradient(Classifier):
    def forward(self, x):
        return super().forward(x.requires_grad_())


def test_a_model_that_is_frozen_altogether_is_an_error():
    with pytest.raises(GradGuardError, match="every parameter is frozen") as caught:
        fit(InputsNeedGradient().requires_grad_(False), GradGuard(action="raise"))
    assert "Adam" in only(caught.value.findings).location.source


def test_the_line_that_freezes_it_is_blamed():
    class Model(InputsNeedGradient):
        def setup(self, stage):
            for name, weight in self.named_parameters():
                weight.requires_grad = "lora" in name  # here

    assert only(alerts(watch(GradGuard(), Model(), steps=5))).location.line == marked_line(Model)


def test_a_loss_that_gives_every_weight_a_zero_gradient_is_an_error():
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) * 0

    with pytest.raises(GradGuardError, match="zero-gradient"):
        fit(Model(), GradGuard(action="raise"))


def test_a_frozen_model_is_no_fault_if_a_tensor_outside_it_is_optimized():
    offset = torch.zeros(8, requires_grad=True)

    class Model(Classifier):
        def forward(self, x):
            return super().forward(x + offset)

        def configure_optimizers(self):
            return torch.optim.Adam([offset], lr=0.1)

    assert alerts(watch(GradGuard(), Model().requires_grad_(False), steps=10)) == []


class ReturnsNothing(Classifier):
    def training_step(self, batch, batch_idx):
        self.loss(batch)


class NoBackward(ManualClassifier):
    def training_step(self, batch, batch_idx):
        self.optimizers().step()
        return self.loss(batch)


class FillsBuffer(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if self.current_epoch >= 2 else None


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
class TestWithoutBackward:
    @pytest.mark.parametrize("kind", [ReturnsNothing, NoBackward])
    def test_a_step_that_cannot_train_is_an_error(self, kind):
        assert fit(kind(), GradGuard(action="stop", constant_loss=False), steps=70).global_step == 50

    @pytest.mark.parametrize(("epochs", "verdict"), [(2, ("error", None)), (3, ("warning", 69)), (6, ("info", 69))])
    def test_one_that_can_is_an_error_only_if_it_never_does(self, epochs, verdict):
        guard = GradGuard()
        L.Trainer(**QUIET, callbacks=[guard], max_epochs=epochs).fit(FillsBuffer(), classification())
        assert [(finding.severity, finding.resolved_step) for finding in guard.findings] == [verdict]
