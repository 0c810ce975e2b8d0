"""Lines in real runs: unused modules, stale weights, faults that begin late, and one finding for one cause."""

import re

import pytest
import torch
from kit import ENCODER, Classifier, ManualClassifier, alerts, marked_line, only, watch
from torch import nn

from lightning_gradguard import GradGuard, MissingGradients


def blamed(kind, code, guard=None, **fit_arguments):
    finding = only(alerts(watch(guard or GradGuard(gradcheck=False), kind(), **{"steps": 80, **fit_arguments})))
    assert finding.code == code, finding
    assert finding.location is not None, finding
    assert (finding.location.file, finding.location.line) == (__file__, marked_line(kind)), finding
    return finding


class NeverCalled(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))  # here


class NeverRead(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.ones(3))  # here


class OnlyLogged(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.ones(3))  # here

    def training_step(self, batch, batch_idx):
        self.log("extra", self.extra.mean())
        return self.loss(batch)


class UnusedKey(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.ModuleDict()
        self.extra["used"] = nn.Linear(8, 8)
        self.extra["spare"] = nn.Linear(8, 8)  # here

    def forward(self, x):
        return super().forward(self.extra["used"](x))


class ShortLoop(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for index in range(len(self.extra) - 1):  # here
            x = x + self.extra[index](x)
        return super().forward(x)


class SameLayerTwice(Classifier):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.extra = nn.LayerNorm(8)  # here

    def forward(self, x):
        return super().forward(self.norm(self.norm(x)))


class DroppedAndLogged(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(8, 8)

    def forward(self, x):
        refined = self.extra(x)  # here
        self.log("size", refined.abs().mean())
        return super().forward(x)


@pytest.mark.parametrize(
    "kind", [NeverCalled, NeverRead, OnlyLogged, UnusedKey, ShortLoop, SameLayerTwice, DroppedAndLogged]
)
def test_what_never_reaches_the_loss_is_a_warning_on_its_line(kind):
    finding = blamed(kind, "no-gradient", MissingGradients(patience=10), steps=20)
    assert finding.severity == "warning"
    assert all(subject.startswith("extra") for subject in finding.subjects)


def test_a_module_that_is_not_called_yet_resolves_when_it_learns():
    class Late(Classifier):
        def __init__(self):
            super().__init__()
            self.extra = nn.Linear(8, 8)  # here

        def forward(self, x):
            return super().forward(x + self.extra(x) if self.global_step >= 80 else x)

    finding = blamed(Late, "no-gradient", steps=110)
    assert finding.severity == "warning"
    assert "yet" in finding.message
    assert 80 <= finding.resolved_step <= 100


class LeftOut(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), lr=1e-2)  # here
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 10)]


class BuiltInAHelper(Classifier):
    def make(self, parameters):
        return torch.optim.SGD(parameters, lr=0.0)  # here

    def configure_optimizers(self):
        return self.make(self.parameters())


class ScheduledToZero(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step // 1000)  # here
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class PlainList(Classifier):
    def __init__(self):
        super().__init__()
        self.extra = []  # here
        for _ in range(2):
            self.extra.append(nn.Linear(8, 8))

    def forward(self, x):
        return super().forward(x + sum(layer(x) for layer in self.extra))


class PlainTensor(Classifier):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(8, requires_grad=True)  # here

    def forward(self, x):
        return super().forward(x * self.scale)


class ClearedByHand(ManualClassifier):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().zero_grad()  # here
        self.optimizers().step()


class ClearedInAHook(Classifier):
    def on_before_optimizer_step(self, optimizer):
        self.encoder.zero_grad(set_to_none=False)  # here


class ClearedThroughData(Classifier):
    def on_before_optimizer_step(self, optimizer):
        for parameter in self.encoder.parameters():
            parameter.grad.data.zero_()  # here


class BuiltInForward(Classifier):
    def forward(self, x):
        return super().forward(x + 0.1 * nn.Linear(8, 8)(x))  # here


class AssignedInForward(Classifier):
    def forward(self, x):
        self.extra = nn.Linear(8, 8)  # here
        return super().forward(x + 0.1 * self.extra(x))


@pytest.mark.parametrize(
    "kind",
    [
        LeftOut,
        BuiltInAHelper,
        ScheduledToZero,
        PlainList,
        PlainTensor,
        ClearedByHand,
        ClearedInAHook,
        ClearedThroughData,
        BuiltInForward,
        AssignedInForward,
    ],
)
def test_stale_weights_have_a_line(kind):
    blamed(kind, "stale-weights")


class DeadBottleneck(Classifier):
    def forward(self, x):
        h = torch.relu(self.encoder(x) - 2)  # here
        return self.head(h)


def test_a_dead_layer_and_its_flat_loss_are_one_finding():
    finding = blamed(DeadBottleneck, "zero-gradient", steps=250)
    assert set(finding.subjects) == {*ENCODER, "head.weight"}


class DetachedPenalty(Classifier):
    def loss(self, batch):
        penalty = self.encoder(batch[0]).square().mean().item()  # here
        self.log("penalty", penalty)
        return super().loss(batch) + 0.1 * penalty


@pytest.mark.parametrize("arguments", [{}, {"accumulate_grad_batches": 4}, {"precision": "bf16-mixed"}])
def test_a_detached_term_is_found_while_everything_learns(arguments):
    assert blamed(DetachedPenalty, "detached-loss-term", steps=40, **arguments).subjects == ENCODER


class Adversarial(ManualClassifier):
    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        fake, real = self.encoder(batch[0]), torch.randn(16, 16)
        point = torch.lerp(real, fake.detach(), torch.rand(16, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.head(point).sum(), point, create_graph=True)
        critic.zero_grad()
        gap = self.head(fake.detach()).mean() - self.head(real).mean()
        self.manual_backward(gap + (slope.norm(dim=1) - 1).square().mean())
        critic.step()
        generator.zero_grad()
        self.manual_backward(-self.head(fake).mean())
        generator.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-3) for part in (self.encoder, self.head)]


class PhysicsInformed(Classifier):
    def loss(self, batch):
        point = nn.Parameter(batch[0].clone())
        u = self(point)
        (slope,) = torch.autograd.grad(u.sum(), point, create_graph=True)
        return (slope[:, :3] + u).square().mean() + (self(torch.zeros(1, 8)) - 1).square().mean()


class TargetInsideTheOptimizer(Classifier):
    def loss(self, batch):
        with torch.no_grad():
            target = batch[1] + 0.5 * self(batch[0].roll(1, 0)).amax(1)
        return nn.functional.smooth_l1_loss(self(batch[0]).sum(1), target)


def test_the_detaches_and_the_penalty_of_a_gan_are_quiet():
    assert not alerts(watch(MissingGradients(), Adversarial(), steps=120))


@pytest.mark.parametrize("kind", [PhysicsInformed, TargetInsideTheOptimizer])
def test_correct_recipes_are_quiet(kind):
    assert not alerts(watch(GradGuard(gradcheck=False), kind(), steps=120))


ONSET = 2030


class LateDetach(Classifier):
    def forward(self, x):
        h = self.encoder(x)
        if ONSET <= self.global_step < ONSET + 150 or self.global_step >= ONSET + 250:
            h = h.detach()  # here
        return self.head(h)


class LateDeath(Classifier):
    def forward(self, x):
        h = torch.relu(self.encoder(x) + (1 if self.global_step < ONSET else -1))  # here
        return self.head(h)


class LateZeroRate(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < ONSET))  # here
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def onset_of(finding):
    return [int(word) for word in re.findall(r"(?:began at|to zero at) step (\d+)", str(finding))]


def test_a_late_detach_has_its_line_and_onset_and_is_reported_again_when_it_returns():
    first, second = alerts(watch(MissingGradients(), LateDetach(), steps=ONSET + 400))
    for finding, onset in ((first, ONSET), (second, ONSET + 250)):
        assert (finding.location.line, finding.subjects) == (marked_line(LateDetach), ENCODER)
        assert onset < finding.step <= onset + 200
        assert onset_of(finding) == [onset]
    assert ONSET + 150 <= first.resolved_step < ONSET + 250
    assert second.resolved_step is None


@pytest.mark.parametrize(("kind", "code"), [(LateDeath, "zero-gradient"), (LateZeroRate, "stale-weights")])
def test_other_late_faults_have_their_line_and_onset(kind, code):
    finding = blamed(kind, code, steps=ONSET + 200)
    assert finding.step > ONSET
    assert abs(only(onset_of(finding)) - ONSET) <= 1, finding


def test_the_last_bias_of_a_wasserstein_critic_is_not_stale():
    assert not alerts(watch(GradGuard(), Adversarial(), steps=120))


def test_heads_that_take_long_turns_are_reported_once_at_most():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(16, 3)

        def forward(self, x):
            return (self.other if self.global_step // 150 % 2 else self.head)(self.encoder(x))

    findings = alerts(watch(MissingGradients(), Model(), steps=900))
    assert [finding.subjects[0] for finding in findings] == ["other.weight", "head.weight"]
    assert "no longer used" in findings[1].message
    assert all(finding.resolved_step for finding in findings)
