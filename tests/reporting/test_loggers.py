import csv
import html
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
    for part in ("the first", "the second", "in no optimizer", "found stale-weights", "after 60 batches"):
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
