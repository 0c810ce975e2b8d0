import json
from dataclasses import replace

import pytest
from kit import only

from lightning_gradguard import Location, Recovery, Symptom
from lightning_gradguard.engine.diagnosis import Diagnosis
from lightning_gradguard.engine.ignore import IgnoreList


def cut(*subjects, severity="warning", line=1, **details):
    message = "{subjects} {gets|get} no gradient"
    location = Location("model.py", line)
    return Symptom(
        code="no-gradient", severity=severity, message=message, subjects=subjects, location=location, **details
    )


FLAT = Symptom(code="constant-loss", severity="warning", message="the loss is flat", follows=("*",))


def having_heard(*signals):
    diagnosis = Diagnosis(IgnoreList())
    diagnosis.hear(signals, step=0)
    return diagnosis


def test_a_symptom_said_again_is_no_news():
    diagnosis = having_heard(cut("a"))
    assert diagnosis.hear([cut("a")], step=500) == []
    assert (only(diagnosis.findings).step, only(diagnosis.findings).message) == (0, "`a` gets no gradient")


def test_one_line_is_one_finding_and_another_line_another():
    findings = having_heard(cut("a"), cut("b"), cut("c", line=2)).findings
    assert [finding.message for finding in findings] == ["`a` and `b` get no gradient", "`c` gets no gradient"]


def test_severity_rises_with_an_announcement_and_never_drops():
    diagnosis = having_heard(cut("a"))
    assert only(diagnosis.hear([cut("a", severity="error")], step=1)).severity == "error"
    assert diagnosis.hear([cut("a", severity="info")], step=2) == []
    assert only(diagnosis.findings).severity == "error"


def test_a_symptom_becomes_a_note_on_a_cause_that_comes_soon_after():
    diagnosis = having_heard(FLAT)
    finding = only(diagnosis.hear([cut("a")], step=5))
    assert diagnosis.findings == [finding]
    assert "the loss is flat" in only(finding.notes)


def test_a_symptom_stops_waiting_and_a_later_cause_mentions_it():
    diagnosis = having_heard(FLAT)
    assert only(diagnosis.hear([], step=50)).code == "constant-loss"
    assert "constant-loss" in only(only(diagnosis.hear([cut("a")], step=90)).notes)
    assert len(diagnosis.findings) == 2


def test_nothing_waits_when_training_ends():
    assert only(having_heard(FLAT).hear([], step=1, patient=False)).code == "constant-loss"


def test_info_contained_and_resolved_findings_explain_nothing():
    diagnosis = having_heard(
        cut("a", severity="info"), cut("b", line=2, contained=True), cut("c", line=3), Recovery("no-gradient", ["c"])
    )
    assert only(diagnosis.hear([FLAT], step=1, patient=False)).code == "constant-loss"


def test_a_finding_that_cannot_stop_learning_explains_no_flat_loss():
    named = Symptom(code="bad-name", severity="warning", message="a silly name", subjects=["a"])
    assert only(having_heard(named).hear([FLAT], step=1, patient=False)).code == "constant-loss"


def test_a_symptom_that_ends_while_it_waits_is_never_reported():
    assert having_heard(FLAT, Recovery("constant-loss")).hear([], step=50) == []


def test_a_finding_is_resolved_only_when_all_its_subjects_are():
    diagnosis = having_heard(cut("a", "b"))
    diagnosis.hear([Recovery("no-gradient", ["a"]), Recovery("zero-gradient")], step=10)
    assert only(diagnosis.findings).resolved_step is None
    diagnosis.hear([Recovery("no-gradient", ["b"])], step=20)
    assert (only(diagnosis.findings).resolved_step, only(diagnosis.findings).subjects) == (20, ("a", "b"))


def test_a_fault_that_comes_and_goes_does_not_fill_the_memory_or_push_out_an_open_one():
    diagnosis = having_heard(cut("lasting", line=2))
    for step in range(1000):
        diagnosis.hear([cut("a"), Recovery("no-gradient", ["a"])], step)
    assert len(diagnosis.findings) < 500
    assert diagnosis.findings[0].subjects == ("lasting",)


def test_findings_survive_as_plain_data_and_are_announced_once_more():
    before, after = having_heard(cut("a"), FLAT), having_heard()
    after.restore(json.loads(json.dumps(before.state())))
    assert after.findings == after.inherited == before.findings
    assert after.hear([cut("a")], step=9) == before.findings
    assert after.hear([cut("a")], step=10) == after.inherited == []


def test_a_finding_that_grows_is_announced_again():
    assert only(having_heard(cut("a")).hear([cut("a", "b")], step=10)).subjects == ("a", "b")
    assert having_heard(cut("a", severity="info")).hear([cut("b", severity="info")], step=10) == []


@pytest.mark.parametrize("line", [1, 2])
def test_a_finding_stays_open_while_another_rule_holds_it(line):
    diagnosis = having_heard(cut("a", rule="one"), replace(cut("a", line=line, rule="other"), hint="of the other"))
    diagnosis.hear([Recovery("no-gradient", ["a"], rule="one")], step=5)
    assert only(diagnosis.findings).resolved_step is None
    assert (diagnosis.findings[0].location.line, "of the other" in diagnosis.findings[0].hint) == (line, True)
    diagnosis.hear([Recovery("no-gradient", ["a"], rule="other")], step=6)
    assert only(diagnosis.findings).resolved_step == 6


def test_a_finding_stays_open_while_another_rank_holds_it():
    diagnosis = having_heard(cut("a", ranks=(0,)), cut("a", ranks=(1,)))
    diagnosis.hear([Recovery("no-gradient", ["a"], ranks=(0,))], step=5)
    diagnosis.hear([Recovery("no-gradient", ["a"], ranks=(1,))], step=6)
    assert only(diagnosis.findings).resolved_step == 6


def test_a_line_that_another_rule_finds_later_joins_the_finding():
    diagnosis = having_heard(replace(cut("a", rule="one"), location=None))
    assert diagnosis.hear([cut("a", rule="other")], step=5) == []
    assert only(diagnosis.findings).location.line == 1


def test_a_recovery_closes_only_the_findings_of_its_rule():
    diagnosis = having_heard(cut("a", rule="one"), cut("b", line=2, rule="other"))
    diagnosis.hear([Recovery("no-gradient", rule="other")], step=5)
    assert [finding.resolved_step for finding in diagnosis.findings] == [None, 5]
