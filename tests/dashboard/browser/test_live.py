"""The tab while training goes on, in Chromium."""

from dashboard.browser.using import point_at, train
from dashboard.viewing import open_alone, tensorboard
from kit import ForgottenEncoder
from playwright.sync_api import expect

from lightning_gradguard import Check, GradGuard, Symptom

SELECT = "node => getSelection().selectAllChildren(node)"
SELECTED = "() => getSelection().toString()"


class Early(Check):
    codes = ("odd",)

    def examine(self, window):
        yield Symptom(code="odd", severity="warning", message="copy these words")


def test_the_tab_starts_empty_and_follows_training_without_disturbing_its_reader(page, tmp_path):
    def seen_at(step):
        expect(tab.locator("header")).to_contain_text(f"at step {step}")

    def selected():
        return tab.locator("body").evaluate(SELECTED)

    class Watched(ForgottenEncoder):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 1:
                expect(tab.get_by_role("article")).to_have_count(1)
                expect(point_at(page, tab, "head.bias", 0.99)).to_contain_text("step 0")
                tab.locator("article h3").evaluate(SELECT)
            if self.global_step == 60:
                seen_at(59)
                # A worse finding has come before the selected one, and the pointer has not moved.
                expect(tab.locator("article .kind")).to_have_text(["stale-weights", "odd"])
                assert selected() == "copy these words"
                expect(tab.get_by_role("tooltip")).to_contain_text("step 59")
                tab.get_by_label("Checks").get_by_text("StaleWeights").evaluate(SELECT)
            if self.global_step == 70:
                seen_at(69)
                assert selected() == "StaleWeights"
                tab.locator(".name bdi").last.evaluate(SELECT)

    with tensorboard(tmp_path) as address:
        tab = open_alone(page, address)
        expect(tab.get_by_text("No GradGuard data")).to_be_visible()
        train(tmp_path, "live", Watched(), GradGuard(extra_checks=[Early()]), steps=80)
        expect(tab.locator("header")).to_contain_text("ended at step 79")
        assert selected() == "head.bias"
        expect(tab.get_by_text("No GradGuard data")).to_be_hidden()
        page.goto("about:blank")
