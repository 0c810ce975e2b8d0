"""What release 0.1.0 has stored still opens, and what is pickled now names no private class."""

import copy
import importlib
import pickle
import pickletools
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import lightning as L
import pytest
import torch
from fixtures.subjects import ManyFaults
from kit import ENCODER, QUIET, Classifier, ForgottenEncoder, StopAfter, alerts, classification, fit, only

import lightning_gradguard
from lightning_gradguard import GradGuard, StaleWeights

FIXTURES = Path(__file__).parent / "fixtures"
FAULTS = ["wrong-gradient", "detached-loss-term", "no-gradient", "uncleared-gradient"]
HOMES = {
    "TrainingData": "checks.training_data",
    "Evaluation": "checks.evaluation",
    "WeightIntegrity": "checks.weight_integrity",
    "InitialScale": "checks.initial_scale",
    "LearningRate": "checks.learning_rate",
    "LossInputs": "checks.loss_inputs",
    "BatchMixing": "checks.batch_mixing",
    "Check": "checks.base",
    "ConstantLoss": "checks.constant_loss",
    "Finding": "findings",
    "GradCheck": "checks.gradcheck",
    "GradGuard": "guard",
    "GradGuardError": "findings",
    "GradientHistograms": "checks.histograms",
    "GradientScale": "checks.gradient_scale",
    "Location": "findings",
    "MissingGradients": "checks.missing_gradients",
    "NonFinite": "checks.non_finite",
    "ProbeResult": "findings",
    "Recovery": "signals",
    "StaleWeights": "checks.stale_weights",
    "Symptom": "signals",
    "UnclearedGradients": "checks.uncleared_gradients",
    "Window": "observe.observations",
    "explain": "plain_loop",
    "probe": "probing.api",
}


def resume(module, name, steps):
    guard = GradGuard()
    trainer = L.Trainer(**QUIET, max_epochs=-1, callbacks=[guard, StopAfter(steps)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, classification(), ckpt_path=FIXTURES / name)
    assert [warning for warning in caught if "GradGuard" in str(warning.message)] == []
    return guard


def texts_in(pickled):
    return [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]


def stored_guards():
    return pickle.loads((FIXTURES / "format_1_guards.pkl").read_bytes())


def test_a_checkpoint_of_format_1_resumes(capsys):
    finding = only(resume(ForgottenEncoder(), "format_1.ckpt", 30).findings)
    assert (finding.subjects, finding.step < 60) == (ENCODER, True)
    assert finding.location.file.endswith("tests/kit.py")
    assert finding.resolved_step is None
    assert capsys.readouterr().err.count("[stale-weights]:") == 1


def test_its_findings_stay_open_and_its_counts_go_on(capsys):
    guard = resume(ManyFaults(), "format_1_many_faults.ckpt", 20)
    assert [(finding.code, finding.resolved_step) for finding in guard.findings[:4]] == [(c, None) for c in FAULTS]
    # The spare layer had been unused for 40 of the 50 batches that it takes.
    assert (only(guard.findings[4:]).subjects, guard.findings[4].step) == (("spare.weight", "spare.bias"), 49)
    printed = capsys.readouterr().err
    assert all(f"[{code}]:" in printed for code in FAULTS)


def test_they_resolve_when_the_code_is_mended():
    guard = resume(ManyFaults(mended=True), "format_1_many_faults.ckpt", 70)
    assert [finding.code for finding in guard.findings if finding.resolved_step is not None] == FAULTS


def test_a_pickled_guard_of_format_1_has_its_findings_and_probes():
    guards = stored_guards()
    assert [finding.code for finding in guards["default"].findings] == FAULTS
    assert "failed" in [probe.verdict for probe in guards["default"].probes]
    assert only(guards["alone"].findings).location.source.startswith("return torch.optim.Adam(")
    assert guards["unused"].findings == []


def test_it_has_its_settings():
    guard = stored_guards()["configured"]
    options, checks = guard._options(), {type(check).__name__: check for check in guard._checks()}
    assert [entry.text for entry in options.ignore] == ["teacher", "zero-gradient:head"]
    assert (options.action_on, options.every_n_steps, options.replay) == ("warning", 2, False)
    assert (checks["ConstantLoss"].monitor, checks["GradCheck"].modules) == ("loss", ("head",))
    assert (checks["NonFinite"].skip_step, checks["BatchMixing"].every_n_steps) == (True, 500)
    assert only(checks["StaleWeights"].findings) == only(guard.findings)


@pytest.mark.parametrize("name", ["default", "configured", "alone", "unused"])
def test_it_trains_and_pickles_again(name):
    guard = copy.deepcopy(stored_guards()[name])
    # Small batches, since one of the guards compares whole Jacobians.
    trainer = fit(ForgottenEncoder(), guard, data=classification(rows=120, batch_size=4))
    assert only(alerts(pickle.loads(pickle.dumps(guard)))).code == "stale-weights"
    assert (trainer.global_step < 60) == (name == "unused")


def test_it_opens_in_a_process_that_has_imported_nothing():
    code = f"import pickle; print(len(pickle.load(open({str(FIXTURES / 'format_1_guards.pkl')!r}, 'rb'))))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "4"


def test_a_guard_now_pickles_as_public_classes_and_plain_data():
    guard = GradGuard(ignore="teacher")
    fit(ManyFaults(), guard)
    modules = {text for text in texts_in(pickle.dumps(guard)) if text.startswith("lightning_gradguard")}
    assert modules <= {f"lightning_gradguard.{home}" for home in HOMES.values()}
    torch.save(guard, "guard.pt")
    with torch.serialization.safe_globals([GradGuard, *map(type, guard._checks())]):
        assert torch.load("guard.pt", weights_only=True).findings == guard.findings


def test_a_pickle_of_a_later_release_is_refused_with_the_reason():
    state = StaleWeights().__getstate__() | {"format": 3}
    with pytest.raises(ValueError, match="later release"):
        StaleWeights().__setstate__(state)


def test_the_copy_of_a_guard_that_is_training_holds_nothing_of_the_run():
    class Pickles(L.Callback):
        def on_before_backward(self, *_):
            sizes.append(len(pickle.dumps(guard)))

    guard, sizes = GradGuard(), []
    fit(Classifier(), guard, Pickles(), steps=12)
    assert max(sizes) < 7000


@pytest.mark.parametrize("name", HOMES)
def test_a_public_name_is_still_in_its_first_module(name):
    module = importlib.import_module(f"lightning_gradguard.{HOMES[name]}")
    assert getattr(module, name) is getattr(lightning_gradguard, name)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format_1*")), ids=lambda path: path.name)
def test_the_files_hold_no_absolute_path(path):
    pickled = path.read_bytes()
    if path.suffix == ".ckpt":
        with zipfile.ZipFile(path) as archive:
            pickled = archive.read(only([name for name in archive.namelist() if name.endswith("data.pkl")]))
    texts = texts_in(pickled)
    assert any(text.startswith("tests/") for text in texts)
    assert [word for text in texts for word in text.split() if word.lstrip("`'\"(").startswith("/")] == []
