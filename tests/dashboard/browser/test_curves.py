"""The loss, the learning rate and the findings' flags above the heat map, in Chromium."""

import math

import pytest
from dashboard.browser.using import choose, train
from dashboard.viewing import open_alone, tensorboard
from kit import Classifier, scheduled, with_loss
from playwright.sync_api import expect
from torch.nn.functional import cross_entropy

from lightning_gradguard import GradGuard, NonFinite

STEPS, CUT_AT = 240, 100


class CutLate(Classifier):
    def forward(self, x):
        features = self.encoder(x)
        return self.head(features.detach() if self.global_step >= CUT_AT else features)


@pytest.fixture(scope="module")
def address(browser, tmp_path_factory):
    def known(model, x, y):
        return model(x).sum() * 0 + (math.nan if model.global_step == 7 else 20.0 - model.global_step)

    logs = tmp_path_factory.mktemp("logs")
    train(logs, "late", scheduled(lambda step: 0.5 if step == 60 else 1, base=CutLate), GradGuard(), STEPS)
    train(logs, "softmax", with_loss(lambda model, x, y: cross_entropy(model(x).softmax(1), y)), GradGuard(), 20)
    train(logs, "known", with_loss(known), NonFinite(), 10)
    with tensorboard(logs) as address:
        yield address


def x_of(tab, step, steps):
    """The middle of a step on the heat map."""
    cells = tab.get_by_role("img").bounding_box()
    return cells["x"] + cells["width"] * (step + 0.5) / steps


def read(page, tab, chart, step, steps):
    box = tab.get_by_role("figure", name=chart, exact=True).bounding_box()
    page.mouse.move(x_of(tab, step, steps), box["y"] + box["height"] / 2)
    return tab.get_by_role("tooltip")


def test_the_loss_lies_on_the_maps_axis_and_a_nan_shows(page, address):
    tab = open_alone(page, address)
    choose(tab, "known")
    expect(tab.locator("header")).to_contain_text("ended at step 9")
    expect(read(page, tab, "loss", 3, 10)).to_have_text("loss17step 3")
    expect(read(page, tab, "loss", 7, 10)).to_have_text("lossNaN or Infstep 7")
    stripe = tab.locator(".not-finite").bounding_box()
    assert stripe["x"] + stripe["width"] / 2 == pytest.approx(x_of(tab, 7, 10), abs=1)
    script = "line => [0, 50].map(along => line.getPointAtLength(along).y)"
    start, later = tab.get_by_role("figure", name="loss").locator(".mean").evaluate(script)
    assert start < later


def test_the_rate_of_a_single_step_shows_and_a_flag_stands_where_the_fault_began(page, address):
    tab = open_alone(page, address)
    choose(tab, "late")
    flag = tab.locator(".flag", has_text="no-gradient")
    assert flag.get_attribute("title").startswith(f"began at step {CUT_AT}, found at step 1")
    assert flag.bounding_box()["x"] == pytest.approx(x_of(tab, CUT_AT, STEPS), abs=1)
    assert tab.locator(".onset-lines .error").bounding_box()["x"] == pytest.approx(x_of(tab, CUT_AT, STEPS), abs=1)
    for step, rate in [(59, "0.01"), (60, "5e-3"), (61, "0.01")]:
        expect(read(page, tab, "learning rate", step, STEPS)).to_have_text(f"Adam{rate}step {step}")


def test_a_finding_without_layers_leads_to_its_flag_and_back(page, address):
    page.set_viewport_size({"width": 800, "height": 500})
    tab = open_alone(page, address)
    choose(tab, "softmax")
    card, flag = (tab.locator(kind, has_text="loss-input") for kind in ("article", ".flag"))
    expect(flag).to_have_class("flag warning")
    expect(flag).not_to_be_in_viewport()
    card.get_by_role("button", name="Show on curves").click()
    expect(flag).to_have_class("flag warning selected")
    expect(flag).to_be_in_viewport()
    expect(card).not_to_be_in_viewport()
    flag.click()
    expect(card).to_be_in_viewport()
