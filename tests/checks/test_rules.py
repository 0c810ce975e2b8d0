"""Rules are given plain records, so they are tested here without a Trainer or a model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from kit import only

from lightning_gradguard import Recovery, Symptom
from lightning_gradguard.checks.constant_loss.stuck_loss import StuckLoss
from lightning_gradguard.checks.gradcheck.wrong_gradient import WrongGradient
from lightning_gradguard.checks.gradient_scale.exploding import Exploding
from lightning_gradguard.checks.gradient_scale.vanishing import Vanishing
from lightning_gradguard.checks.missing_gradients.before_crash import BeforeCrash
from lightning_gradguard.checks.missing_gradients.cut_on_one_rank import CutOnOneRank
from lightning_gradguard.checks.missing_gradients.detached_term import DetachedTerm
from lightning_gradguard.checks.missing_gradients.hidden_cut import HiddenCut
from lightning_gradguard.checks.missing_gradients.no_backward import NoBackward
from lightning_gradguard.checks.missing_gradients.no_gradient import NoGradient
from lightning_gradguard.checks.missing_gradients.zero_gradient import ZeroGradient
from lightning_gradguard.checks.non_finite.buffers import NonFiniteBuffers
from lightning_gradguard.checks.non_finite.discarded import Discarded
from lightning_gradguard.checks.non_finite.loss import NonFiniteLoss
from lightning_gradguard.checks.non_finite.update import NonFiniteUpdate
from lightning_gradguard.checks.stale_weights.no_update import NoUpdate
from lightning_gradguard.checks.stale_weights.rebuilt_layer import RebuiltLayer
from lightning_gradguard.checks.uncleared_gradients.uncleared import Uncleared
from lightning_gradguard.engine.rule import Rule, per_parameter
from lightning_gradguard.engine.running_rule import RunningRule
from lightning_gradguard.evidence.crashes import NO_GRAPH, Crash
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import Graphs, LossGraph, Operation, behind
from lightning_gradguard.evidence.leftovers import Leftovers
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.non_finite import DiscardedGradient, NonFiniteStep, SpoiledBuffers
from lightning_gradguard.evidence.numerics import NO_GRADIENT
from lightning_gradguard.evidence.optimizers import Optimizers, OptimizerState, Rate
from lightning_gradguard.evidence.parameters import Parameters
from lightning_gradguard.evidence.probes import Probe, Probes
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.verdicts import Judgement
from lightning_gradguard.signals import TooEarly, Undecided

NAMES = ("a.weight", "b.weight", "c.weight")
ALL, NONE = np.ones(3, bool), np.zeros(3, bool)


def parameters_named(names):
    count = len(names)
    return Parameters(names, [(4, 4)] * count, ["float32"] * count, np.ones(count, bool), np.zeros(count, bool))


PARAMETERS = parameters_named(NAMES)
IDLE = Gradients(9, PARAMETERS, np.zeros(0, int), np.zeros(0), np.zeros((0, 3)), ALL, idle=10)


class Run:
    """Gives one rule windows of ten steps, which are healthy but for what a test changes."""

    def __init__(self, rule):
        self.rule, self.step = RunningRule("Rule", rule), 0

    def window(self, *records, norms=(1, 1, 1), moved=ALL, held=ALL, rate=0.1, losses=None, ratios=1e-3, **gradients):
        steps, self.step = np.arange(self.step, self.step + 10), self.step + 10
        moved, held, norms = np.array(moved, bool), np.array(held, bool), np.array(norms, float)
        group = np.flatnonzero(held).tolist(), Rate(0.1, (rate,), rate, 0)
        optimizer = OptimizerState("SGD", True, held, [group], 0, int(steps[-1]))
        rows = Gradients(int(steps[-1]), PARAMETERS, steps, np.ones(10), np.tile(norms, (10, 1)), held)
        evidence = [
            Model(),
            Traces(),
            Graphs(),
            replace(rows, **gradients),
            Updates(moved, moved * 1.0, ~moved, NONE, norms, moved * np.array(ratios), NONE, np.ones(3)),
            Optimizers(int(steps[-1]), PARAMETERS, [optimizer]),
            Losses(1 / (1 + steps) if losses is None else np.broadcast_to(losses, 10), steps),
            *records,
        ]
        return self.judge(*evidence)

    def windows(self, count, *records, **changes):
        return [signal for _ in range(count) for signal in self.window(*records, **changes)]

    def judge(self, *records):
        evidence = {type(record): record for record in (Model(), *records)}
        return self.rule.judge(evidence) if self.rule.is_due(evidence) else []


def graph(loss, **fields):
    return Graphs([LossGraph(0, [loss, *behind([loss]) - {loss}], **fields)])


def weight(name):
    return Operation("Parameter", (4, 4), parameter=name)


def layer(name, source=None):
    return Operation("Mm", (8, 4), [source, Operation("T", (4, 4), [weight(name)])])


def error_of(prediction):
    return Operation("MseLoss", (), [prediction, None])


HEALTHY = error_of(layer("c.weight", layer("b.weight", layer("a.weight"))))
WINDOW_RULES = [
    *(StuckLoss, Exploding, Vanishing, NoGradient, ZeroGradient, NoBackward, NoUpdate, NonFiniteLoss, Uncleared),
    *(DetachedTerm, HiddenCut, CutOnOneRank, RebuiltLayer),
]


@pytest.mark.parametrize("kind", WINDOW_RULES)
def test_on_healthy_evidence_a_rule_is_silent_suspects_nothing_and_passes(kind):
    run = Run(kind())
    for _ in range(20):
        assert (run.window(Leftovers(np.zeros(3)), graph(HEALTHY), averaged=True), run.rule.suspicions) == ([], [])
    assert (run.rule.judged, run.rule.progress, run.rule.doubt) == (True, None, None)


@pytest.mark.parametrize("kind", WINDOW_RULES)
def test_its_state_is_json_and_comes_back(kind):
    run, resumed = Run(kind()), Run(kind())
    run.windows(3, Leftovers(np.zeros(3)), norms=(NO_GRADIENT, 0, 1))
    resumed.rule.restore(json.loads(json.dumps(run.rule.state())))
    assert json.dumps(resumed.rule.state()) == json.dumps(run.rule.state())


@pytest.mark.parametrize(
    ("kind", "windows", "fault", "subjects"),
    [
        (NoGradient, 5, {"norms": (NO_GRADIENT, 1, 1), "moved": (0, 1, 1)}, ["a.weight"]),
        (ZeroGradient, 5, {"norms": (1, 0, 1)}, ["b.weight"]),
        (NoUpdate, 3, {"moved": (0, 1, 1), "held": (0, 1, 1)}, ["a.weight"]),
        (NoUpdate, 3, {"moved": NONE, "rate": 0.0}, list(NAMES)),
        (Vanishing, 6, {"norms": (1e-9, 1e-7, 1), "ratios": (1e-12, 1e-10, 1e-3)}, ["a.weight", "b.weight"]),
        (Exploding, 1, {"norms": (1e9, 1, 1)}, ["a.weight"]),
        (StuckLoss, 5, {"losses": 0.7}, [""]),
        (NonFiniteLoss, 3, {"losses": np.nan}, [""]),
    ],
)
def test_a_fault_is_said_when_its_time_is_up_and_resolves_when_it_stops(kind, windows, fault, subjects):
    run = Run(kind())
    assert run.windows(windows - 1, **fault) == []
    symptom = only(run.window(**fault))
    assert (symptom.code, list(symptom.subjects or [""])) == (kind.code, subjects)
    assert not any(isinstance(signal, Recovery) for signal in run.windows(3, **fault))
    assert only(run.windows(8)) == Recovery(kind.code, subjects, rule="Rule")


def test_only_the_subjects_that_recover_are_resolved():
    run = Run(ZeroGradient())
    run.windows(5, norms=(0, 0, 1))
    assert only(run.window(norms=(0, 1, 1))).subjects == ["b.weight"]
    assert run.rule.rule.reported == {"a.weight"}


def test_a_window_without_gradients_resolves_nothing():
    run = Run(ZeroGradient())
    run.windows(5, norms=(0, 1, 1))
    assert run.window(IDLE) == []


def test_a_gradient_that_is_missing_raises_one_suspicion_and_keeps_it():
    run, seen = Run(NoGradient()), set()
    for _ in range(4):
        run.window(Traces(possible=True), norms=(NO_GRADIENT, 1, 1), moved=(0, 1, 1))
        seen.update(run.rule.suspicions)
    assert not only(list(seen)).deep
    run.window()
    assert run.rule.suspicions == []


def test_too_few_batches_are_no_all_clear():
    run = Run(Vanishing(patience=25))
    run.windows(2)
    assert run.rule.progress == TooEarly(20, 25)


def test_batches_without_a_backward_pass():
    run = Run(NoBackward(patience=20))
    assert run.judge(IDLE) == []
    assert "no backward pass has run for 20 batches" in only(run.judge(IDLE)).message
    assert isinstance(only(run.window()), Recovery)


def test_a_gradient_that_survives_is_said_until_it_has_long_been_cleared():
    run = Run(Uncleared())
    assert only(run.window(Leftovers(np.array([5, 4, 0])))).subjects == ("a.weight",)
    assert run.windows(4, Leftovers(np.zeros(3))) == []
    assert isinstance(only(run.window(Leftovers(np.zeros(3)))), Recovery)


PENALTY = Operation("Sum", (), [Operation("Pow", (4, 4), [weight("a.weight")])])


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (DetachedTerm, Operation("Add", (), [HEALTHY, None])),
        (DetachedTerm, Operation("Add", (), [HEALTHY, Operation("Leaf")])),
        (HiddenCut, Operation("Add", (), [error_of(layer("c.weight")), PENALTY])),
        (CutOnOneRank, error_of(layer("c.weight"))),
        (RebuiltLayer, error_of(layer("", layer("a.weight")))),
    ],
)
def test_a_sign_in_the_graph_is_a_suspicion_and_no_verdict(kind, loss):
    run = Run(kind())
    assert run.window(graph(loss), averaged=True) == []
    suspicion = only(run.rule.suspicions)
    assert (run.window(averaged=True), run.rule.suspicions) == ([], [suspicion])
    assert (run.window(graph(HEALTHY), averaged=True), run.rule.suspicions) == ([], [])


def test_a_penalty_on_weights_that_learn_from_the_data_too_is_no_sign():
    run = Run(HiddenCut())
    learning = next(each for each in behind([HEALTHY]) if each.parameter == "a.weight")
    run.window(graph(Operation("Add", (), [HEALTHY, Operation("Norm", (), [learning])])))
    assert run.rule.suspicions == []


@pytest.mark.parametrize(
    ("rule", "record", "severity", "words"),
    [
        (NonFiniteUpdate(), NonFiniteStep("applied", NAMES), "error", "the weights are lost"),
        (NonFiniteUpdate(skip_step=True), NonFiniteStep("dropped", NAMES), "warning", "updates are dropped"),
        (NonFiniteUpdate(), NonFiniteStep("dropped", NAMES, bad_fields=["batch[0]"]), "error", "(`batch[0]`)"),
        (Discarded(), DiscardedGradient(NAMES), "info", "discarded"),
        (NonFiniteBuffers(), SpoiledBuffers(["norm.running_mean"]), "warning", "has stayed"),
        (BeforeCrash(), Crash(NO_GRAPH, NAMES), "error", "no gradient"),
        (BeforeCrash(), Crash(NO_GRAPH, []), "error", "every parameter is frozen"),
    ],
)
def test_an_incident_is_said_at_once_and_later_windows_do_not_take_it_back(rule, record, severity, words):
    run = Run(rule)
    symptom = only(run.judge(record))
    assert (symptom.severity, words in symptom.message) == (severity, True)
    assert run.windows(2) == []


def probed(verdict):
    result = ProbeResult(subject="Cube in a", verdict=verdict, reason="why", seconds=0)
    return Probes([Probe(result, Judgement(verdict, "why", function="Cube"), "a")])


def test_a_failed_probe_stands_until_one_passes():
    run = Run(WrongGradient())
    assert (run.judge(probed("inconclusive")), run.rule.doubt) == ([], Undecided("no probe reached a verdict"))
    assert only(run.judge(probed("failed"))).subjects == ("a",)
    assert run.judge(probed("inconclusive")) == run.judge(Probes()) == []
    assert only(run.judge(probed("passed"))) == Recovery("wrong-gradient", ["a"], rule="Rule")


class Counts(Rule):
    code, needs = "counted", Gradients
    seen: np.ndarray = per_parameter()

    def judge(self, gradients):
        self.seen += 1
        yield Symptom(code=self.code, severity="info", message=str(self.seen.tolist()))


def test_what_a_rule_keeps_for_each_parameter_follows_the_names():
    run = Run(Counts())
    run.window()
    assert only(run.window(parameters=parameters_named(("c.weight", "new", "a.weight")))).message == "[2.0, 1.0, 2.0]"
