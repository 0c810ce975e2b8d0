"""`GradCheck` finds what training uses, says what it has not judged, and leaves alone what has no consequence."""

import inspect
import runpy
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from kit import (
    QUIET,
    Classifier,
    ManualClassifier,
    alerts,
    classification,
    fit,
    marked_line,
    only,
    skipped,
    status_of,
    watch,
)
from probing.subjects import Adjoint, Apply, Cube, FrozenSlope, float32_only, function_with
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import BatchMixing, GradCheck
from lightning_gradguard.engine.options import Requests
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.evidence.rounds import Turn


def with_activation(function, *constants, base=Classifier):
    model = base()
    model.encoder.append(Apply(function, *constants))
    return model


def wrong_when(is_due, base=Classifier):
    class Model(base):
        watched = 0

        def loss(self, batch):
            self.watched += "gradguard" in getattr(sys.gettrace() or sys.getprofile(), "__module__", "")
            loss = super().loss(batch)
            return loss + Cube.apply(loss, -1) if is_due(self.global_step) else loss

    return Model()


@pytest.mark.parametrize(
    ("is_due", "base", "step"),
    [
        (lambda step: step % 4 == 3, Classifier, 7),
        (lambda step: step % 4 == 3, ManualClassifier, 7),
        (lambda step: step >= 20, Classifier, 21),
        (lambda step: step % 40 == 2, Classifier, 82),
    ],
)
def test_a_function_that_runs_rarely_or_late_is_found(is_due, base, step):
    finding = only(watch(GradCheck(), wrong_when(is_due, base), steps=step + 1).findings)
    assert (finding.subjects, finding.step) == (("Cube",), step)


def test_a_function_that_never_runs_again_is_named_and_not_awaited_for_ever():
    model = wrong_when(lambda step: step == 10)
    assert skipped(watch(GradCheck(), model, steps=70)).startswith("`Cube` was not probed")
    assert model.watched < 40


def test_a_function_that_is_defined_in_each_step_is_found():
    class Local(Classifier):
        def loss(self, batch):
            return function_with(torch.sin, lambda x, grad: -grad).apply(super().loss(batch))

    assert only(watch(GradCheck(), Local(), steps=2).findings).subjects == ("Custom",)


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (2, "found")])
def test_a_function_inside_a_reentrant_checkpoint_is_judged(factor, outcome):
    class Checkpointed(Classifier):
        def forward(self, x):
            return self.head(checkpoint(lambda h: Cube.apply(h.sin(), factor), self.encoder(x), use_reentrant=True))

    check = watch(GradCheck(), Checkpointed(), steps=2)
    assert (status_of(check).outcome, check.probes[0].subject) == (outcome, "Cube")


def test_a_function_that_runs_only_in_float32_is_found():
    kernel = function_with(float32_only(torch.sin), lambda x, grad: -grad * x.cos())
    assert only(watch(GradCheck(), with_activation(kernel.apply), steps=2).findings).subjects == ("encoder.2",)


def test_a_function_without_a_verdict_keeps_the_check_from_passing():
    swamped = function_with(lambda x: x.sin() + 1e18, lambda x, grad: -grad)
    check = watch(GradCheck(every_n_steps=2), with_activation(lambda x: x + 0 * swamped.apply(x)), steps=6)
    assert "passed" in {result.verdict for result in check.probes}
    assert skipped(check).startswith("`Custom in encoder.2` was not judged")


def test_a_named_module_without_a_verdict_keeps_the_check_from_passing():
    check = watch(GradCheck(modules=["encoder", "head"], max_elements=320), with_activation(nn.Linear(16, 16)), steps=1)
    assert skipped(check).startswith("`encoder` was not judged")


def penalised(point, every=1):
    """The penalty is on the slope by the encoder's input, or by its output."""

    class Model(Classifier):
        def loss(self, batch):
            x = batch[0].requires_grad_()
            hidden = self.encoder(x)
            loss = nn.functional.cross_entropy(self.head(hidden), batch[1])
            if self.global_step % every < every - 1:
                return loss
            (slope,) = torch.autograd.grad(loss, x if point == "input" else hidden, create_graph=True)
            return loss + slope.square().sum()

    return with_activation(FrozenSlope.apply, base=Model)


@pytest.mark.parametrize(("settings", "every"), [({}, 1), ({}, 8), ({"modules": "encoder"}, 1)])
def test_second_derivatives_are_checked_when_training_takes_them(settings, every):
    finding = only(watch(GradCheck(**settings), penalised("input", every), steps=2 * every + 1).findings)
    assert (finding.subjects, finding.location.line) == (("encoder.2",), marked_line(FrozenSlope))
    assert "second derivative" in finding.message


@pytest.mark.parametrize(
    ("second_order", "point", "outcome"),
    [(None, "output", "passed"), (False, "input", "passed"), (True, "output", "found")],
)
def test_second_derivatives_are_otherwise_checked_only_on_request(second_order, point, outcome):
    assert status_of(watch(GradCheck(second_order=second_order), penalised(point), steps=3)).outcome == outcome


@pytest.mark.parametrize("modules", [(), "encoder"])
def test_the_adjoint_of_a_solver_is_no_finding(modules):
    check = watch(GradCheck(modules=modules), with_activation(Adjoint.apply, 1), steps=2)
    assert (check.findings, "solver" in check.probes[0].reason) == ([], True)
    assert "is only close" in skipped(check)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x, 3 * x

    @staticmethod
    def backward(ctx, first, second):
        return 2 * first - second


def pair_behind_autograd(x):
    second = 3 * x
    second.data.mul_(2)
    return 2 * x, second


@pytest.mark.parametrize("modules", [(), "encoder"])
@pytest.mark.parametrize("pair", [Pair.apply, pair_behind_autograd])
@pytest.mark.parametrize(("used", "outcome"), [(0, "passed"), (1, "found")])
def test_a_wrong_gradient_counts_only_for_an_output_that_the_loss_uses(used, outcome, pair, modules):
    class Choosing(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x)[used])

    assert (
        status_of(watch(GradCheck(modules=modules), with_activation(pair, base=Choosing), steps=2)).outcome == outcome
    )


def test_a_part_is_not_blamed_for_an_output_that_its_parent_drops():
    encoder = [nn.Linear(8, 16), Apply(pair_behind_autograd), Apply(lambda pair: Cube.apply(pair[0], 1.003))]
    model = Classifier()
    model.encoder = nn.Sequential(*encoder)
    assert watch(GradCheck(modules="encoder"), model, steps=1).findings == []


def test_frozen_modules_and_those_behind_them_do_not_take_the_turn():
    model = with_activation(torch.sin)
    model.encoder.requires_grad_(False)
    assert [(result.subject, result.verdict) for result in watch(GradCheck(), model, steps=4).probes] == [
        ("head", "passed")
    ]


@pytest.mark.parametrize(("kind", "task"), [(GradCheck, "probes"), (BatchMixing, "mixing")])
@pytest.mark.parametrize(("interval", "turn"), [(1000, Turn.FULL), (None, Turn.REDUCED)])
def test_only_the_default_interval_gives_way_to_the_cost(kind, task, interval, turn):
    timing = Planner(1, False, Requests(**kind(every_n_steps=interval)._requests())).timings[task]
    timing.take(100, 100)
    timing.seconds = 1e6
    assert [timing.take(step, step) for step in (999, 1000)] == [None, turn]


def test_an_interval_of_one_step_is_kept():
    assert len(watch(GradCheck(every_n_steps=1), Classifier(), steps=5).probes) == 4


def test_a_function_is_found_where_it_stands_in_for_another_operation_now_and_then():
    class Model(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            return Cube.apply(loss, -1) if self.global_step % 12 == 0 and self.global_step else loss.pow(3)

    assert only(watch(GradCheck(), Model(), steps=60).findings).subjects == ("Cube",)


def test_a_gradient_with_a_graph_that_is_only_logged_is_not_differentiated_again():
    class Model(Classifier):
        def loss(self, batch):
            loss = super().loss((batch[0].requires_grad_(), batch[1]))
            self.log("saliency", torch.autograd.grad(loss, batch[0], create_graph=True)[0].norm())
            return loss

    assert status_of(watch(GradCheck(), with_activation(FrozenSlope.apply, base=Model), steps=6)).outcome == "passed"


def test_a_function_that_was_removed_before_a_resume_resolves():
    fit(wrong_when(lambda step: True), GradCheck(), steps=5).save_checkpoint("saved.ckpt")
    check = GradCheck()
    L.Trainer(**QUIET, callbacks=[check], max_steps=120).fit(Classifier(), classification(), ckpt_path="saved.ckpt")
    assert only(check.findings).resolved_step is not None


class Recomputes(torch.autograd.Function):
    """As a solver does, it takes a module, and that module's weights as further inputs."""

    @staticmethod
    def forward(ctx, module, factor, x, *weights):
        ctx.module, ctx.factor, ctx.x = module, factor, x
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            found = torch.autograd.grad(ctx.module(ctx.x), list(ctx.module.parameters()), gradient)
        return None, None, None, *(ctx.factor * each for each in found)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "passed"), (-1, "failed")])
def test_weights_that_are_passed_beside_their_module_are_the_same_weights(factor, verdict):
    class Model(Classifier):
        def forward(self, x):
            return self.head(Recomputes.apply(self.encoder, factor, x, *self.encoder.parameters()))

    probes = watch(GradCheck(), Model(), steps=8).probes
    assert [probe.verdict for probe in probes if probe.subject == "Recomputes"] == [verdict]


@pytest.mark.parametrize(("folder", "codes"), [("own", ["wrong-gradient"]), ("site-packages", [])])
def test_a_librarys_solver_may_be_as_inexact_as_its_tolerances(folder, codes):
    Path(folder).mkdir()
    (file := Path(folder, "solver.py").resolve()).write_text(f"import torch\n{inspect.getsource(Adjoint)}")
    solver = runpy.run_path(str(file))["Adjoint"]

    class Model(Classifier):
        def forward(self, x):
            return self.head(solver.apply(self.encoder(x), 1.3))

    assert [finding.code for finding in alerts(watch(GradCheck(), Model(), steps=4))] == codes
