import json
import re

import pytest
from kit import ENCODER, Classifier, FlatEncoder, ForgottenEncoder, fit, only, watch

from lightning_gradguard import GradGuard, Location, Symptom
from lightning_gradguard.engine.ignore import IgnoreList


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("stale-weights", []),
        ("encoder", []),
        (["encoder.*"], []),
        (("stale-weights:encoder",), []),
        (["encoder.0.weight", "stale-weights:*.bias"], []),
        ("*.bias", [ENCODER[:1]]),
        ("no-gradient:encoder", [ENCODER]),
        (["constant-loss", "head", "enc"], [ENCODER]),
    ],
    ids=str,
)
def test_ignored_subjects_leave_a_finding_and_an_empty_one_is_dropped(ignore, left, capsys):
    guard = watch(GradGuard(ignore=ignore), ForgottenEncoder())
    assert [finding.subjects for finding in guard.findings] == left
    assert capsys.readouterr().err.count("error[stale-weights]") == len(left)


def test_an_ignored_finding_triggers_no_action():
    assert fit(ForgottenEncoder(), GradGuard(ignore="encoder", action="raise")).global_step == 60


def test_the_entry_that_a_warning_offers_silences_it():
    def findings(**settings):
        return watch(GradGuard(**settings), FlatEncoder()).findings

    offered = re.search(r"ignore=(\[.*\])", only(findings()).hint)[1]
    assert findings(ignore=json.loads(offered)) == []


def test_only_entries_that_never_matched_are_noted_in_the_summary(capsys):
    fit(ForgottenEncoder(), GradGuard(ignore=["encoder", "haed"]))
    remark = only([line for line in capsys.readouterr().err.splitlines() if "never matched" in line])
    assert "`haed` never matched; did you mean `head`" in remark


def test_a_code_spelt_with_an_underscore_is_pointed_out(capsys):
    fit(Classifier(), GradGuard(ignore="constant_loss"), steps=1)
    assert "did you mean `constant-loss`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("comment", "silenced"),
    [
        ("# gradguard: ignore", True),
        ("# noqa  #gradguard:ignore", True),
        ("# gradguard: ignore[no-gradient]", True),
        ("# gradguard: ignore[stale-weights, no-gradient]", True),
        ("# gradguard: ignore[zero-gradient]", False),
        ("# gradguard: ignore [zero-gradient]", False),
        ("# gradguard: ignored", False),
        ("# type: ignore", False),
    ],
)
def test_a_comment_on_the_blamed_line_silences_its_codes(comment, silenced):
    location = Location("model.py", 1, source=f"x = x.detach()  {comment}")
    symptom = Symptom(code="no-gradient", severity="error", message="", subjects=["a"], location=location)
    assert IgnoreList().remaining_subjects(symptom) == (None if silenced else ["a"])
