"""A fault of ours, or of the disk, costs one `check-failed` warning and nothing else."""

import io
import os
import resource
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import lightning as L
import pytest
from distributed.pair import succeed
from kit import Classifier, ForgottenEncoder, Unlistable, alerts, events, fingerprint, fit, only
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from torchmetrics import MeanMetric

import lightning_gradguard as package
from lightning_gradguard import GradGuard
from lightning_gradguard.checks.stale_weights.rebuilt_layer import RebuiltLayer
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.reporting.document import FILE_NAME

CHECKS = {
    "constant_loss": package.ConstantLoss,
    "missing_gradients": package.MissingGradients,
    "stale_weights": package.StaleWeights,
    "gradcheck": package.GradCheck,
    "non_finite": package.NonFinite,
    "gradient_scale": package.GradientScale,
    "uncleared_gradients": package.UnclearedGradients,
    "batch_mixing": package.BatchMixing,
}


def with_broken_rule(check, rule):
    def fail(*_):
        raise ZeroDivisionError("planted")

    broken = type(rule.__name__, (rule,), {"needs": Gradients, "judge": fail})
    return type(check.__name__, (check,), {"rules": [broken if each is rule else each for each in check.rules]})()


def train(*callbacks, kind=Classifier, steps=12, **arguments):
    L.seed_everything(0, verbose=False)
    return fingerprint(fit(kind(), *callbacks, steps=steps, **arguments))


def the_one_failure(guard, capsys):
    failure = only([finding for finding in guard.findings if finding.code == "check-failed"])
    assert failure.severity == "warning"
    assert "Traceback" in failure.notes[0]
    assert capsys.readouterr().err.count("[check-failed]") == 1
    return failure


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_may_fail(name, capsys):
    check = CHECKS[name]
    guard = GradGuard(**{name: with_broken_rule(check, check.rules[0])}, action="raise", action_on="warning")
    assert train(guard) == train()
    assert the_one_failure(guard, capsys).subjects == (f"{check.__name__}.{check.rules[0].__name__}",)
    assert len(guard.findings) == 1
    assert [status.check for status in guard._engine.statuses() if "failed" in status.detail] == [check.__name__]


def test_the_other_rules_of_the_check_go_on(capsys):
    check = with_broken_rule(package.StaleWeights, RebuiltLayer)
    assert train(check, kind=ForgottenEncoder, steps=60) == train(kind=ForgottenEncoder, steps=60)
    the_one_failure(check, capsys)
    assert sorted(finding.code for finding in check.findings) == ["check-failed", "stale-weights"]


def test_a_reader_that_fails_costs_only_the_rules_that_need_it(capsys):
    class Unreadable(MeanMetric):
        def compute(self):
            raise ZeroDivisionError("planted")

    class Model(ForgottenEncoder):
        def loss(self, batch):
            metric.update(1.0)
            return super().loss(batch)

    metric = Unreadable()
    guard = GradGuard(constant_loss=package.ConstantLoss(monitor=metric))
    assert train(guard, kind=Model, steps=60) == train(kind=Model, steps=60)
    assert the_one_failure(guard, capsys).subjects == ("losses",)
    outcomes = {status.check: status.outcome for status in guard._engine.statuses()}
    assert [outcomes[name] for name in ("ConstantLoss", "StaleWeights", "GradientScale")] == [
        "skipped",
        "found",
        "passed",
    ]


def test_all_reading_may_fail_and_then_nothing_has_passed(capsys):
    guard = GradGuard()
    assert train(guard, kind=Unlistable, steps=60) == train(kind=Unlistable, steps=60)
    assert the_one_failure(guard, capsys).subjects == ("GradGuard",)
    assert {status.outcome for status in guard._engine.statuses()} == {"skipped"}


class FileLogger(Logger):
    """Appends to a file, from a step on."""

    name, version = "file", 0

    def __init__(self, path, from_step=0):
        super().__init__()
        self.path, self.from_step = path, from_step

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if step >= self.from_step:
            with open(self.path, "a") as file:
                print(step, metrics, file=file)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("from_step", [0, 11], ids=["at once", "in the last window"])
def test_a_full_disk_leaves_the_other_writers_alone(from_step, capsys):
    guard, board = GradGuard(), TensorBoardLogger("logs")
    assert train(guard, logger=[FileLogger("/dev/full", from_step), board]) == train()
    assert "No space left" in the_one_failure(guard, capsys).notes[0]
    assert events(board.log_dir).Scalars("gradguard/total_grad_norm")[-1].step == 11


class UnprivilegedLogger(FileLogger):
    """Permissions do not bind root, who runs the tests in many containers."""

    def log_metrics(self, metrics, step=None):
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            super().log_metrics(metrics, step)
        finally:
            os.seteuid(user)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_log_folder(capsys):
    Path("locked").mkdir(mode=0o555)
    guard = GradGuard()
    assert train(guard, logger=UnprivilegedLogger("locked/metrics.txt")) == train()
    assert "PermissionError" in the_one_failure(guard, capsys).message


def test_a_report_file_that_cannot_be_written(capsys):
    guard, board = GradGuard(), TensorBoardLogger("logs", version=0)
    Path(board.log_dir, FILE_NAME).mkdir(parents=True)
    assert train(guard, logger=board) == train()
    assert the_one_failure(guard, capsys).subjects == ("report file",)
    assert events(board.log_dir).Scalars("gradguard/total_grad_norm")[-1].step == 11


class FillsTheDisk(L.Callback):
    """From the fifth batch on, no file of this process can grow beyond a few bytes."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))


def on_a_full_disk(kind, guarded):
    guard = GradGuard()
    # The process's own output goes to a file too.
    with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
        try:
            return train(FillsTheDisk(), *[guard] * guarded, steps=60, logger=kind("logs")), guard.findings
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_a_disk_that_fills_up_does_not_end_a_run_that_would_have_survived(kind):
    plain, guarded = (only(succeed(on_a_full_disk, kind, one, ranks=1, joined=False)).value for one in (False, True))
    assert guarded[0] == plain[0]
    assert {finding.code for finding in guarded[1]} == {"check-failed"}


def test_a_broken_terminal_leaves_the_findings(monkeypatch):
    with tempfile.TemporaryFile("w") as closed:
        pass
    guard = GradGuard()
    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr", closed)
        fit(ForgottenEncoder(), guard)
    assert [finding.code for finding in alerts(guard)] == ["stale-weights", "check-failed"]
