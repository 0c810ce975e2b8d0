"""Golden files make a change of layout show up in review. `UPDATE_GOLDEN=1` rewrites them."""

from kit import golden

from lightning_gradguard import Finding, Location, ProbeResult
from lightning_gradguard.findings import CheckStatus
from lightning_gradguard.reporting.markdown import render
from lightning_gradguard.reporting.report import Report
from lightning_gradguard.reporting.terminal import Terminal

FINDINGS = [
    Finding(code="constant-loss", severity="info", message="the loss has stayed near 0.4", step=120),
    Finding(
        code="zero-gradient",
        severity="warning",
        message="the gradient of `gate` is exactly zero",
        step=50,
        resolved_step=90,
        location=Location("model.py", 7),
        hint="look for a dead ReLU\nor for a product with zero",
    ),
    Finding(
        code="no-gradient",
        severity="error",
        message="12 parameters of `encoders` get no gradient",
        step=3,
        location=Location("model.py", 38, "Model.capture", "self.captured = output.detach()", (16, 31)),
        label="the gradient stops here",
        notes=("this value reaches the loss at model.py:58, but nothing flows back through it",),
        hint="keep `output` attached, and detach only the copy that you log",
    ),
]
REPORT = Report(
    step=129,
    batches=130,
    ending="finished",
    findings=FINDINGS,
    probes=[ProbeResult(subject="head", verdict="passed", reason="the gradients agree", seconds=0.0123)],
    checks=[
        CheckStatus("ConstantLoss", "passed", "with 1 info"),
        CheckStatus("MissingGradients", "found", "no-gradient, zero-gradient"),
        CheckStatus("StaleWeights", "too few steps", "130 of 200"),
        CheckStatus("GradCheck", "skipped", "no modules are named"),
        CheckStatus("UnclearedGradients", "skipped", "Lightning clears the gradients itself", applies=False),
    ],
    trains=["trainable: 0.5% of 124M weights: 14 of `blocks.*.adapter`", "the output layer `head` is frozen"],
    remarks=["`ignore` entry `techer` never matched"],
)


def test_the_terminal_shows_findings_and_summary_as_agreed(capsys):
    Terminal().announce(FINDINGS)
    Terminal().publish(REPORT)
    text = capsys.readouterr().err
    assert text == golden("terminal.txt", text)


def test_the_text_tab_shows_the_worst_open_finding_first():
    text = render(REPORT) + "\n"
    assert text == golden("report.md", text)


def test_control_characters_do_not_reach_the_terminal(capsys):
    Terminal().announce([Finding(code="odd", severity="info", message="a\x1b[2J\rb")])
    assert r"a\x1b[2J\rb" in capsys.readouterr().err
