import io
import logging
import os
import re
import signal
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from kit import Classifier, ForgottenEncoder, fit, only, watch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from lightning_gradguard import GradGuard

HEADLINE = "error[stale-weights]"


@pytest.fixture
def printed(capsys):
    return lambda: "".join(capsys.readouterr())


@pytest.fixture
def add_handler():
    added = []

    def add(name, handler):
        added.append((logging.getLogger(name), handler))
        logging.getLogger(name).addHandler(handler)

    yield add
    for logger, handler in added:
        logger.removeHandler(handler)
        handler.close()


def test_a_lasting_fault_is_printed_once_and_whole(printed):
    guard = watch(GradGuard(), ForgottenEncoder(), steps=200)
    text = printed()
    assert text.count(HEADLINE) == 1
    assert str(only(guard.findings)) in text


@pytest.mark.parametrize("make_bar", [TQDMProgressBar, RichProgressBar])
def test_a_finding_gets_lines_of_its_own_beside_a_progress_bar(make_bar, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # makes Rich draw as on a terminal
    monkeypatch.setattr("rich._console", None)  # the bar reconfigures this global console
    guard, screen = GradGuard(), io.StringIO()
    with redirect_stdout(screen), redirect_stderr(screen):
        fit(ForgottenEncoder(), guard, make_bar(), enable_progress_bar=True)
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", screen.getvalue()).splitlines()
    start = only([index for index, line in enumerate(lines) if HEADLINE in line])
    block = str(only(guard.findings)).splitlines()
    assert lines[start : start + len(block)] == block
    assert any("30/30" in line for line in lines[start:])
    assert only([line for line in lines if "GradGuard: " in line]).startswith("GradGuard: 1 error")


def test_a_file_handler_gets_the_finding_and_the_terminal_still_does(printed, add_handler):
    handler = logging.FileHandler("run.log")
    handler.setFormatter(logging.Formatter("%(name)s %(levelname)s %(message)s"))
    add_handler("lightning_gradguard", handler)
    fit(ForgottenEncoder(), GradGuard())
    assert Path("run.log").read_text().count(f"lightning_gradguard ERROR {HEADLINE}") == 1
    assert printed().count(HEADLINE) == 1


@pytest.mark.parametrize("name", ["", "lightning_gradguard"], ids=["root", "own"])
@pytest.mark.parametrize("level", ["NOTSET", "WARNING", "CRITICAL"])
def test_a_console_handler_neither_doubles_nor_hides_anything(name, level, printed, add_handler):
    handler = logging.StreamHandler()
    handler.setLevel(level)
    add_handler(name, handler)
    fit(ForgottenEncoder(), GradGuard())
    text = printed()
    assert (text.count(HEADLINE), text.count("GradGuard: 1 error")) == (1, 1)


def test_the_summary_gives_each_open_finding_and_what_passed_and_leaves_out_what_cannot_apply(printed):
    finding = only(watch(GradGuard(), ForgottenEncoder(), steps=130).findings)
    _, line, passed, trains = printed().partition("GradGuard: ")[2].splitlines()
    assert line == f"  {finding.location}: error: {finding.message} (stale-weights)"
    assert passed.startswith("  passed: ConstantLoss, MissingGradients, GradCheck, ")
    assert ("UnclearedGradients" in passed, trains) == (False, "  trainable: all 195 weights")


def test_a_short_run_gets_no_all_clear(printed):
    fit(Classifier(), GradGuard(), steps=12)
    text = printed()
    assert "MissingGradients: too few steps (12 of 50)" in text
    assert not re.search("passed: .*(ConstantLoss|StaleWeights)", text)


@pytest.mark.parametrize("on_console", [False, True])
def test_a_guard_that_is_not_verbose_prints_nothing_and_finds_the_same(printed, add_handler, on_console):
    add_handler("", logging.StreamHandler() if on_console else logging.FileHandler("run.log"))
    guard = watch(GradGuard(verbose=False), ForgottenEncoder())
    assert not re.search("stale-weights|GradGuard", printed())
    assert only(guard.findings).code == "stale-weights"
    assert on_console or HEADLINE in Path("run.log").read_text()


def test_the_summary_follows_an_exception_and_leaves_it_alone(printed):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) + 1 / (12 - self.global_step)

    with pytest.raises(ZeroDivisionError):
        fit(Model(), GradGuard())
    assert " ".join(printed().split()).count("MissingGradients: too few steps (12 of 50)") == 1


INTERRUPTED = """
import os, signal, sys
from kit import ForgottenEncoder, fit
from lightning_gradguard import GradGuard

class Model(ForgottenEncoder):
    def on_after_backward(self):
        if self.global_step == 55:
            os.kill(os.getpid(), int(sys.argv[1]))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
fit(Model(), GradGuard(), steps=500)
print("went on")
"""


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_the_summary_follows_a_signal(number, run_script):
    Path("train.py").write_text(INTERRUPTED)
    process = run_script("train.py", int(number), path=[Path(__file__).parents[1]])
    text = process.stdout + process.stderr
    assert (text.count(HEADLINE), text.count("GradGuard: 1 error after 56 batches")) == (1, 1), text
    assert "went on" not in text
