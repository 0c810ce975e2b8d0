"""Rates, schedules and the direction of the updates."""

import copy
import math
import os

import pytest
import torch
from kit import (
    Classifier,
    ManualClassifier,
    alerts,
    classification,
    collector,
    fit,
    marked_line,
    only,
    optimized_by,
    scheduled,
    skipped,
    watch,
    with_loss,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

from lightning_gradguard import GradGuard, LearningRate
from lightning_gradguard.evidence.schedules import Schedule, schedule_of

# The size of the rate


class Deep(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())


def tiny(parameters):
    return torch.optim.SGD(parameters, lr=1e-5)  # here


def huge(parameters):
    return torch.optim.Adam(parameters, lr=2.0)  # here


@pytest.mark.parametrize(("optimizer", "word"), [(tiny, "too low"), (huge, "too high")])
def test_a_rate_is_judged_by_what_it_does(optimizer, word):
    finding = only(alerts(watch(LearningRate(), optimized_by(optimizer, Deep), steps=130)))
    assert (word in finding.message, finding.location.line) == (True, marked_line(optimizer))


def test_the_flat_loss_is_a_note_on_it():
    finding = only(alerts(watch(GradGuard(), optimized_by(tiny), steps=150)))
    assert (finding.code, finding.notes[-1].endswith("[constant-loss]")) == ("learning-rate", True)


def test_a_leap_from_which_the_run_recovers_is_quiet_and_one_that_lasts_is_not():
    assert (
        alerts(watch(LearningRate(), scheduled(lambda step: 30 if 40 <= step < 43 else 1, base=Deep), steps=150)) == []
    )
    lasting = watch(LearningRate(), scheduled(lambda step: 200 if step >= 43 else 1, base=Deep), steps=150)
    assert "too high" in only(alerts(lasting)).message


def test_a_model_that_is_good_already_may_move_as_little_as_it_likes():
    data, trained, model = classification(), Classifier(), optimized_by(tiny)
    fit(trained, data=data, steps=100)
    model.load_state_dict(trained.state_dict())
    assert alerts(watch(LearningRate(), model, data=data, steps=130)) == []


def test_a_warm_up_is_waited_for():
    assert alerts(watch(LearningRate(), scheduled(lambda step: step / 1e6), steps=130)) == []


def test_a_loss_without_a_level_of_chance_does_not_pass_for_want_of_one():
    model = with_loss(lambda model, x, y: model(x).exp().mean(), type(optimized_by(tiny)))
    assert "barely move" in skipped(watch(LearningRate(), model, steps=110))


# Schedules


def optimizer():
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.1)


def warm_up_then_cosine(step):
    return step / 120 if step < 120 else (1 + math.cos(math.pi * min(1, (step - 120) / 880))) / 2


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda o: schedulers.OneCycleLR(o, 1, total_steps=100), Schedule(30, 100)),
        (lambda o: schedulers.StepLR(o, 7, 0.1), Schedule(spent=14)),
        (lambda o: schedulers.MultiStepLR(o, [9, 3, 20], 0.1), Schedule(spent=9)),
        (lambda o: schedulers.MultiStepLR(o, [9], 0.1), Schedule()),
        (lambda o: schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 500)), Schedule(499)),
        (lambda o: schedulers.LambdaLR(o, warm_up_then_cosine), Schedule(120, 1000, 944)),
        (lambda o: schedulers.LambdaLR(o, lambda step: 1), Schedule()),
        (lambda o: schedulers.ReduceLROnPlateau(o), Schedule()),
        (lambda o: schedulers.ConstantLR(o, 1.0, 100), Schedule()),
        (lambda o: schedulers.LambdaLR(o, lambda epoch: 1 / 10 ** (epoch // 30)), Schedule(spent=60)),
        (
            lambda o: schedulers.LambdaLR(o, lambda n: (1 + math.cos(math.pi * n / 300)) / 2),
            Schedule(0, 300, None, True),
        ),
        (lambda o: schedulers.LambdaLR(o, lambda step: os.getpid() / os.getpid()), None),
        (
            lambda o: schedulers.SequentialLR(
                o, [schedulers.LinearLR(o, 0.1, 1, 5), schedulers.CosineAnnealingLR(o, 20)], [5]
            ),
            Schedule(5, 25, repeats=True),
        ),
    ],
)
def test_the_course_of_a_schedule_is_read_without_stepping_it(build, expected):
    scheduler = build(optimizer())
    state = copy.deepcopy(scheduler.state_dict())
    assert (schedule_of(scheduler), scheduler.state_dict()) == (expected, state)


def test_a_function_with_effects_is_not_called(tmp_path):
    calls = []

    def counted(step):
        calls.append(step)
        return min(1, step / 100)

    def writing(step):
        with open(tmp_path / "log", "a") as log:
            log.write(".")
        return min(1, step / 100)

    assert [schedule_of(schedulers.LambdaLR(optimizer(), each)) for each in (counted, writing)] == [Schedule(100), None]
    assert (calls, (tmp_path / "log").read_text()) == ([0], ".")


def with_schedule(build, interval, base=Classifier):
    def configure(parameters):
        optimizer = torch.optim.Adam(parameters, lr=1e-2)
        return [optimizer], [{"scheduler": build(optimizer), "interval": interval}]

    return optimized_by(configure, base)


# The run has 10 epochs of 30 batches of 16 samples.
@pytest.mark.parametrize(
    ("build", "interval", "arguments", "words"),
    [
        (lambda o: schedulers.CosineAnnealingLR(o, 300), "epoch", {}, "counted in steps"),
        (lambda o: schedulers.LambdaLR(o, lambda step: min(1, step / 100)), "epoch", {}, "counted in steps"),
        (lambda o: schedulers.LinearLR(o, 0.01, total_iters=500), "epoch", {"max_epochs": -1}, "counted in steps"),
        (lambda o: schedulers.CosineAnnealingLR(o, 10), "step", {}, "counted in epochs"),
        (lambda o: schedulers.ExponentialLR(o, 0.9), "step", {}, "spent long before"),
        (lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=4800), "step", {}, "counted in samples"),
        (lambda o: schedulers.CosineAnnealingLR(o, 300), "step", {"accumulate_grad_batches": 3}, "accumulation"),
        (lambda o: schedulers.CosineAnnealingLR(o, 300), "step", {}, None),
        (lambda o: schedulers.CosineAnnealingLR(o, 10), "epoch", {}, None),
        (lambda o: schedulers.CosineAnnealingLR(o, 90), "epoch", {}, None),
        (lambda o: schedulers.LinearLR(o, 0.1, total_iters=5), "epoch", {}, None),
        (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 10), "step", {}, None),
        (lambda o: schedulers.CosineAnnealingLR(o, 10), "step", {"limit_train_batches": 1}, None),
    ],
)
def test_a_schedule_on_the_wrong_clock_is_found_at_the_first_step(build, interval, arguments, words):
    check = watch(LearningRate(), with_schedule(build, interval), steps=6, **{"max_epochs": 10} | arguments)
    assert [(words in finding.message, finding.step) for finding in alerts(check)] == [(True, 0)] * bool(words)


def test_a_warm_up_that_crawls_is_one_finding_that_does_not_resolve():
    model = scheduled(lambda step: min(1, step / 100), "epoch")
    finding = only(alerts(watch(GradGuard(), model, data=classification(rows=1920), steps=260, max_epochs=3)))
    assert (finding.code, finding.resolved_step) == ("learning-rate", None)


class StepsItByHand(Classifier):
    def on_train_batch_end(self, *_):
        self.lr_schedulers().step()


class StepsItEachEpoch(ManualClassifier):
    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class StepsItByAnotherName(ManualClassifier):
    def on_train_epoch_end(self):
        self.decay.step()

    def on_fit_start(self):
        self.decay = vars(self.trainer.strategy)["lr_scheduler_configs"][0].scheduler


class StepsItLater(ManualClassifier):
    def on_train_epoch_end(self):
        if self.current_epoch >= 8:
            self.lr_schedulers().step()


@pytest.mark.filterwarnings("ignore:The lr scheduler dict")
@pytest.mark.parametrize(
    ("base", "length", "words"),
    [
        (ManualClassifier, 10, "never stepped"),
        (StepsItEachEpoch, 300, "counted in steps"),
        (StepsItEachEpoch, 10, None),
        (StepsItByAnotherName, 10, None),
        (StepsItLater, 2, None),
        (StepsItByHand, 300, None),
    ],
)
def test_a_scheduler_that_the_user_steps_is_judged_by_its_pace(base, length, words):
    model = with_schedule(lambda o: schedulers.CosineAnnealingLR(o, length), "epoch", base)
    check = watch(LearningRate(), model, steps=110, max_epochs=10)
    assert [words in finding.message for finding in alerts(check)] == [True] * bool(words)


def test_a_schedule_that_cannot_be_read_does_not_pass():
    assert "cannot be read" in skipped(
        watch(LearningRate(), scheduled(lambda step: os.getpid() / os.getpid()), steps=3)
    )


# The direction

UPHILL, uphill = collector()
DOWNHILL, downhill = collector()


@uphill
def negated_error(model, x, y):
    error = F.cross_entropy(model(x), y)
    return -error + 1e-4 * model.head.weight.square().sum()  # here


@uphill
def log_density(model, x, y):
    return torch.distributions.Normal(model(x), 1.0).log_prob(x[:, :3]).mean()  # here


@uphill
def one_hot_log_likelihood(model, x, y):
    return (F.one_hot(y, 3) * model(x).log_softmax(1)).sum(1).mean()  # here


@uphill
def dice_score(model, x, y):
    p, mask = model(x).sigmoid(), (x[:, :3] > 0).float()
    return 2 * (p * mask).sum() / (p.sum() + mask.sum())  # here


@uphill
def similarity(model, x, y):
    return F.cosine_similarity(model(x), x[:, :3]).mean()  # here


@downhill
def negative_rewards(model, x, y):
    return -(model(x).log_softmax(1).gather(1, y[:, None]) * -x[:, :1].abs()).mean()


@downhill
def forgetting_some_samples(model, x, y):
    return F.cross_entropy(model(x[:12]), y[:12]) - 0.1 * F.cross_entropy(model(x[12:]), y[12:])


@downhill
def repulsion_beside_an_unknown_term(model, x, y):
    return F.softplus(model(x) * x[:, :3]).mean() - 0.01 * (model(x) - x[:, 3:6]).abs().mean()


@downhill
def density_with_a_learned_shape(model, x, y):
    degrees, mean, scale = model(x).unbind(1)
    return -torch.distributions.StudentT(3 + F.softplus(degrees), mean, F.softplus(scale)).log_prob(x[:, 0]).mean()


@downhill
def rewards_of_zero_and_minus_one(model, x, y):
    return -(model(x).log_softmax(1).gather(1, y[:, None]) * -(x[:, :1] > 0).float()).mean()


@downhill
def one_advantage_for_an_episode(model, x, y):
    return F.cross_entropy(model(x), y) * -x[0, 0].abs().item()


@downhill
def growing_weight(model, x, y):
    return F.cross_entropy(model(x), y) * (1 + model.global_step)


@pytest.mark.parametrize("loss", UPHILL)
def test_a_missing_minus_sign_gets_its_line_within_ten_batches(loss):
    finding = only(alerts(watch(LearningRate(), with_loss(loss), steps=10)))
    assert (finding.code, finding.location.line) == ("rising-loss", marked_line(loss))


@pytest.mark.parametrize("loss", DOWNHILL)
def test_a_loss_that_only_looks_wrong_is_quiet(loss):
    assert alerts(watch(LearningRate(), with_loss(loss), steps=12)) == []


def maximizing(parameters):
    return torch.optim.Adam(parameters, lr=1e-2, maximize=True)  # here


def test_maximize_is_wrong_for_an_error_and_right_for_a_likelihood():
    assert only(alerts(watch(LearningRate(), optimized_by(maximizing), steps=10))).location.line == marked_line(
        maximizing
    )
    assert alerts(watch(LearningRate(), with_loss(log_density, type(optimized_by(maximizing))), steps=10)) == []


def test_a_step_uphill_by_hand():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for parameter in self.parameters():
                parameter.data += 0.1 * parameter.grad  # here

    assert only(alerts(watch(LearningRate(), Model(), steps=10))).location.line == marked_line(Model)


def test_a_schedule_that_runs_below_zero():
    assert "below zero" in only(alerts(watch(LearningRate(), scheduled(lambda step: 1 - step / 40), steps=60))).message


def test_an_attack_on_a_frozen_model_is_quiet():
    class Attack(Classifier):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False)
            self.patch = nn.Parameter(torch.zeros(8))

    attack = with_loss(lambda model, x, y: -F.cross_entropy(model(x + model.patch), y), Attack)
    assert alerts(watch(LearningRate(), attack, steps=12)) == []
