"""What IPython makes of the summary, the guard and a finding."""

import copy
from html.parser import HTMLParser

import pytest
from IPython.core.formatters import DisplayFormatter
from kit import Classifier, only, watch

from lightning_gradguard import GradGuard

NAME = "<img src=x>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def guard():
    model = Classifier()
    model.add_module(NAME, copy.deepcopy(model.head))
    return watch(GradGuard(verbose=False), model)


@pytest.mark.parametrize("choose", [GradGuard.summary, lambda guard: guard, lambda guard: only(guard.findings)])
def test_each_shows_the_finding_and_the_users_names_stay_text(guard, choose):
    shown, _ = DisplayFormatter().format(choose(guard))
    page, finding = Page(shown["text/html"]), only(guard.findings)
    assert NAME in finding.message
    assert (str(finding) in page.text, "img" in page.tags, finding.message in shown["text/plain"]) == (
        True,
        False,
        True,
    )


def test_the_summary_is_the_one_that_was_printed(capsys):
    guard = watch(GradGuard(), Classifier())
    assert capsys.readouterr().err.endswith(f"\n{guard.summary()}\n")
    assert str(copy.deepcopy(guard).summary()) == str(guard.summary())


def test_before_any_training_it_gives_no_all_clear():
    assert str(GradGuard().summary()) == "GradGuard: no findings, and no training on record"
