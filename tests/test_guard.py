import copy
import gc
import pickle
import weakref

import lightning as L
import pytest
import pytorch_lightning
import torch
from kit import (
    ENCODER,
    QUIET,
    Classifier,
    FlatEncoder,
    ForgottenEncoder,
    alerts,
    classification,
    fit,
    only,
    watch,
)
from torch import nn

from lightning_gradguard import (
    Check,
    ConstantLoss,
    GradCheck,
    GradGuard,
    GradGuardError,
    GradientHistograms,
    MissingGradients,
    StaleWeights,
)


def codes(callback):
    return sorted(finding.code for finding in callback.findings)


def with_two_faults():
    model = ForgottenEncoder()
    model.head.spare = nn.Parameter(torch.ones(2))
    return model


def test_healthy_training_has_no_findings():
    assert watch(GradGuard(), Classifier(), steps=400).findings == []


def test_two_unrelated_faults_are_two_findings():
    assert codes(watch(GradGuard(), with_two_faults())) == ["no-gradient", "stale-weights"]


def test_a_check_that_is_switched_off_says_nothing():
    assert codes(watch(GradGuard(stale_weights=False), with_two_faults())) == ["no-gradient"]


def test_a_configured_check_is_used_and_has_its_own_findings():
    check = StaleWeights(patience=5)
    guard = watch(GradGuard(stale_weights=check), ForgottenEncoder(), steps=12)
    assert only(check.findings) == only(guard.findings)


def test_checks_side_by_side_keep_their_own_findings_and_share_one_summary(capsys):
    checks = [ConstantLoss(), MissingGradients(), StaleWeights(), GradientHistograms()]
    fit(with_two_faults(), *checks)
    assert [codes(check) for check in checks] == [[], ["no-gradient"], ["stale-weights"], []]
    assert capsys.readouterr().err.count("GradGuard: ") == 1


def test_a_check_beside_the_guard_obeys_its_ignore():
    check = StaleWeights()
    fit(ForgottenEncoder(), check, GradGuard(stale_weights=False, ignore="*.bias"))
    assert only(check.findings).subjects == ENCODER[:1]


@pytest.mark.parametrize("kinds", [(StaleWeights, StaleWeights), (GradGuard, StaleWeights), (GradGuard, GradGuard)])
def test_the_same_check_twice_raises(kinds):
    with pytest.raises((ValueError, RuntimeError), match=kinds[1].__name__):
        fit(Classifier(), *(kind() for kind in kinds))


def test_a_guard_used_again_starts_afresh():
    guard = watch(GradGuard(), ForgottenEncoder())
    assert guard.findings
    assert watch(guard, Classifier()).findings == []


def test_a_resumed_run_shows_a_standing_fault_once_more(capsys):
    first, second = GradGuard(), GradGuard()
    fit(ForgottenEncoder(), first).save_checkpoint("run.ckpt")
    L.Trainer(**QUIET, max_steps=110, callbacks=[second]).fit(
        ForgottenEncoder(), classification(), ckpt_path="run.ckpt"
    )
    assert only(second.findings) == only(first.findings)
    assert capsys.readouterr().err.count("error[stale-weights]") == 2


def test_the_trainer_of_the_other_package_works_too():
    class Model(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 3)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam([self.layer.weight])

    guard = GradGuard()
    pytorch_lightning.Trainer(**QUIET, max_steps=60, callbacks=guard).fit(Model(), classification())
    assert only(alerts(guard)).subjects == ("layer.bias",)


def test_a_used_guard_can_be_pickled_and_copied():
    guard = watch(GradGuard(), ForgottenEncoder())
    assert only(pickle.loads(pickle.dumps(guard)).findings) == only(copy.deepcopy(guard).findings)


def test_stop_ends_training_at_the_finding():
    guard = GradGuard(action="stop")
    assert fit(ForgottenEncoder(), guard, steps=200).global_step == only(guard.findings).step + 1 < 200


def test_raise_gives_an_error_that_has_the_findings_and_pickles(capsys):
    guard = GradGuard(action="raise")
    with pytest.raises(GradGuardError, match="stale-weights") as caught:
        fit(ForgottenEncoder(), guard)
    twin = pickle.loads(pickle.dumps(caught.value))
    assert only(twin.findings) == only(guard.findings)
    assert str(twin) == str(caught.value)
    assert capsys.readouterr().err.count("GradGuard: 1 error") == 1


@pytest.mark.parametrize(("action_on", "stops"), [("error", False), ("warning", True)])
def test_a_warning_triggers_the_action_only_on_request(action_on, stops):
    guard = GradGuard(action="stop", action_on=action_on)
    trainer = fit(FlatEncoder(), guard, steps=80)
    assert only(guard.findings).severity == "warning"
    assert (trainer.global_step < 80) == stops


def test_a_check_that_raises_is_switched_off_with_one_warning_and_the_rest_goes_on():
    def explode(self, _):
        raise KeyError("my own bug")

    guard = GradGuard(extra_checks=[type("Faulty", (Check,), {"examine": explode})()])
    assert fit(ForgottenEncoder(), guard).global_step == 60
    assert codes(guard) == ["check-failed", "stale-weights"]
    assert "in explode" in str(guard.findings[0])


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((kind, "every_n_steps", value) for kind in (GradGuard, GradientHistograms, GradCheck) for value in (0, -1)),
        *((kind, "patience", 0) for kind in (ConstantLoss, MissingGradients, StaleWeights)),
        (GradGuard, "every_n_steps", 1.5),
        (GradGuard, "every_n_steps", True),
        (GradGuard, "action", "abort"),
        (GradGuard, "action_on", "info"),
        (GradGuard, "ignore", "no-gradients"),
        (GradGuard, "ignore", ["stale:encoder"]),
        (GradGuard, "ignore", "no-gradient:"),
        (GradGuard, "ignore", ""),
        (GradGuard, "ignore", [0.1]),
        (GradGuard, "stale_weights", "yes"),
        (GradGuard, "extra_checks", [object]),
        (ConstantLoss, "monitor", 3),
    ],
)
def test_a_bad_setting_raises_at_once_and_is_named(kind, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        kind(**{name: value})


def test_a_misspelt_code_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean `stale-weights`"):
        GradGuard(ignore="stale-weight")


class BuiltLate(Classifier):
    def configure_model(self):
        self.encoder.add_module("late", nn.Linear(16, 16))


def test_a_module_name_that_matches_nothing_raises_before_the_first_step_with_a_suggestion():
    model = BuiltLate()
    with pytest.raises(ValueError, match=r"did you mean `encoder\.late`"):
        fit(model, GradGuard(gradcheck=GradCheck(modules=["encoder.lat"])))
    assert model.head.weight.grad is None


def test_a_bare_string_names_one_module_even_one_built_in_configure_model():
    guard = watch(GradGuard(gradcheck=GradCheck(modules="encoder.late")), BuiltLate(), steps=25)
    assert only(guard.probes).subject == "encoder.late"


def test_raise_also_fires_for_a_finding_of_the_last_window():
    guard = GradGuard(action="raise", action_on="warning")

    class Model(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss - loss.detach() + 0.5

    with pytest.raises(GradGuardError):
        fit(Model(), guard, steps=55)


def test_a_guard_kept_for_its_findings_does_not_keep_the_model():
    guard, model = GradGuard(), ForgottenEncoder()
    fit(model, guard)
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert guard.findings
    assert weight() is None


def test_a_used_guard_pickles_without_the_model():
    guard = GradGuard()
    fit(ForgottenEncoder(), guard)
    assert b"torch._utils" not in pickle.dumps(guard)
