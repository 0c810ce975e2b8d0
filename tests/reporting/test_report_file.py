import json
import os
from pathlib import Path

import fsspec
import lightning as L
import pytest
from kit import Classifier, ForgottenEncoder, alerts, classification, fit, only, watch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_gradguard import GradCheck, GradGuard

FILE = Path("logs/run/gradguard.json")
FORMAT_1 = Path(__file__).parents[1] / "dashboard/format_1/gradguard.json"


def logger(kind=CSVLogger):
    return kind("logs", name="", version="run")


def shape(value):
    """The keys and types of a document, by the first item of each list."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value[:1]] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_the_file_holds_the_findings_and_probes(kind):
    guard = watch(GradGuard(gradcheck=GradCheck(modules="head")), ForgottenEncoder(), logger=logger(kind))
    report, finding = json.loads(FILE.read_text()), only(guard.findings)
    assert (report["format"], report["final"], report["step"], report["batches"]) == (1, True, 59, 60)
    stored = only(report["findings"])
    assert (stored["message"], tuple(stored["subjects"])) == (finding.message, finding.subjects)
    assert (stored["location"]["line"], stored["step"]) == (finding.location.line, finding.step)
    assert [(probe["subject"], probe["verdict"]) for probe in report["probes"]] == [("head", "passed")]


def test_what_reads_format_1_can_read_todays_file():
    class Model(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x).detach())

    fit(Model(), GradGuard(gradcheck=GradCheck(modules="head")), logger=logger())
    old, new = json.loads(FORMAT_1.read_text()), json.loads(FILE.read_text())
    for report in (old, new):
        report["findings"][0]["location"].pop("span")  # Python 3.10 gives no columns
        report["findings"][0]["notes"].append("")
    for check in new["checks"]:
        check.pop("applies")
    assert shape({key: new[key] for key in old}) == shape(old)


def test_the_file_is_current_during_training_and_is_replaced_rather_than_rewritten():
    FILE.parent.mkdir(parents=True)
    FILE.write_text("from an earlier fit")
    os.link(FILE, "earlier")
    guard, seen = GradGuard(), []

    class Model(ForgottenEncoder):
        def on_train_batch_end(self, *_):
            seen.append((len(json.loads(FILE.read_text())["findings"]), len(guard.findings)))

    fit(Model(), guard, logger=logger(TensorBoardLogger))
    assert set(seen) == {(0, 0), (1, 1)}
    assert Path("earlier").read_text() == "from an earlier fit"


def test_a_file_that_cannot_be_written_costs_one_warning_and_leaves_no_draft():
    FILE.mkdir(parents=True)
    guard = watch(GradGuard(), ForgottenEncoder(), logger=logger(TensorBoardLogger))
    assert [finding.code for finding in alerts(guard)] == ["check-failed", "stale-weights"]
    assert alerts(guard)[0].subjects == ("report file",)
    assert list(FILE.parent.glob(".*")) == []


def test_a_remote_log_folder_gets_the_file(tmp_path):
    remote = CSVLogger(f"memory://{tmp_path.name}", name="", version="run")
    fit(Classifier(), GradGuard(), steps=2, logger=remote)
    assert json.loads(fsspec.filesystem("memory").cat(f"{tmp_path.name}/run/gradguard.json"))["batches"] == 2


@pytest.mark.parametrize("mode", [{"barebones": True, "max_steps": 3}, {"fast_dev_run": 3}], ids=["barebones", "dev"])
def test_trainers_that_log_nothing_leave_no_file(mode):
    guard = GradGuard()
    L.Trainer(accelerator="cpu", callbacks=[guard], **mode).fit(Classifier(), classification())
    assert (alerts(guard), list(Path().iterdir())) == ([], [])
