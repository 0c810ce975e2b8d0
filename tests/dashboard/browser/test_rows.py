"""The rows of large models, in Chromium."""

from pathlib import Path
from shutil import copytree

import pytest
import torch
from dashboard.browser.using import choose, name, point_at, train
from dashboard.viewing import open_alone, tensorboard
from kit import Classifier
from playwright.sync_api import expect
from torch import nn

from lightning_gradguard import Check, GradientHistograms, MissingGradients, Symptom

CUT = ["layers.500.weight", "layers.500.bias"]


class Deep(Classifier):
    """The layer without a bias puts each weight next to the bias of the layer before."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 16, bias=False)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(1000))

    def forward(self, x):
        features = self.encoder(x)
        parts = [layer(features) for layer in self.layers]
        parts[500] = parts[500].detach()
        return self.head(torch.stack(parts).mean(0))


class Listed(Classifier):
    """302 tensors. Among them, one has a gradient of zero and one is frozen; the last is not used."""

    def __init__(self):
        super().__init__()
        self.extra = nn.ParameterList(nn.Parameter(torch.ones(2), requires_grad=at != 200) for at in range(298))

    def loss(self, batch):
        return super().loss(batch) + sum(self.extra[at].sum() * (at != 100) for at in range(297))


class BlamesLast(Check):
    codes = ("odd",)

    def examine(self, window):
        yield Symptom(code="odd", severity="info", message="the last", subjects=["extra.297"])


@pytest.fixture(scope="module")
def address(browser, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    train(logs, "deep", Deep(), MissingGradients(), steps=6)
    train(logs, "listed", Listed(), BlamesLast(), steps=2)
    for run in ("old", "old_and_new"):
        copytree(Path(__file__).parents[1] / "format_1_large", logs / run)
    train(logs, "old_and_new", Classifier(), GradientHistograms(), steps=2)
    with tensorboard(logs) as address:
        yield address


def test_each_of_two_thousand_rows_shows_its_own_parameter(page, address):
    tab = open_alone(page, address)
    choose(tab, "deep")
    expect(tab.locator(".name.marked")).to_have_text(CUT)
    states = {"layers.499.bias": "≈", CUT[0]: "no gradient", CUT[1]: "no gradient", "layers.501.weight": "≈"}
    for row, state in states.items():
        expect(point_at(page, tab, row, 0.5)).to_contain_text(row + state)
    for row, state in states.items():
        tab.get_by_label("Filter").fill(row)
        expect(tab.locator(".name")).to_have_text([row])
        expect(point_at(page, tab, row, 0.5)).to_contain_text(row + state)

    # The button also undoes a filter that hides the rows.
    tab.get_by_role("button", name="Highlight layers").click()
    expect(tab.locator(".name.marked")).to_have_text(CUT)
    expect(name(tab, CUT[0])).to_be_in_viewport()

    tab.locator(".rows").evaluate("list => list.scrollTop = 0")
    expect(name(tab, "encoder.weight")).to_be_attached()
    tab.locator(".minimap .mark").scroll_into_view_if_needed()
    mark, all_rows = tab.locator(".minimap .mark").bounding_box(), tab.get_by_label("All rows").bounding_box()
    page.mouse.click(all_rows["x"] + 50, mark["y"] + 1)
    expect(tab.get_by_role("tooltip")).to_contain_text(f"{CUT[0]}no gradient")
    expect(tab.locator(".name.marked")).to_have_text(CUT)


def test_highlighting_brings_a_last_row_into_view_with_its_name_every_time(page, address):
    page.set_viewport_size({"width": 800, "height": 600})
    tab = open_alone(page, address)
    choose(tab, "listed")
    for _ in range(2):
        tab.locator(".rows").evaluate("list => list.scrollTop = 0")
        expect(name(tab, "encoder.0.weight")).to_be_attached()
        expect(name(tab, "extra.297")).to_have_count(0)
        tab.get_by_role("button", name="Highlight layers").click()
        expect(tab.locator(".name.marked")).to_have_text(["extra.297"])
        expect(name(tab, "extra.297")).to_be_in_viewport(ratio=0.9)


def test_a_thin_line_of_zeros_keeps_its_texture_in_every_row_of_pixels(page, address):
    script = """canvas => Array.from({length: canvas.height}, (_, y) =>
        new Set(new Uint32Array(canvas.getContext("2d").getImageData(20, y, 8, 1).data.buffer)).size)"""
    tab = open_alone(page, address)
    choose(tab, "listed")
    expect(tab.locator(".minimap")).to_contain_text("all 302 rows")
    for theme in ("dark", "light"):
        tab.locator("body").evaluate("(body, name) => body.className = name", f"{theme}-mode")
        expect(tab.locator("html")).to_have_attribute("data-theme", theme)
        colours = tab.get_by_label("All rows").evaluate(script)
        # Of 75 lines of two pixels, the 27th has the zeros, and the last is hatched.
        assert [y for y, count in enumerate(colours) if count > 1] == [52, 53, 148, 149]


def test_shared_rows_of_format_1_say_whom_they_stand_for(page, address):
    tab = open_alone(page, address)
    choose(tab, "old")
    expect(tab.locator(".caption")).to_contain_text("only the worst of every 2 parameters")
    tip = point_at(page, tab, "unused … encoder.0.weight", 0.5)
    expect(tip).to_contain_text("unused … encoder.0.weightno gradient")
    expect(tip).to_contain_text("the worst of 2")
    # That release wrote the same for a crash.
    expect(tab.locator(".verdict")).to_contain_text("how it ended was not recorded")
    expect(tab.locator(".verdict .dot")).to_have_class("dot ")

    choose(tab, "old_and_new")
    expect(tab.locator(".name")).to_have_count(4)
    expect(point_at(page, tab, "encoder.0.weight", 0)).to_contain_text("≈")
