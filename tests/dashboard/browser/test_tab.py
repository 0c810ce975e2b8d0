"""Real runs, served by TensorBoard and shown in Chromium."""

import json
import math
from pathlib import Path
from shutil import copytree

import lightning as L
import pytest
import torch
from dashboard.browser.using import choose, point_at, set_theme, train
from dashboard.viewing import open_tab, tensorboard
from kit import Classifier, only
from playwright.sync_api import expect
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_UINT8
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_gradguard import Check, GradCheck, GradGuard, Location, NonFinite, Recovery, Symptom
from lightning_gradguard.dashboard import records

MARKUP = "<b>bold</b> &amp; 层😀"
ROWS = ["small", "zero", "nan", "frozen", MARKUP, "encoder.0.weight", "encoder.0.bias", "head.weight", "head.bias"]


class Faulty(Classifier):
    def __init__(self):
        super().__init__()
        for name in ROWS[:5]:
            self.register_parameter(name, nn.Parameter(torch.ones(3), requires_grad=name != "frozen"))

    def forward(self, x):
        return self.head(self.encoder(x).detach())

    def loss(self, batch):
        return super().loss(batch) + (self.small * 1e-9 + self.zero * 0 + self.nan + getattr(self, MARKUP)).sum()

    def on_before_backward(self, loss):
        self.small.grad, self.nan.grad = None, torch.full((3,), math.nan)

    def configure_optimizers(self):
        return torch.optim.Adam([*self.encoder.parameters(), *self.head.parameters()], lr=1e-2)


class Passing(Check):
    codes = ("odd",)

    def examine(self, window):
        location = Location("<i>.py", 7, "f", f"{MARKUP} + x", (len(MARKUP) + 3, len(MARKUP) + 4))
        if window.step == 0:
            yield Symptom(code="odd", severity="warning", message=MARKUP, location=location, subjects=[MARKUP])
        if window.step == 9:
            yield Recovery("odd")


def write(folder, tab_records):
    with SummaryWriter(folder) as writer:
        summary = Summary()
        for tag, record in tab_records.items():
            tensor = {"dtype": DT_UINT8, "tensor_content": record, "tensor_shape": {"dim": [{"size": len(record)}]}}
            metadata = {"plugin_data": {"plugin_name": records.PLUGIN}, "data_class": DATA_CLASS_TENSOR}
            summary.value.add(tag=tag, tensor=tensor, metadata=metadata)
        writer.file_writer.add_summary(summary, 0)


@pytest.fixture(scope="module")
def logs(browser, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    L.seed_everything(0, verbose=False)
    quiet = {"non_finite": False, "stale_weights": False, "gradient_scale": False, "uncleared_gradients": False}
    guard = GradGuard(**quiet, gradcheck=GradCheck(modules="head"), extra_checks=[Passing()])
    train(logs, "faulty", Faulty(), guard, steps=530)

    class Crashing(Classifier):
        def on_train_end(self):
            raise KeyError

    with pytest.raises(KeyError):
        train(logs, "crashed", Crashing(), NonFinite(), steps=2)
    train(logs, "finished", Classifier(), NonFinite(), steps=2)

    copytree(Path(__file__).parents[1] / "format_1", logs / "format_1")
    with SummaryWriter(logs / "foreign") as writer:
        writer.add_scalar("loss", 1.0, 0)
    write(logs / "unreadable", {records.REPORT_TAG: records.pack({"format": 99}), records.layout_tag(0): b"?"})
    report = json.loads((logs / "finished/gradguard.json").read_text())
    report["checks"].append({"check": "Evaluation", "outcome": "skipped", "detail": "", "applies": False})
    report["checks"].append({"check": "UnclearedGradients", "outcome": "skipped", "detail": "", "applies": False})
    write(logs / "inapplicable", {records.REPORT_TAG: records.pack({"report": report})})
    return logs, guard


def colours(tab):
    """The colours in the middle of each row of the heat map."""
    script = """(canvas, rows) => Array.from({length: rows}, (_, row) => {
        const y = (row + 0.3) * canvas.height / rows;
        return [...new Set(new Uint32Array(canvas.getContext("2d").getImageData(100, y, 8, 8).data.buffer))];
    })"""
    return dict(zip(ROWS, map(frozenset, tab.get_by_role("img").evaluate(script, len(ROWS))), strict=True))


def check_findings(tab, guard):
    finding = only([finding for finding in guard.findings if finding.severity == "error"])
    first, last = tab.get_by_role("article").first, tab.get_by_role("article").last
    for text in (finding.message, finding.location.source, finding.hint, f"step {finding.step}"):
        expect(first).to_contain_text(text.replace("`", ""))
    expect(last).to_contain_text("resolved at step 9")
    expect(last.locator("h3")).to_have_text(MARKUP)
    expect(last.locator("pre")).to_have_text(f"{MARKUP} + x")
    expect(last.locator("mark")).to_have_text("x")
    expect(tab.get_by_label("Probes").get_by_role("row", name="head")).to_contain_text("passed")
    expect(tab.get_by_label("Checks").get_by_role("row", name="MissingGradients")).to_contain_text("no-gradient")

    expect(tab.locator(".name.marked")).to_have_text(["encoder.0.weight", "encoder.0.bias"])
    first.get_by_role("button").click()
    expect(tab.locator(".name.marked")).to_have_text(["encoder.0.weight", "encoder.0.bias"])
    last.get_by_role("button").click()
    expect(tab.locator(".name.marked")).to_have_text([MARKUP])


def check_heat_map(page, tab):
    expect(tab.locator(".name")).to_have_text(ROWS)
    states = {"small": "1.0e-9", "zero": "zero", "nan": "NaN", "frozen": "frozen", "encoder.0.bias": "no gradient"}
    for name, state in states.items():
        expect(point_at(page, tab, name, 0.5).locator("strong")).to_contain_text(state)
    expect(point_at(page, tab, "small", 0)).to_contain_text("steps 0\N{EN DASH}3")
    expect(point_at(page, tab, "small", 1)).to_contain_text("529")

    light = colours(tab)
    set_theme(page, tab, "dark")
    dark = colours(tab)
    for seen in (light, dark):
        assert sum(len(seen[name]) for name in states) == len(frozenset().union(*(seen[name] for name in states)))
    assert light["small"] != dark["small"]

    # By keyboard, so that the map changes under a pointer that rests.
    tip = point_at(page, tab, "small", 0.5).locator("strong")
    expect(tip).to_contain_text("1.0e-9")
    tab.get_by_role("button", name="Update ratio").press("Enter")
    expect(tip).to_have_text("zero")


def check_other_runs(tab):
    for run, verdict, tone in [("crashed", "The run crashed", "error"), ("finished", "No errors or warnings", "good")]:
        choose(tab, run)
        expect(tab.locator(".verdict h1")).to_have_text(verdict)
        expect(tab.locator(".verdict .dot")).to_have_class(f"dot {tone}")

    choose(tab, "format_1")
    expect(tab.locator("header")).to_contain_text("ended at step")
    expect(tab.locator("pre")).to_have_text("return self.head(self.encoder(x).detach())")
    expect(tab.locator(".name")).to_have_text(ROWS[-4:])
    expect(tab.locator(".flag")).to_have_text(["no-gradient"])
    expect(tab.locator(".chart:visible")).to_have_count(0)
    expect(tab.get_by_label("Overview").get_by_role("row", name="format_1")).to_contain_text("get no gradient")

    choose(tab, "inapplicable")
    expect(tab.get_by_label("Checks").locator("th")).to_have_text(["NonFinite"])
    expect(tab.locator(".verdict")).not_to_contain_text("skipped")

    choose(tab, "unreadable")
    expect(tab.locator("main .problem")).to_contain_text(["it has format 99", "its data is damaged"])
    runs = ["crashed", "faulty", "finished", "format_1", "inapplicable", "unreadable"]
    assert sorted(tab.locator("option").all_inner_texts()) == runs


@pytest.mark.parametrize("options", [[], ["--load_fast=false", "--path_prefix=/a/b"]], ids=["default", "slow-prefixed"])
def test_the_tab_shows_findings_heat_map_probes_and_checks(page, logs, options):
    folder, guard = logs
    with tensorboard(folder, *options) as address:
        tab = open_tab(page, address)
        choose(tab, "faulty")
        expect(tab.locator("header")).to_contain_text("ended at step 529")
        check_findings(tab, guard)
        check_heat_map(page, tab)
        check_other_runs(tab)
        page.goto("about:blank")
