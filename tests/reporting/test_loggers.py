import csv
import html
import shutil
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from kit import ENCODER, HEAD, Classifier, ForgottenEncoder, alerts, events, fit, only, optimized_by, watch
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from reporting.either_package import train
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_gradguard import Check, GradCheck, GradGuard, GradientHistograms, Symptom
from lightning_gradguard.dashboard import history, records


def logged(model, guard, **arguments):
    logger = TensorBoardLogger("logs", default_hp_metric=False)
    fit(model, guard, logger=logger, **arguments)
    return events(logger.log_dir)


def last_report(run):
    return run.Tensors("gradguard/report/text_summary")[-1].tensor_proto.string_val[0].decode()


def curve(run, tag):
    return {event.step: event.value for event in run.Scalars(tag)}


class Logging(Classifier):
    def on_before_optimizer_step(self, optimizer):
        self.log("total", torch.cat([parameter.grad.flatten() for parameter in self.parameters()]).norm())
        self.log("head", self.head.weight.grad.norm())


def test_every_tag_is_under_one_prefix():
    tags = logged(ForgottenEncoder(), GradGuard(gradcheck=GradCheck(modules="head"))).Tags()
    for kind in ("scalars", "histograms", "tensors"):
        assert {tag.split("/")[0] for tag in tags[kind]} == {"gradguard"}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_norms_line_up_with_those_that_the_module_logs(accumulate):
    run = logged(Logging(), GradGuard(), log_every_n_steps=1, accumulate_grad_batches=accumulate)
    for ours, theirs in [("gradguard/total_grad_norm", "total"), ("gradguard/grad_norm/head.weight", "head")]:
        points, expected = curve(run, ours), curve(run, theirs)
        assert len(points) >= 3
        assert points == pytest.approx({step: expected[step] for step in points}, rel=1e-5)


def test_update_ratios_are_those_of_a_step_that_shrinks_the_weights_by_a_known_share():
    class Model(Classifier):
        def loss(self, batch):
            return sum(parameter.square().sum() for parameter in self.parameters()) / 2

    run = logged(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.01), Model), GradGuard())
    for tag in ["median_update_ratio", *(f"update_ratio/{name}" for name in (*ENCODER, *HEAD))]:
        values = list(curve(run, f"gradguard/{tag}").values())
        assert values == pytest.approx([0.01] * len(values), rel=1e-3)


def test_update_ratios_lie_at_the_step_where_they_were_measured():
    class Model(Classifier):
        def loss(self, batch):
            self.optimizers().param_groups[0]["lr"] = 1e-4 * (self.global_step + 1)
            return sum(parameter.square().sum() for parameter in self.parameters()) / 2

    run = logged(optimized_by(torch.optim.SGD, Model), GradGuard())
    for tag in ["median_update_ratio", "update_ratio/head.weight"]:
        points = curve(run, f"gradguard/{tag}")
        assert max(points) >= 30
        assert points == pytest.approx({step: 1e-4 * (step + 1) for step in points}, rel=5e-3)


def test_probe_results_are_a_curve_and_part_of_the_report():
    run = logged(Classifier(), GradGuard(gradcheck=GradCheck(modules="head")), steps=25)
    assert set(curve(run, "gradguard/probe/head").values()) == {1}
    assert "`head` passed" in last_report(run)


class Says(Check):
    codes = ("odd",)

    def __init__(self, *messages):
        self.messages = list(messages)

    def examine(self, window):
        if self.messages:
            message = self.messages.pop(0)
            yield Symptom(code="odd", severity="warning", message=message, cause=message)


def test_the_last_report_holds_all_findings_and_the_summary():
    report = last_report(logged(ForgottenEncoder(), GradGuard(extra_checks=[Says("the first", "the second")])))
    for part in ("the first", "the second", "in no optimizer", "passed: ConstantLoss", "after 60 batches"):
        assert part in report


def test_markup_in_a_finding_is_shown_as_text():
    message = "a*b*c __init__ | <b>bold</b> &amp; [x](y) 层\n```\n# title\n~~~\r\n\n- item"
    page = markdown_to_safe_html(last_report(logged(Classifier(), GradGuard(extra_checks=[Says(message)]), steps=2)))
    assert not any(tag in page for tag in ("<em>", "<b>", "<a ", "<h1>", "<li>"))
    assert "\n".join(message.splitlines()) in html.unescape(page)


def test_the_report_is_on_disk_when_fit_raises():
    class Model(ForgottenEncoder):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 55:
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        logged(Model(), GradGuard())
    assert "after 56 batches" in last_report(events("logs/lightning_logs/version_0"))


def test_without_a_logger_checks_run_and_nothing_is_written():
    assert only(alerts(watch(GradGuard(), ForgottenEncoder()))).code == "stale-weights"
    assert list(Path().iterdir()) == []


def test_a_csv_logger_gets_the_curves_and_a_second_logger_the_histograms():
    table, board = CSVLogger("table"), TensorBoardLogger("board")
    assert only(alerts(watch(GradGuard(), ForgottenEncoder(), logger=[table, board]))).code == "stale-weights"
    rows = list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
    assert float(rows[0]["gradguard/total_grad_norm"]) > 0
    assert len(events(board.log_dir).Tags()["histograms"]) == 4


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pytorch_lightning"])
def test_the_users_csv_rows_stay_as_they_are_and_ours_keep_the_order_of_steps(package):
    def rows(*callbacks):
        logger = package.loggers.CSVLogger("table")
        train(package, logger, *callbacks)
        lines = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
        return [{name: value for name, value in line.items() if value} for line in lines]

    guarded = rows(GradGuard(gradcheck=GradCheck(modules="head", every_n_steps=7)))
    assert [row for row in guarded if "loss" in row] == rows()
    steps = [int(row["step"]) for row in guarded]
    assert steps == sorted(steps)
    ours = {name.removeprefix("gradguard/") for row in guarded for name in row if "/" in name}
    assert ours == {"errors", "total_grad_norm", "median_update_ratio", "probe/head"}


def test_curves_of_a_large_model_are_capped_and_the_summary_says_so():
    model = Classifier()
    model.encoder.extend(torch.nn.LayerNorm(16) for _ in range(150))
    run = logged(model, GradientHistograms(max_parameters=1), steps=2)
    assert sum(tag.startswith("gradguard/grad_norm/") for tag in run.Tags()["scalars"]) == 256
    assert "curves are capped at 256 of 304 parameters" in last_report(run)


def test_a_csv_logger_alone_leaves_every_check_running():
    assert only(watch(GradGuard(), ForgottenEncoder(), logger=CSVLogger("table")).findings).code == "stale-weights"


def test_a_logger_that_refuses_our_curves_is_dropped_and_the_checks_go_on():
    class Picky(Logger):
        name, version = "picky", 0

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            if any("/" in name for name in metrics):
                raise ValueError("no slashes")

    guard = watch(GradGuard(), ForgottenEncoder(), logger=Picky())
    assert [finding.code for finding in guard.findings] == ["check-failed", "stale-weights"]


def tab_of(run):
    tags = [tag for tag in run.Tags()["tensors"] if tag.startswith("gradguard/tab/")]
    latest = {tag: run.Tensors(tag)[-1].tensor_proto.tensor_content for tag in tags}
    return records.unpack(latest[records.REPORT_TAG])[0]["report"], history.assemble(latest)


def test_curves_follow_a_prefix_and_a_logged_step_while_the_tab_keeps_its_own():
    board, table = TensorBoardLogger("logs", prefix="fold"), CSVLogger("table", prefix="fold")
    guard = GradGuard(gradcheck=GradCheck(modules="head"))
    train(lightning.pytorch, [board, table], guard, axis=lambda step: 7 + 16 * step, log_every_n_steps=1)
    run = events(board.log_dir)
    axis, tags = list(curve(run, "fold-loss")), run.Tags()
    assert list(curve(run, "fold-gradguard/total_grad_norm")) == [axis[n] for n in (0, 1, 2, 4, *range(9, 60, 10))]
    assert {event.step for tag in tags["scalars"] if "/" in tag for event in run.Scalars(tag)} <= set(axis)
    assert {event.step for event in run.Histograms("fold-gradguard/gradients/head.weight")} <= set(axis)
    assert not [tag for tag in tags["scalars"] + tags["histograms"] if tag.startswith("gradguard")]
    assert "fold-gradguard/report/text_summary" in tags["tensors"]
    report, heat_map = tab_of(run)
    assert (report["step"], heat_map.last) == (59, 59)
    rows = csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row["fold-gradguard/errors"]][-1] == axis[-1]


def test_a_step_that_is_logged_per_epoch_leaves_the_axis_of_batches():
    class Model(Logging):
        def on_train_epoch_end(self):
            self.log_dict({"score": 1.0, "step": float(self.current_epoch)})

    run = logged(Model(), GradGuard(), log_every_n_steps=1)
    assert max(curve(run, "gradguard/errors")) == max(curve(run, "total")) == 59


class WithSaveDir(Logger):
    name, version, save_dir = "own", 0, "~/logs"

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        pass


@pytest.mark.parametrize("make", [CSVLogger, TensorBoardLogger, lambda _: WithSaveDir()], ids=["csv", "board", "own"])
def test_a_tilde_is_the_home_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    fit(Classifier(), GradGuard(), steps=2, logger=make("~/logs"))
    assert [path.name for path in Path().iterdir()] == ["home"]
    assert only(list(Path("home/logs").rglob("gradguard.json")))


@pytest.mark.parametrize("deleted_at", [0, 25, 59])
def test_deleted_log_folders_are_made_again_and_the_tab_is_whole(deleted_at):
    class Model(Classifier):
        def on_train_batch_end(self, *_):
            if self.global_step - 1 == deleted_at:
                shutil.rmtree("logs")

    board, table = TensorBoardLogger("logs/board"), CSVLogger("logs/table")
    assert alerts(watch(GradGuard(), Model(), steps=99, max_steps=65, logger=[board, table])) == []
    report, heat_map = tab_of(events(board.log_dir))
    assert (report["final"], heat_map.starts[0], heat_map.last) == (True, 0, 64)
    assert list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))[-1]["step"] == "64"
    assert Path(board.log_dir, "gradguard.json").exists()
