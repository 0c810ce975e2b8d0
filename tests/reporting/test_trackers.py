"""The real W&B and MLflow clients, offline and with a local store."""

import json
import struct
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from kit import alerts, fingerprint, only
from reporting.either_package import train

from lightning_gradguard import GradGuard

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


def offline_logger(wandb, package):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True)
    return package.loggers.WandbLogger(save_dir=Path.cwd(), mode="offline", settings=settings)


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
    assert (errors[0], errors[1], errors[59]) == (0, 0, 1)
    assert sum(rows[0]["gradguard/gradients/head.weight:values"]) == 48
    table = [row["gradguard/findings:path"] for row in rows if "gradguard/findings:path" in row][-1]
    assert only(json.loads((files / table).read_text())["data"])[-1] == str(only(alerts(guard)))
    assert json.loads((files / "gradguard.json").read_text())["final"]


@pytest.mark.parametrize("interval", [1, 25])
def test_wandb_keeps_what_the_user_logs_at_explicit_steps(wandb, interval):
    def log(step):
        if step % interval == 0:
            wandb.log({"mine": step}, step=step)

    logger = offline_logger(wandb, lightning.pytorch)
    train(lightning.pytorch, logger, GradGuard(), after_batch=log, log_every_n_steps=1000)
    rows = finished_rows(logger)
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == [(n, n) for n in range(0, 60, interval)]
    assert {0, 1, 2, 4, 9, 59} <= {row.get("gradguard/step") for row in rows}


@either_package
def test_mlflow_gets_curves_and_the_report_without_harm(package, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    logger, guard = package.loggers.MLFlowLogger(run_name="run", tracking_uri=f"file:{tmp_path}/store"), GradGuard()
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
