"""Locations for people: carets, libraries, notebooks, comments and edited files."""

import linecache
import runpy
import sys

import pytest
import torch
from kit import Classifier, alerts, only, watch
from torch import nn

from lightning_gradguard import GradGuard, explain

STOP = "def stop(h):\n    return 2 * h.detach() + 1{comment}\n"
needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python gives no columns")


def load(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["stop"]


def cell(name, text):
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"torch": torch}
    exec(compile(text, name, "exec"), scope)
    return scope["stop"]


def through(stop):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    return explain(net, lambda: net[1](stop(net[0](torch.randn(8, 4)))).square().mean())


@needs_columns
@pytest.mark.parametrize(
    ("body", "carets"),
    [
        ("return 2 * h.detach() + 1", "           ^^^^^^^^^^"),
        ("return len('é') * h.data", "                  ^^^^^^"),
        ("return len('字') * h.data", "                   ^^^^^^"),
    ],
)
def test_carets_stand_under_the_expression(tmp_path, body, carets):
    printed = str(only(through(load(tmp_path / "net.py", f"def stop(h):\n\t{body}\n"))))
    assert f"--> net.py:2 in stop\n  |\n2 | {body}\n  | {carets} " in printed


@needs_columns
def test_in_a_chain_over_several_lines_the_cutting_call_is_shown(tmp_path):
    text = "def stop(h):\n    return (\n        h.tanh()\n        .detach()\n        .mul(2)\n    )\n"
    location = only(through(load(tmp_path / "net.py", text))).location
    assert (location.line, location.source) == (4, ".detach()")


def test_a_cut_in_a_library_gives_the_users_call_and_its_own_line(tmp_path):
    library = load(tmp_path / "site-packages" / "layers.py", STOP.format(comment=""))
    own = load(tmp_path / "net.py", "def stop(library, h):\n    h = h * 2\n    return library(h)\n")
    finding = only(through(lambda h: own(library, h)))
    assert (finding.severity, finding.location.source) == ("warning", "return library(h)")
    assert "layers.py:2 in stop: the gradient stops here\nreturn 2 * h.detach()" in finding.notes[0]


def test_a_comment_on_the_users_call_silences_a_cut_in_a_library(tmp_path):
    library = load(tmp_path / "site-packages" / "layers.py", STOP.format(comment=""))
    own = load(tmp_path / "net.py", "def stop(library, h):\n    return library(h)  # gradguard: ignore\n")
    assert not through(lambda h: own(library, h))


@pytest.mark.parametrize(
    ("comment", "count"),
    [("", 1), ("ignore", 0), ("ignore[no-gradient]", 0), ("ignore[zero-gradient]", 1)],
)
def test_a_comment_silences_its_line(tmp_path, comment, count):
    assert len(through(load(tmp_path / "net.py", STOP.format(comment=f"  # gradguard: {comment}")))) == count


@pytest.mark.parametrize("name", ["<ipython-input-3-5f2a>", "/nowhere/ipykernel_7/1234.py"])
def test_a_notebook_cell_has_an_excerpt(name):
    location = only(through(cell(name, STOP.format(comment="")))).location
    assert (location.file, location.line, location.source) == (name, 2, "return 2 * h.detach() + 1")


def test_a_block_in_a_notebook_cell_is_found():
    stop = cell("<cell 4>", "def stop(h):\n    with torch.inference_mode():\n        h = h * 2\n    return h.clone()\n")
    assert only(through(stop)).location.source == "with torch.inference_mode():"


def test_code_without_source_has_a_line_but_no_excerpt():
    scope = {}
    exec(STOP.format(comment=""), scope)
    location = only(through(scope["stop"])).location
    assert (location.line, location.source) == (2, "")


@pytest.mark.parametrize("edited", ["# new\n" + STOP, STOP.replace(".detach()", ".negate()"), "def (", ""])
@pytest.mark.parametrize(("edit_at", "excerpt"), [(None, ""), (10, "return 2 * h.detach() + 1")])
def test_a_file_edited_during_the_run_never_shows_the_new_text(tmp_path, edited, edit_at, excerpt):
    stop = load(tmp_path / "net.py", STOP.format(comment=""))

    if edit_at is None:  # before training
        (tmp_path / "net.py").write_text(edited.format(comment=""))

    class Edited(Classifier):
        def forward(self, x):
            if self.global_step == edit_at:
                (tmp_path / "net.py").write_text(edited.format(comment=""))
            h = self.encoder(stop(x))
            return self.head(stop(h) if self.global_step >= 12 else h)

    location = only(alerts(watch(GradGuard(gradcheck=False), Edited(), steps=100))).location
    assert (location.line, location.source) == (2, excerpt)


def test_a_reloaded_file_shows_its_new_text_and_heeds_a_new_comment(tmp_path):
    assert only(through(load(tmp_path / "net.py", STOP.format(comment="")))).location.line == 2
    location = only(through(load(tmp_path / "net.py", "def stop(h):\n    return h.data\n"))).location
    assert location.source == "return h.data"
    assert not through(load(tmp_path / "net.py", "def stop(h):\n    return h.data  # gradguard: ignore\n"))
