"""Saving and resuming: our state is kept, and is never the reason why a checkpoint does not load."""

import enum
import warnings
from collections import defaultdict, deque
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from kit import (
    QUIET,
    Classifier,
    ForgottenEncoder,
    ManualClassifier,
    StopAfter,
    alerts,
    classification,
    fingerprint,
    fit,
    only,
)

from lightning_gradguard import Check, GradGuard, GradGuardError, MissingGradients, Symptom
from lightning_gradguard.engine import saved_state
from lightning_gradguard.engine.rule import Rule, setting
from lightning_gradguard.evidence.gradients import Gradients


def save(module, *callbacks, steps=60):
    fit(module, *callbacks, steps=steps).save_checkpoint("saved.ckpt")
    return torch.load("saved.ckpt", weights_only=True)


def resume(module, *callbacks, steps=30, path="saved.ckpt", **arguments):
    trainer = L.Trainer(**{**QUIET, "max_epochs": -1, **arguments}, callbacks=[*callbacks, StopAfter(steps)])
    trainer.fit(module, classification(), ckpt_path=path)
    return trainer


def types_in(value):
    children = [*value, *value.values()] if type(value) is dict else value if type(value) is list else []
    return {type(value)}.union(*map(types_in, children))


def test_the_state_is_plain_data_with_a_format():
    state = save(ForgottenEncoder(), GradGuard(), steps=210)["callbacks"]["GradGuard"]
    assert state["format"] == 2
    assert types_in(state) <= {dict, list, str, int, float, bool, type(None)}


def test_a_run_that_is_too_short_to_see_a_fault_again_shows_it_and_does_not_act(capsys):
    before, after = GradGuard(), GradGuard(action="raise")
    save(ForgottenEncoder(), before, steps=40)
    capsys.readouterr()
    resume(ForgottenEncoder(), after, steps=5)
    assert only(alerts(after)) == only(alerts(before))
    printed = capsys.readouterr().err
    assert printed.count("error[stale-weights]") == printed.count("neither seen again nor resolved") == 1


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


class CutOnAnotherLine(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


class Constant(Classifier):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss - loss.detach() + 2


class Uncleared(ManualClassifier):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Root(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).sqrt())


class Overwritten(Classifier):
    def on_train_batch_start(self, *_):
        self.bias = self.head.bias.detach().clone()

    def on_train_batch_end(self, *_):
        self.head.bias.data.copy_(self.bias)


@pytest.mark.parametrize(
    ("broken", "still_broken", "repaired"),
    [
        (Cut, CutOnAnotherLine, Classifier),
        (Constant, Constant, Classifier),
        (Uncleared, Uncleared, ManualClassifier),
        (Root, Root, Classifier),
        (Overwritten, Overwritten, Classifier),
    ],
)
def test_after_a_resume_only_a_fault_that_is_still_there_triggers_the_action(broken, still_broken, repaired, capsys):
    first = GradGuard(action="stop", action_on="warning")
    save(broken(), first, steps=100)
    capsys.readouterr()
    guard = GradGuard(action="raise", action_on="warning")
    with pytest.raises(GradGuardError) as caught:
        resume(still_broken(), guard, steps=100)
    assert only(caught.value.findings) == only(alerts(guard))
    assert capsys.readouterr().err.count(f"[{only(alerts(first)).code}]:") == 1
    resume(repaired(), guard, steps=60)
    assert only(alerts(guard)).resolved_step is not None


def test_a_resumed_run_that_has_no_step_left_keeps_its_findings():
    before, after = GradGuard(), GradGuard()
    save(ForgottenEncoder(), before)
    resume(ForgottenEncoder(), after, max_steps=60)
    assert (only(after.findings), after.probes) == (only(before.findings), before.probes)


def test_a_finding_is_resolved_when_the_resumed_code_is_fixed():
    guard = GradGuard()
    save(Cut(), GradGuard())
    resume(Classifier(), guard)
    assert only(alerts(guard)).resolved_step == 60


def test_evidence_adds_up_across_a_resume():
    class Spare(Classifier):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Linear(2, 2)

    before, after = MissingGradients(patience=80), MissingGradients(patience=80)
    save(Spare(), before)
    resume(Spare(), after, steps=30)
    assert (alerts(before), only(alerts(after)).subjects) == ([], ("spare.weight", "spare.bias"))


def test_a_symptom_that_was_waiting_for_its_cause_survives():
    class SaysOnce(Check):
        def examine(self, window):
            if window.step == 19:
                yield Symptom(code="once", severity="warning", message="said once", follows="*")

    saver = L.pytorch.callbacks.ModelCheckpoint(".", "saved", every_n_train_steps=25)
    fit(Classifier(), GradGuard(extra_checks=[SaysOnce()]), saver, steps=26, enable_checkpointing=True)
    guard = GradGuard(extra_checks=[SaysOnce()])
    resume(Classifier(), guard)
    assert only(alerts(guard)).code == "once"


def test_resumed_training_is_bit_identical():
    def train(guarded):
        L.seed_everything(0, verbose=False)
        save(Classifier(), *[GradGuard()] * guarded)
        return fingerprint(resume(Classifier(), *[GradGuard()] * guarded))

    assert train(True) == train(False)


def test_a_checkpoint_loads_where_the_package_is_not_installed(run_script):
    save(ForgottenEncoder(), GradGuard())
    script = """
import sys
sys.modules["lightning_gradguard"] = None
from kit import *
L.fabric.utilities.registry.entry_points = lambda group: []
ForgottenEncoder.load_from_checkpoint("saved.ckpt")
trainer = L.Trainer(**QUIET, max_steps=65)
trainer.fit(ForgottenEncoder(), classification(), ckpt_path="saved.ckpt")
print(trainer.global_step)
"""
    Path("resume.py").write_text(script)
    result = run_script("resume.py", path=[Path(__file__).parent])
    assert result.stdout.split()[-1:] == ["65"], result.stderr


def test_a_checkpoint_saved_without_the_guard_resumes_with_it():
    guard = GradGuard()
    save(ForgottenEncoder())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resume(ForgottenEncoder(), guard, steps=60)
    assert only(alerts(guard)).step >= 60
    assert [warning for warning in caught if "GradGuard" in str(warning.message)] == []


def with_wrong_value(state):
    state["contents"]["diagnosis"]["cases"][0]["finding"]["step"] = "late"
    return state


def with_unknown_memory(state):
    state["contents"]["rules"]["StaleWeights.NoUpdate"] = {"from": "another release"}
    return saved_state.seal(state["contents"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: {**state, "format": 3},
        lambda state: {"format": 1},
        lambda state: "text",
        lambda state: {**state, "contents": torch.ones(3)},
        with_wrong_value,
        with_unknown_memory,
    ],
)
def test_unknown_or_damaged_state_gives_one_warning_and_a_fresh_start(damage):
    checkpoint, guard = save(ForgottenEncoder(), GradGuard()), GradGuard()
    checkpoint["callbacks"]["GradGuard"] = damage(checkpoint["callbacks"]["GradGuard"])
    torch.save(checkpoint, "saved.ckpt")
    with pytest.warns(UserWarning, match="starts afresh") as caught:
        trainer = resume(ForgottenEncoder(), guard, steps=60)
    only([warning for warning in caught if "afresh" in str(warning.message)])
    assert trainer.global_step == 120
    assert (only(guard.findings).code, guard.findings[0].step >= 60) == ("stale-weights", True)


class Colour(str, enum.Enum):
    RED = "red"


class Remembering(Rule):
    code, needs = "remembered", Gradients
    given: object = setting(None)
    value: object = None

    def judge(self, gradients):
        if self.given is None:
            yield self.info(repr(self.value))
        self.value = self.given


class Remembers(Check):
    rules = (Remembering,)

    def __init__(self, given=None):
        self.given = given


def test_what_a_rule_remembers_is_made_plain():
    save(Classifier(), Remembers([np.float64(1), np.arange(2), deque([3]), defaultdict(int, a=4), Colour.RED]), steps=3)
    check = Remembers()
    resume(Classifier(), check, steps=1)
    assert only(check.findings).message == repr([1.0, [0, 1], [3], {"a": 4}, "red"])


def test_what_cannot_be_made_plain_costs_a_warning_and_not_the_checkpoint():
    check = Remembers(lambda: None)
    assert save(Classifier(), check, steps=3)["global_step"] == 3
    assert only(check.findings).code == "check-failed"
