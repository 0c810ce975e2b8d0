"""Entering and leaving `watch`."""

import gc
import json
import pickle
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from kit import alerts, classification, events, only
from loop.subjects import Net, usual
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from lightning_gradguard import GradGuard, GradGuardError, MissingGradients
from lightning_gradguard.dashboard.records import REPORT_TAG
from lightning_gradguard.hosts.loop.words import IN_A_LOOP


def installed(model):
    classes = nn.Module, torch.Tensor, torch.amp.GradScaler, dataloader.DataLoader, dataloader._BaseDataLoaderIter
    hooks = [(each._backward_hooks, each._post_accumulate_grad_hooks) for each in model.parameters()]
    return (
        [dict(vars(kind)) for kind in (*classes, torch.optim.Optimizer)],
        [*optimizers._global_optimizer_pre_hooks, *optimizers._global_optimizer_post_hooks],
        (sys.gettrace(), sys.getprofile(), torch.overrides._get_current_function_mode_stack()),
        [hook for pair in hooks for table in pair for hook in table or ()],
        [sorted(vars(module)) for module in model.modules()],
    )


class Fails(Net):
    def __init__(self, call, error):
        super().__init__(cut=True)
        self.failure = [0, call, error]

    def forward(self, x):
        self.failure[0] += 1
        if self.failure[0] == self.failure[1]:
            raise self.failure[2]
        return super().forward(x)


@pytest.mark.parametrize(("error", "ending"), [(ZeroDivisionError, "crashed"), (KeyboardInterrupt, "interrupted")])
@pytest.mark.parametrize("call", [1, 2, 3, 4, 20])
def test_an_exception_passes_through_and_leaves_nothing_behind(call, error, ending):
    usual(Net(), epochs=1)  # torch imports and patches some things on first use
    model = Fails(call, error)
    before = installed(model)
    with pytest.raises(error), GradGuard().watch(model, log_dir="logs"):
        usual(model)
    assert installed(model) == before
    assert json.loads(Path("logs/gradguard.json").read_text())["ending"] == ending


def test_the_folder_gets_the_report_the_histograms_and_the_tab():
    with GradGuard().watch(model := Net(cut=True), log_dir=Path("runs", "first")) as guard:
        usual(model)
    report, tags = json.loads(Path("runs/first/gradguard.json").read_text()), events("runs/first").Tags()
    assert (report["ending"], only(report["findings"])["message"]) == ("finished", only(guard.findings).message)
    assert "gradguard/gradients/head.weight" in tags["histograms"]
    assert {"gradguard/report/text_summary", REPORT_TAG} <= set(tags["tensors"])
    assert "passed" in [probe.verdict for probe in guard.probes]


def test_without_a_folder_nothing_is_written_and_the_guard_keeps_no_model():
    with MissingGradients().watch(model := Net(cut=True)) as check:
        usual(model)
    held, model = weakref.ref(model), None
    gc.collect()
    assert (list(Path().iterdir()), held()) == ([], None)
    assert str(pickle.loads(pickle.dumps(check)).summary()) == str(check.summary())
    assert only(check.findings).code == "no-gradient"


def test_stop_leaves_the_block_and_raise_raises():
    with GradGuard(action="stop").watch(model := Net(cut=True)) as guard:
        usual(model)
        pytest.fail("the loop ran to its end")
    assert (guard.summary().ending, guard.summary().batches < 10) == ("stopped", True)
    with pytest.raises(GradGuardError, match="no-gradient"), GradGuard(action="raise").watch(model):
        usual(model)


def test_each_block_starts_afresh():
    guard = GradGuard()
    for cut in (True, False):
        with guard.watch(model := Net(cut)):
            usual(model, epochs=1)
        assert len(alerts(guard)) == cut


def test_other_models_and_threads_are_not_taken_for_the_watched_one():
    other = threading.Thread(target=usual, args=[Net(cut=True)])
    with GradGuard().watch(model := Net()) as guard:
        other.start()
        usual(Net(cut=True))
        usual(model)
        other.join()
        usual(Net(cut=True))
    assert (alerts(guard), guard.summary().batches) == ([], 120)
    assert "240 backward passes did not reach the watched model" in str(guard.summary())


def test_a_block_in_which_nothing_trains_says_so(capsys):
    with GradGuard().watch(Net()) as guard:
        usual(Net(), epochs=1)
    assert "GradGuard: no training of this model was seen" in capsys.readouterr().err
    assert "no training" in str(guard.summary())


def test_batches_that_were_not_seen_are_not_judged():
    x, y = classification().dataset.tensors
    optimizer = torch.optim.Adam((model := Net()).parameters())
    with GradGuard().watch(model) as guard:
        for _ in range(70):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert "TrainingData: skipped (the batches were not seen" in str(guard.summary())


@pytest.mark.parametrize(
    ("arguments", "name"), [((Net,), "model"), (([],), "model"), (([Net(), 3],), "model"), ((Net(), 3), "log_dir")]
)
def test_a_wrong_argument_is_named(arguments, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        GradGuard().watch(*arguments)


def test_blocks_do_not_nest():
    with GradGuard().watch(Net()), pytest.raises(ValueError, match="list or dict"), GradGuard().watch(Net()):
        pass


def test_each_rewording_is_of_words_that_a_rule_uses():
    checks = Path(sys.modules[GradGuard.__module__].__file__).with_name("checks")
    source = "".join(file.read_text(encoding="utf-8") for file in checks.rglob("*.py"))
    assert [words for words in IN_A_LOOP if words not in source] == []
