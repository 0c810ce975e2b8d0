"""`GRADGUARD=1` beside what a Trainer has already."""

import pytest
from kit import ForgottenEncoder, alerts, classification, fit, only

from lightning_gradguard import GradGuard, StaleWeights
from lightning_gradguard.testing import assert_trains


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("GRADGUARD", "1")


def guards(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, GradGuard)]


def test_a_trainer_gets_one_guard_however_often_it_fits(capsys):
    trainer = fit(model := ForgottenEncoder(), steps=40)
    trainer.fit(model, classification())
    assert only(alerts(only(guards(trainer)))).code == "stale-weights"


@pytest.mark.parametrize("from_the_module", [False, True])
def test_a_guard_of_the_users_stays_the_only_one(from_the_module):
    model, guard = ForgottenEncoder(), GradGuard(ignore="encoder")
    if from_the_module:
        model.configure_callbacks = lambda: guard
    assert guards(fit(model, *[guard] * (not from_the_module))) == [guard]
    assert (guard.summary().batches, alerts(guard)) == (60, [])


def test_a_check_of_the_users_keeps_its_settings_and_the_rest_is_added(capsys):
    trainer = fit(ForgottenEncoder(), check := StaleWeights(patience=10))
    assert only(alerts(check)).step < 29
    assert alerts(only(guards(trainer))) == alerts(check)
    assert capsys.readouterr().err.count("GradGuard: ") == 1


def test_assert_trains_is_not_disturbed():
    with pytest.raises(AssertionError, match="stale-weights"):
        assert_trains(ForgottenEncoder(), classification(), steps=40)


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("GRADGUARD", "raise")
    with pytest.raises(ValueError, match="GRADGUARD must be 1 or 0, not 'raise'"):
        fit(ForgottenEncoder())
