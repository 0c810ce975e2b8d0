"""Why a loss does not fall is found under each way of training, or the check says that it did not look."""

import pytest
import torch
from checks import test_initial_scale as scale
from checks import test_learning_rate as rate
from checks import test_loss_inputs as inputs
from checks import test_target_leak as leak
from distributed.pair import succeed, train
from kit import Classifier, alerts, fit, only, with_loss, with_scaler

from lightning_gradguard import GradGuard


class Tokens(leak.Language):
    def __init__(self):
        super().__init__(leak.not_shifted)

    def training_step(self, batch, batch_idx):
        return self.objective(self, (batch[0].abs() * 50).long() % 12)


FAULTS = [
    ("loss-input", "LossInputs", lambda: with_loss(inputs.softmax_twice)),
    ("loss-input", "LossInputs", lambda: with_loss(inputs.masks_of_255_into_dice)),
    ("loss-broadcast", "LossInputs", lambda: with_loss(inputs.column_against_row)),
    ("output-range", "LossInputs", lambda: with_loss(inputs.sigmoid_for_standardised_targets)),
    ("target-leak", "LossInputs", Tokens),
    ("rising-loss", "LearningRate", lambda: with_loss(rate.negated_error)),
    ("bad-init", "InitialScale", scale.Constant),
    ("bad-init", "InitialScale", scale.UnitNormal),
    ("input-scale", "InitialScale", lambda: scale.fed(lambda x: 128 + 40 * x, Classifier)),
]
every_fault = pytest.mark.parametrize(("code", "check", "model"), FAULTS, ids=[each[0] for each in FAULTS])
SETUPS = {
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "bfloat16": lambda: {"precision": "bf16-mixed"},
    "loss scaling": lambda: with_scaler(init_scale=64.0),
}


def guard():
    return GradGuard(gradcheck=False, batch_mixing=False, missing_gradients=False)


@every_fault
@pytest.mark.parametrize("setup", SETUPS)
def test_found_with_its_line(code, check, model, setup):
    fit(model(), watching := guard(), steps=30, **SETUPS[setup]())
    assert (only(alerts(watching)).code, only(alerts(watching)).location is not None) == (code, True)


@every_fault
def test_found_or_not_passed_when_compiled(code, check, model):
    torch.compiler.reset()
    fit(torch.compile(model(), backend="aot_eager"), watching := guard(), steps=12)
    status = only([each for each in watching._engine.statuses() if each.check == check])
    assert code in status.detail if status.outcome == "found" else "compiled" in status.detail, status


def on_each_rank():
    found = []
    for _, _, model in FAULTS:
        train(model, watching := guard(), steps=12, strategy="ddp_find_unused_parameters_true")
        found += [(each.code, each.location is not None, "rank" in each.message) for each in alerts(watching)]
    return found


def test_found_once_under_ddp():
    assert [outcome.value for outcome in succeed(on_each_rank)] == [[(code, True, False) for code, _, _ in FAULTS]] * 2
