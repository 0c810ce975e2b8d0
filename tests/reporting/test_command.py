"""`python -m lightning_gradguard report`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kit import Classifier, ForgottenEncoder, only, watch
from lightning.pytorch.loggers import CSVLogger

from lightning_gradguard import GradGuard
from lightning_gradguard.__main__ import main

FORMAT_1 = Path(__file__).parents[1] / "dashboard" / "format_1" / "gradguard.json"


def run(model, name):
    return watch(GradGuard(verbose=False), model, logger=CSVLogger("logs", name=name))


def test_it_prints_each_run_and_fails_on_an_open_error_without_importing_torch():
    healthy, broken = run(Classifier(), "healthy"), run(ForgottenEncoder(), "broken")
    command = [sys.executable, "-X", "importtime", "-m", "lightning_gradguard", "report", "logs"]
    process = subprocess.run(command, capture_output=True, text=True)
    parts = [f"== {Path('logs/healthy/version_0')}", healthy.summary(), f"== {Path('logs/broken/version_0')}"]
    parts += [only(broken.findings), broken.summary()]
    assert (process.returncode, process.stdout) == (1, "".join(f"{part}\n\n" for part in parts))
    assert not {"torch", "numpy", "lightning"} & set(process.stderr.split())
    assert main(["report", "logs/healthy"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_the_first_release_is_read_however_it_was_saved(encoding, capsys):
    Path("gradguard.json").write_text(FORMAT_1.read_text(), encoding=encoding, newline="\r\n")
    assert main(["report", "."]) == 1
    assert f"GradGuard: {json.loads(FORMAT_1.read_text())['headline']}" in capsys.readouterr().out


def test_a_run_that_has_not_ended_says_so_and_its_text_cannot_steer_the_terminal(capsys):
    report = json.loads(FORMAT_1.read_text()) | {"final": False, "remarks": ["\x1b[2J"], "a later key": 1}
    Path("gradguard.json").write_text(json.dumps(report))
    main(["report", "gradguard.json"])
    text = capsys.readouterr().out
    assert ("still running, or killed" in text, "\x1b" in text) == (True, False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no gradguard.json"),
        ("{", "cannot be read"),
        ("[]", "is not a report"),
        ('{"format": 9}', "format 9"),
    ],
)
def test_no_readable_report_is_status_2_unless_another_has_an_error(content, message, capsys):
    Path("logs").mkdir()
    if content:
        Path("logs/gradguard.json").write_text(content)
    assert main(["report", "logs"]) == 2
    assert message in capsys.readouterr().err
    shutil.copytree(FORMAT_1.parent, "logs/other")
    assert main(["report", "logs"]) == 1
