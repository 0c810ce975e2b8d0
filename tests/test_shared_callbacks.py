"""Several of our callbacks on one Trainer, and one of them on several."""

import copy

import lightning as L
import pytest
import torch
from kit import QUIET, Classifier, alerts, classification, fit, only, watch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gradguard import Check, GradGuard, MissingGradients, NonFinite, Symptom


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


def with_own(hook):
    class Hooked(Check):
        codes, calls = ("seen",), 0

        def examine(self, window):
            yield Symptom(code="seen", severity="info", message="it has looked")

    def count(self, *_, **__):
        self.calls += 1

    setattr(Hooked, hook, count)
    return Hooked()


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("others", [(), (GradGuard,), (MissingGradients,)])
def test_a_check_with_a_hook_of_its_own_silences_nobody(hook, others, capsys):
    check, others = with_own(hook), [kind() for kind in others]
    fit(Cut(), check, *others, steps=5)
    assert (check.calls, only(check.findings).code) == (1 if hook == "setup" else 5, "seen")
    assert [only(alerts(other)).code for other in others] == ["no-gradient"] * len(others)
    assert capsys.readouterr().err.count("GradGuard: ") == 1


def test_the_order_of_the_checks_may_change_at_a_resume():
    fit(Cut(), NonFinite(), MissingGradients(), steps=5).save_checkpoint("run.ckpt")
    check = MissingGradients()
    L.Trainer(**QUIET, max_steps=6, callbacks=[check, NonFinite()]).fit(Cut(), classification(), ckpt_path="run.ckpt")
    assert only(check.findings).step == 4


def test_a_healthy_copy_does_not_hide_the_fault_of_another():
    guard = GradGuard()
    first = watch(copy.deepcopy(guard), Cut(), steps=5)
    second = watch(copy.deepcopy(guard), Classifier(), steps=5)
    assert (only(first.findings).code, second.findings) == ("no-gradient", [])
    assert only(guard.findings).notes[-1] == "this is in a fit of `Cut`"
    assert watch(guard, Classifier(), steps=5).findings == []


@pytest.mark.parametrize(("outer", "inner"), [(Cut, Classifier), (Classifier, Cut)])
def test_a_fit_inside_another_may_share_its_guard(outer, inner, capsys):
    guard = GradGuard()
    nested = LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == 1 and fit(inner(), guard, steps=5))
    fit(outer(), guard, nested, steps=7)
    assert only(guard.findings).notes[-1] == "this is in a fit of `Cut`"
    assert " after 7 batches" in capsys.readouterr().err


def test_a_checkpoint_gets_the_state_of_its_own_trainer():
    guard = GradGuard()
    trainers = [fit(kind(), guard, steps=5) for kind in (Classifier, Cut)]
    for count, trainer in enumerate(trainers):
        trainer.save_checkpoint("run.ckpt")
        state = torch.load("run.ckpt", weights_only=True)["callbacks"]["GradGuard"]
        assert len(state["contents"]["diagnosis"]["cases"]) == count
