import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
from kit import QUIET, Classifier, classification, fit, only
from lightning.pytorch.callbacks import EarlyStopping
from reporting.either_package import train

from lightning_gradguard import Check, GradGuard, Recovery, Symptom

ERRORS = "gradguard/errors"
AT_FIRST_ERROR = {"monitor": ERRORS, "mode": "max", "stopping_threshold": 0.5, "patience": 10**9}


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pytorch_lightning"])
def test_early_stopping_and_checkpoints_follow_the_count_without_a_logger(package):
    guard, stopping = GradGuard(), package.callbacks.EarlyStopping(**AT_FIRST_ERROR)
    best = package.callbacks.ModelCheckpoint(monitor=ERRORS, every_n_train_steps=1, dirpath="best")
    trainer = train(package, False, guard, stopping, best, max_epochs=9, enable_checkpointing=True)
    assert trainer.current_epoch == only(guard.findings).step // 30 + 1
    assert (best.best_model_score, trainer.callback_metrics[ERRORS]) == (0, 1)


def test_the_count_is_there_before_the_first_gradient_is_read():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            pass

    stopping = EarlyStopping(ERRORS, patience=100, check_on_train_epoch_end=False)
    arguments = {"max_steps": 1, "accumulate_grad_batches": 4, "val_check_interval": 1, "limit_val_batches": 1}
    trainer = lightning.Trainer(**QUIET, **arguments, callbacks=[stopping, GradGuard()])
    trainer.fit(Model(), classification(), classification())
    assert (stopping.best_score, stopping.wait_count) == (0, 3)


def test_a_resolved_error_no_longer_counts():
    class Passing(Check):
        codes = ("odd",)

        def examine(self, window):
            yield Symptom(code="odd", severity="error", message="odd") if window.step < 35 else Recovery("odd")

    stopping = EarlyStopping(ERRORS, mode="max")
    trainer = fit(Classifier(), Passing(), stopping, steps=60)
    assert (stopping.best_score, trainer.callback_metrics[ERRORS]) == (1, 0)


TWO_RANKS = """
from pathlib import Path
from kit import ForgottenEncoder, fit
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from lightning_gradguard import GradGuard

class Model(ForgottenEncoder):
    def on_train_end(self):
        Path(f"rank{self.global_rank}").write_text(str(self.trainer.callback_metrics["gradguard/errors"].item()))

stopping, logger = EarlyStopping("gradguard/errors", patience=100), CSVLogger("logs", name="", version="run")
fit(Model(), GradGuard(), stopping, devices=2, strategy="ddp_fork", logger=logger)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_every_rank_has_the_count_and_one_writes_the_report(run_script):
    Path("train.py").write_text(TWO_RANKS)
    process = run_script("train.py", path=[Path(__file__).parents[1]])
    assert process.returncode == 0, process.stderr
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["1.0", "1.0"]
    assert "stale-weights" in Path("logs/run/gradguard.json").read_text()
