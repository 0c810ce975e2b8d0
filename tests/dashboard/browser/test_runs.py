"""The overview and the choice of run, in Chromium."""

import shutil

import pytest
from dashboard.browser.using import choose, train
from dashboard.viewing import open_alone, open_tab, tensorboard
from kit import Classifier, FlatEncoder, ForgottenEncoder
from playwright.sync_api import expect

from lightning_gradguard import GradGuard, NonFinite

ODD_NAME = "a&b=c #%<i>层"


class Crashing(Classifier):
    def on_train_end(self):
        raise KeyError


@pytest.fixture(scope="module")
def logs(browser, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")

    class Killed(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 12:
                shutil.copytree(logs / "version_0", logs / "killed")

    train(logs, "version_0", Killed(), NonFinite(), steps=14)
    train(logs, "version_1", ForgottenEncoder(), GradGuard(), steps=60)
    train(logs, ODD_NAME, FlatEncoder(), GradGuard(), steps=60)
    with pytest.raises(KeyError):
        train(logs, "version_2", Crashing(), NonFinite(), steps=2)
    return logs


@pytest.fixture(scope="module")
def address(logs):
    with tensorboard(logs) as address:
        yield address


def listed(tab, run):
    return tab.get_by_label("Overview").get_by_role("row", name=run)


def expect_version_1(tab):
    expect(tab.get_by_label("Run", exact=True)).to_have_value("version_1")
    expect(tab.get_by_role("article")).to_contain_text("stale-weights")


def test_the_overview_gives_each_runs_state_and_worst_finding(page, address):
    tab = open_alone(page, address)
    for run, tone, texts in [
        ("version_0", "dot good", ["No errors or warnings", "ended at step 13"]),
        ("version_1", "dot error", ["1 error", "stale-weights", "in no optimizer", "kit.py:"]),
        ("version_2", "dot error", ["The run crashed"]),
        (ODD_NAME, "dot warning", ["1 warning", "zero-gradient"]),
        ("killed", "dot ", ["so far", "last seen at step 9"]),
    ]:
        expect(listed(tab, run).locator(".dot")).to_have_class(tone)
        for text in texts:
            expect(listed(tab, run)).to_contain_text(text)
    expect(tab.locator("summary")).to_contain_text("5 runs2 broken1 in doubt1 clean1 undecided")
    listed(tab, "version_1").click()
    expect_version_1(tab)


def test_the_choice_survives_a_reload_and_travels_with_the_address(browser, page, address):
    tab = open_tab(page, address)
    choose(tab, "version_1")
    page.reload()
    expect_version_1(tab)

    choose(tab, ODD_NAME)
    with browser.new_page() as other:
        shared = open_alone(other, address, page.url[page.url.index("#") :])
        expect(shared.get_by_label("Run", exact=True)).to_have_value(ODD_NAME)
        expect(shared.get_by_role("article")).to_contain_text("zero-gradient")

    # A notebook loads its frame from the bare address again.
    expect(open_alone(page, address).get_by_role("article")).to_contain_text("zero-gradient")


def test_no_run_stands_in_for_one_that_is_gone_or_cannot_be_loaded(page, logs, tmp_path):
    def expect_nothing(headline):
        expect(tab.locator(".verdict")).to_have_text(headline)
        expect(tab.get_by_role("article")).to_have_count(0)
        expect(tab.get_by_label("Checks")).to_have_count(0)
        expect(tab.get_by_role("img")).to_be_hidden()

    copy = shutil.copytree(logs, tmp_path / "logs")
    with tensorboard(copy) as address:
        tab = open_alone(page, address)
        choose(tab, "version_1")
        expect_version_1(tab)
        shutil.move(copy / "version_1", tmp_path / "away")
        expect_nothing("version_1 is not in these logs")
        expect(tab.get_by_label("Run", exact=True)).to_have_value("version_1")
        shutil.move(tmp_path / "away", copy / "version_1")
        expect_version_1(tab)
    expect(tab.get_by_text("TensorBoard gives no answer")).to_be_visible()
    expect_version_1(tab)
    choose(tab, "version_0")
    expect_nothing("version_0 cannot be loaded")
