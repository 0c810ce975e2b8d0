from pathlib import Path
from typing import get_args

import digits
import fine_tune
import own_check
import plain_loop
import pytest
import wrong_backward
from kit import alerts, events, only

from lightning_gradguard import GradGuard, GradGuardError

STRICT = Path(__file__).parents[1] / "configs" / "strict.yaml"
DIAGNOSES = {
    "shuffled_labels": ("constant-loss", set()),
    "detached_features": ("no-gradient", {"encoder"}),
    "forgotten_head": ("stale-weights", {"head"}),
    "wrong_backward": ("wrong-gradient", {"encoder"}),
}

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


def train(*arguments):
    quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    trainer = digits.main(["fit", *quiet, *arguments]).trainer
    return trainer, only([callback for callback in trainer.callbacks if isinstance(callback, GradGuard)])


def test_the_healthy_model_learns_without_a_warning():
    trainer, guard = train()
    assert alerts(guard) == []
    assert trainer.callback_metrics["val_accuracy"] > 0.93
    assert [(probe.subject, probe.verdict) for probe in guard.probes] == [("encoder", "passed")]
    assert any(tag.endswith("head.weight") for tag in events(trainer.log_dir).Tags()["histograms"])


@pytest.mark.parametrize("bug", get_args(digits.Bug))
def test_each_planted_bug_gives_one_finding(bug):
    code, modules = DIAGNOSES[bug]
    _, guard = train(f"--model.bug={bug}", "--trainer.max_epochs=5")
    finding = only(alerts(guard))
    assert finding.code == code
    assert {subject.split(".")[0] for subject in finding.subjects} == modules


def test_the_strict_config_replaces_the_examples_own_guard():
    with pytest.raises(GradGuardError) as raised:
        train(f"--config={STRICT}", "--model.bug=forgotten_head")
    assert only(raised.value.findings).code == "stale-weights"


def test_the_script_prints_its_finding_once(run_script):
    process = run_script(digits.__file__, "fit", "--model.bug=forgotten_head", "--trainer.max_epochs=1")
    assert process.returncode == 0, process.stderr
    assert (process.stdout + process.stderr).count("error[stale-weights]") == 1


def test_the_wrong_backward_is_found_at_its_line():
    finding = only(alerts(wrong_backward.main()))
    assert finding.code == "wrong-gradient"
    assert finding.location.source.startswith("def backward")


def test_the_own_check_reports_through_the_guard():
    finding = only(alerts(own_check.main()))
    assert (finding.code, finding.message) == (
        "large-update",
        "one step changes 2 parameters of `layer` by more than 10%",
    )


def test_the_plain_loop_explains_and_probes(capsys):
    plain_loop.main()
    printed, watched = capsys.readouterr()
    for text in (printed, watched):
        assert "4 parameters of `encoder` get no gradient" in text
        assert "`sample()` passes no gradient" in text
    assert "passed" in printed


@pytest.mark.parametrize("bug", [False, True])
def test_fine_tuning_a_pretrained_model(bug):
    try:
        found = alerts(fine_tune.main(["--bug"] * bug))
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    assert [(finding.code, finding.location.source) for finding in found] == [("no-gradient", "@torch.no_grad()")] * bug
