"""The code, YAML, links and output in the manual are real."""

import re
import textwrap
from pathlib import Path

import digits
import lightning as L
import pytest
import torch
from kit import Classifier, classification, only

import lightning_gradguard
from lightning_gradguard import GradGuard
from lightning_gradguard.testing import assert_trains

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    pages = [page for page in PAGES if page.name != "findings.md"]  # its examples have tests of their own
    found = [(page.name, text) for page in pages for text in pattern.findall(page.read_text(encoding="utf-8"))]
    return [pytest.param(text, id=f"{name}-{index}") for index, (name, text) in enumerate(found)]


def run(code):
    """A snippet may take a Trainer, a model and its data for granted. Tests that it defines are called."""
    given = {"Trainer": L.Trainer, "model": Classifier(), "dataloader": classification(), "torch": torch}
    names = dict(given)
    exec(compile(code, "<manual>", "exec"), names)
    for test in (value for name, value in names.items() if name.startswith("test_")):
        test(*(given[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]))


@pytest.mark.parametrize("code", blocks("python"))
def test_python_in_the_manual_runs(code):
    run(code)


@pytest.mark.parametrize("name", [*lightning_gradguard.__all__, "assert_trains"])
def test_each_public_name_is_documented_and_its_example_runs(name):
    text = (assert_trains if name == "assert_trains" else getattr(lightning_gradguard, name)).__doc__
    assert text
    example = textwrap.dedent(text.partition("Example::")[2])
    if ">>> " in example:
        example = "\n".join(line[4:] for line in example.splitlines() if line.startswith((">>> ", "... ")))
    run(f"from lightning_gradguard import *\n{example}")


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml_in_the_manual_configures_a_run(text):
    Path("config.yaml").write_text(text)
    arguments = ["fit", "--config=config.yaml", "--trainer.max_steps=3", "--trainer.accelerator=cpu"]
    trainer = digits.main(arguments).trainer
    assert only([callback for callback in trainer.callbacks if isinstance(callback, GradGuard)]).findings == []


def test_the_output_in_the_readme_is_what_the_example_prints(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    arguments = ["--model.bug=detached_features", "--trainer.max_steps=9", f"--trainer.default_root_dir={tmp_path}"]
    trainer = digits.main(["fit", "--trainer.accelerator=cpu", *arguments]).trainer
    guard = only([callback for callback in trainer.callbacks if isinstance(callback, GradGuard)])
    printed = str(only(guard.findings))
    # Before Python 3.11 there are no columns and no qualified names.
    wanted = [line for line in printed.splitlines() if hasattr(run.__code__, "co_positions") or line[3:4] == "="]
    assert "\n".join(wanted) in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
