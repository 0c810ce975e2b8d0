"""The real W&B and MLflow clients, offline and with a local store."""

import json
import struct
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from kit import Classifier, ForgottenEncoder, alerts, fingerprint, fit, only, watch
from reporting.either_package import train

from lightning_gradguard import GradCheck, GradGuard

either_package = pytest.mark.parametrize(
    "package", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pytorch_lightning"]
)


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
            patch.setenv(f"WANDB_{name}", value)
        for name in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


def offline_logger(wandb, package, **arguments):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True)
    return package.loggers.WandbLogger(save_dir=Path.cwd(), mode="offline", settings=settings, **arguments)


def stored_records(path):
    """A `.wandb` file is a LevelDB log: 32 KiB blocks of fragments, each with a header of seven bytes."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def finished_rows(logger):
    from wandb.proto.wandb_internal_pb2 import Record

    folder = Path(logger.experiment.dir).parent
    logger.experiment.finish()
    records = map(Record.FromString, stored_records(only(list(folder.glob("*.wandb")))))
    rows = [record.history.item for record in records if record.HasField("history")]
    return [{item.key or ":".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


@either_package
def test_wandb_gets_curves_histograms_and_findings_without_harm(wandb, package):
    logger, guard = offline_logger(wandb, package), GradGuard()
    state = fingerprint(train(package, logger, guard))
    files = Path(logger.experiment.dir)
    rows = finished_rows(logger)
    assert only(alerts(guard)).code == "stale-weights"
    assert state == fingerprint(train(package, False))
    assert [row["trainer/global_step"] for row in rows if "loss" in row] == list(range(4, 60, 5))
    errors = {row["gradguard/step"]: row["gradguard/errors"] for row in rows if "gradguard/errors" in row}
    assert (errors[4], errors[59]) == (0, 1)
    assert sum(rows[0]["gradguard/gradients/head.weight:values"]) == 48
    table = [row["gradguard/findings:path"] for row in rows if "gradguard/findings:path" in row][-1]
    assert only(json.loads((files / table).read_text())["data"])[-1] == str(only(alerts(guard)))
    assert json.loads((files / "gradguard.json").read_text())["final"]


@pytest.mark.parametrize(
    ("interval", "arguments"),
    [
        (1, lambda step: {"step": step}),
        (20, lambda step: {"step": step // 20}),
        (20, lambda step: {"step": step // 20, "commit": True}),
        (15, lambda step: {"commit": step % 2 == 1}),
    ],
    ids=["by step", "by epoch", "by epoch and committed", "in two parts"],
)
def test_wandb_rows_of_the_user_stay_as_they_are(wandb, interval, arguments):
    def log(step):
        if (step + 1) % interval == 0:
            wandb.log({f"mine {step}": step}, **arguments(step))

    def rows(*callbacks):
        logger = offline_logger(wandb, lightning.pytorch)
        train(lightning.pytorch, logger, *callbacks, after_batch=log, log_every_n_steps=1000)
        return finished_rows(logger)

    def mine(rows):
        return [(row["_step"], name) for row in rows for name in sorted(row) if name.startswith("mine")]

    guarded = rows(GradGuard())
    assert len(mine(guarded)) == 60 // interval
    assert mine(guarded) == mine(rows())
    assert [row["gradguard/errors"] for row in guarded if "gradguard/errors" in row][-1] == 1


def test_wandb_is_never_asked_for_its_step_and_may_be_finished_early(wandb, monkeypatch):
    """The question raises in shared mode, which needs a server, and waits half a minute after `finish`."""
    logger, guard = offline_logger(wandb, lightning.pytorch), GradGuard()
    monkeypatch.setattr(type(logger.experiment), "step", property(lambda run: 1 / 0))

    def finish(step):
        if step == 3:
            logger.experiment.finish()

    train(lightning.pytorch, logger, guard, after_batch=finish, log_every_n_steps=1000)
    assert only(alerts(guard)).code == "stale-weights"


def test_wandb_values_follow_the_prefix_and_a_logged_step_and_each_keeps_its_own(wandb):
    logger = offline_logger(wandb, lightning.pytorch, prefix="fold")
    train(lightning.pytorch, logger, GradGuard(), axis=lambda step: 7 + 16 * step, log_every_n_steps=30)
    rows = finished_rows(logger)
    assert not [name for row in rows for name in row if name.startswith("gradguard")]
    assert rows[0]["fold-gradguard/step"] == rows[0]["trainer/global_step"] == 7 + 16 * 29
    assert rows[0]["fold-gradguard/step_of_gradients"] < rows[0]["fold-gradguard/step"]
    assert rows[0]["fold-gradguard/step_of_median_update_ratio"] == 7 + 16 * 20
    assert {"fold-gradguard/gradients/head.weight:values", "fold-gradguard/findings:path"} <= set(rows[0])


def test_a_wandb_table_that_cannot_be_stored_leaves_the_curves(wandb):
    logger, guard = offline_logger(wandb, lightning.pytorch), GradGuard()
    Path(logger.experiment.dir, "media").touch()
    train(lightning.pytorch, logger, guard)
    assert [f.subjects for f in guard.findings if f.code == "check-failed"] == [("uploading to WandbLogger",)]
    assert [row["gradguard/step"] for row in finished_rows(logger) if "gradguard/errors" in row][-1] == 59


@pytest.fixture
def mlflow_logger(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    return lambda package=lightning.pytorch, **arguments: package.loggers.MLFlowLogger(
        run_name="run", tracking_uri=f"file:{tmp_path}/store", **arguments
    )


def test_a_refused_mlflow_artifact_leaves_the_curves_with_their_prefix_and_axis(mlflow_logger, tmp_path):
    Path("file").touch()
    logger, guard = mlflow_logger(artifact_location=f"file:{tmp_path}/file/artifacts", prefix="fold"), GradGuard()
    train(lightning.pytorch, logger, guard, axis=lambda step: 16 * step, log_every_n_steps=1000)
    assert [f.subjects for f in guard.findings if f.code == "check-failed"] == [("uploading to MLFlowLogger",)]
    assert logger.experiment.get_metric_history(logger.run_id, "fold-gradguard/errors")[-1].step == 16 * 59
    ratios = logger.experiment.get_metric_history(logger.run_id, "fold-gradguard/median_update_ratio")
    assert ratios[-1].step == 16 * 50


@pytest.mark.parametrize(("model", "expected"), [(Classifier, 0), (ForgottenEncoder, 1)])
def test_mlflow_gets_an_upload_during_training_only_for_a_fault(mlflow_logger, model, expected):
    uploads = []

    class Collects(lightning.Callback):
        def on_train_batch_end(self, *_):
            for file in Path("store").rglob("gradguard.json"):
                uploads.append(file.unlink())

    fit(model(), GradGuard(gradcheck=GradCheck(modules="head")), Collects(), logger=mlflow_logger())
    assert len(uploads) == expected
    assert json.loads(only(list(Path("store").rglob("gradguard.json"))).read_text())["final"]


def test_mlflow_takes_a_long_name_behind_a_prefix(mlflow_logger):
    model = Classifier()
    model.encoder.add_module("/".join(["long"] * 60), torch.nn.LayerNorm(16))
    assert alerts(watch(GradGuard(), model, steps=2, logger=mlflow_logger(prefix="fold"))) == []


@either_package
def test_mlflow_gets_curves_and_the_report_without_harm(package, mlflow_logger, tmp_path):
    logger, guard = mlflow_logger(package), GradGuard()
    # Weights and torch's generator only: the trackers' clients have threads and may draw from the other generators.
    guarded, plain = (
        (train(package, *arguments).lightning_module.state_dict(), torch.rand(1))
        for arguments in ((logger, guard), (False,))
    )
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)
    assert only(alerts(guard)).code == "stale-weights"

    def history(name):
        return [(point.step, point.value) for point in logger.experiment.get_metric_history(logger.run_id, name)]

    assert [step for step, _ in history("loss")] == list(range(4, 60, 5))
    assert (history("gradguard/errors")[0], history("gradguard/errors")[-1]) == ((0, 0), (59, 1))
    assert min(value for _, value in history("gradguard/grad_norm/head.weight")) > 0
    assert str(only(alerts(guard))) in only(list(tmp_path.rglob("artifacts/gradguard.txt"))).read_text()
    report = json.loads(only(list(tmp_path.rglob("artifacts/gradguard.json"))).read_text())
    assert report["findings"][0]["code"] == "stale-weights"
