import pytest
import torch
from kit import Classifier, alerts, fit, loader, marked_line, only, optimized_by
from torch import nn

from lightning_gradguard import GradGuard, GradientScale


class Deep(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16))
        for _ in range(10):
            self.encoder.append(nn.Sigmoid())  # here
            self.encoder.append(nn.Linear(16, 16))


class Regressor(Classifier):
    def __init__(self, factor=1.0):
        super().__init__()
        self.encoder[1], self.factor = nn.ReLU(), factor

    def loss(self, batch):
        return self.factor * (self(batch[0]) - batch[0][:, :3].tanh()).square().mean()


def findings(model, steps=100, **arguments):
    check = GradientScale()
    fit(model, check, steps=steps, **arguments)
    return check.findings


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.05),
        lambda parameters: torch.optim.SGD(parameters, lr=0.05, weight_decay=0.01),
    ],
    ids=["plain", "weight-decay"],
)
def test_a_stack_of_sigmoids_is_named_with_its_first_layers(optimizer):
    guard = GradGuard()
    fit(optimized_by(optimizer, Deep), guard, steps=140)
    finding = only(alerts(guard))
    assert (finding.code, finding.location.line) == ("vanishing-gradient", marked_line(Deep))
    assert "encoder.0.weight" in finding.subjects
    assert "head.weight" not in finding.subjects


def test_without_a_trace_the_layers_are_still_named():
    guard = GradGuard(trace=False)
    fit(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.05), Deep), guard, steps=100)
    assert "encoder.0.weight" in only(alerts(guard)).subjects


class FaintBranch(Classifier):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(16, 16)

    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden + 1e-6 * self.branch(hidden))  # here


def test_a_tiny_gradient_counts_only_if_the_optimizer_does_not_make_up_for_it():
    assert findings(optimized_by(lambda parameters: torch.optim.Adam(parameters, eps=1e-12), FaintBranch)) == []
    finding = only(findings(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1), FaintBranch)))
    assert (finding.subjects, finding.location.line) == (("branch.weight", "branch.bias"), marked_line(FaintBranch))


def test_movement_by_weight_decay_alone_is_no_excuse():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1, weight_decay=0.01), FaintBranch)
    assert "branch.weight" in only(findings(model)).subjects


def test_unscaled_inputs_are_named_with_the_layer():
    finding = only(findings(Regressor(), steps=20, data=loader(1e5 * torch.randn(320, 8), torch.zeros(320))))
    assert finding.code == "exploding-gradient"
    assert "`encoder.0` is fed values" in finding.label


def test_a_large_loss_under_adam_is_quiet():
    assert findings(Regressor(factor=1e6)) == []


class Surge(Regressor):
    def loss(self, batch):
        return super().loss(batch) * (1e6 if 300 <= self.global_step < 305 else 1)


def test_a_late_surge_is_found_and_resolved():
    finding = only(findings(Surge(), steps=420))
    assert finding.code == "exploding-gradient"
    assert 300 < finding.step < 330 < finding.resolved_step


def test_a_surge_that_is_clipped_is_quiet():
    assert findings(Surge(), steps=340, gradient_clip_val=1.0) == []


@pytest.mark.parametrize("scale", ["a vector", "a reshaped vector", "a gate", "frozen"])
def test_a_branch_under_a_scale_that_learns_is_quiet(scale):
    class Scaled(FaintBranch):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.full((16,), 1e-7), requires_grad=scale != "frozen")
            self.branch = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
            for layer in self.branch[::2]:
                nn.init.normal_(layer.weight, std=0.002)
                nn.init.zeros_(layer.bias)

        def forward(self, x):
            hidden = self.encoder(x)
            factor = {"a reshaped vector": self.scale.view(1, -1), "a gate": self.scale.tanh()}.get(scale, self.scale)
            return self.head(hidden + factor * self.branch(hidden))

    found = findings(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.02), Scaled))
    assert [finding.code for finding in found] == ["vanishing-gradient"] * (scale == "frozen")


@pytest.mark.parametrize("opens", [True, False])
def test_a_faint_branch_that_opens_while_the_loss_falls_is_quiet(opens):
    class Opening(FaintBranch):
        def forward(self, x):
            hidden, factor = self.encoder(x), 1e-11 * 10 ** (opens * min(self.global_step / 10, 4))
            return self.head(hidden + factor * self.branch(hidden))

    found = findings(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1), Opening))
    assert [finding.code for finding in found] == ["vanishing-gradient"] * (not opens)
