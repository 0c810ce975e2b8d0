"""docs/findings.md is what the rules say of themselves, and their examples do what it says."""

import re
import runpy
from pathlib import Path

import findings_page
import lightning as L
import pytest
from kit import QUIET, golden, only
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gradguard import GradGuard
from lightning_gradguard.guard import CODES

EXAMPLES = [pytest.param(code, text, id=code) for code, text in findings_page.examples()]


def findings_of(example, name):
    path = Path("example.py").resolve()
    path.write_text(f"{findings_page.BASE}\n\n{example}")
    trainer = L.Trainer(**QUIET | {"logger": TensorBoardLogger("logs")}, max_steps=150)
    trainer.fit(runpy.run_path(str(path))[name]())
    return only([callback for callback in trainer.callbacks if isinstance(callback, GradGuard)]).findings


def wording(finding):
    """Without the numbers, which differ between machines, and the carets, which Python 3.10 cannot place."""
    text = re.sub(r"(?<![\w.])\d+([.,]\d+)*(e[-+]?\d+)?", "N", str(finding))
    text = re.sub(r"(?m)^ {12,}\S.*\n", "", text)  # a traceback's frames
    return re.sub(r"(?m)^ *(N )?\| *(\^+ ?)?", "| ", text).replace("| \n", "") + "\n"


def test_the_page_is_current():
    assert findings_page.PAGE.read_text(encoding="utf-8") == findings_page.page(), "run scripts/findings_page.py"


def test_every_code_that_one_process_can_show_has_an_example():
    assert {code for code, _ in findings_page.examples()} == set(CODES) - {"replica-drift"}


@pytest.mark.parametrize(("code", "example"), EXAMPLES)
def test_the_broken_example_gets_its_finding_on_the_marked_line(code, example):
    finding = only(findings_of(example, "Broken"))
    assert finding.code == code
    if "# blamed" in example:
        assert finding.location.source.endswith("# blamed")
    earlier = [text for each, text in findings_page.examples() if each == code].index(example)
    assert wording(finding) == golden(f"{code}{f'-{earlier + 1}' * bool(earlier)}.txt", wording(finding))


@pytest.mark.parametrize(("code", "example"), EXAMPLES)
def test_the_repaired_example_gets_none(code, example):
    assert findings_of(example, "Repaired") == []
