"""Strategies that keep their gradients to themselves."""

import lightning as L
import pytest
from kit import Classifier, alerts, fit, only
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_gradguard import GradGuard


class HidesGradients(L.Callback):
    def on_after_backward(self, trainer, module):
        module.zero_grad()


def stand_in(name):
    """The real strategies need hardware; they are known by the names of their classes."""
    return type("Derived", (type(name, (SingleDeviceStrategy,), {}),), {})()


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "XLAStrategy"])
def test_it_is_said_once_and_healthy_training_gets_nothing_else(name, capsys):
    guard = GradGuard()
    fit(Classifier(), guard, strategy=stand_in(name))
    finding = only(guard.findings)
    assert (finding.code, finding.severity) == ("check-skipped", "info")
    printed = capsys.readouterr().err
    assert printed.count("[check-skipped]") == 1
    assert "skipped" in only([line for line in printed.splitlines() if "MissingGradients" in line])
    assert [line for line in printed.splitlines() if "passed" in line] == ["  passed: ConstantLoss"]


def test_a_loss_that_turns_nan_is_an_error():
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) * (float("nan") if self.global_step >= 3 else 1)

    guard = GradGuard()
    fit(Model(), guard, strategy=stand_in("DeepSpeedStrategy"), steps=30)
    assert (only(alerts(guard)).code, only(alerts(guard)).severity) == ("non-finite", "error")


def test_the_loss_is_still_judged_and_absent_gradients_are_not():
    guard = GradGuard()
    fit(Classifier(), HidesGradients(), guard, strategy=stand_in("DeepSpeedStrategy"), steps=500)
    assert only(alerts(guard)).code == "constant-loss"
