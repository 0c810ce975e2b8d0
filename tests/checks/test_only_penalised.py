"""Weight decay that is written in the loss gives every weight a gradient, and must hide no fault."""

import pytest
import torch
from kit import Classifier, alerts, marked_line, only, skipped, status_of, watch
from torch import nn

from lightning_gradguard import MissingGradients


class Decayed(Classifier):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(8, 16)  # here

    def branch(self, x):
        return self.side(x)

    def forward(self, x):
        return self.head(self.encoder(x) + self.branch(x))

    def loss(self, batch):
        return super().loss(batch) + 1e-4 * sum(weight.square().sum() for weight in self.parameters())


class Uncalled(Decayed):
    def branch(self, x):
        return 0


class Dropped(Decayed):
    def branch(self, x):
        self.side(x).tanh()  # here
        return 0


class Decided(Decayed):
    def branch(self, x):
        return nn.functional.one_hot(self.side(x).argmax(1), 16)  # here


class Rounded(Decayed):
    def branch(self, x):
        return self.side(x).round()  # here


class Dead(Decayed):
    def branch(self, x):
        return torch.relu(self.side(x) - 100)  # here


class Cut(Decayed):
    def branch(self, x):
        return self.side(x).detach()  # here


class CutAtZero(Cut):
    def setup(self, stage):
        for weight in self.side.parameters():
            nn.init.zeros_(weight)


class CutBesideAnotherOptimizer(Cut):
    def setup(self, stage):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-2) for part in self.children()]


def run(model, steps=32):
    return watch(MissingGradients(patience=10), model, steps=steps)


@pytest.mark.parametrize("kind", [Uncalled, Dropped, Decided, Rounded, Dead, CutAtZero, CutBesideAnotherOptimizer])
def test_a_layer_that_the_data_does_not_teach_is_found(kind):
    finding = only(alerts(run(kind())))
    assert finding.code == ("zero-gradient" if kind in (Rounded, Dead) else "no-gradient")
    assert finding.subjects == ("side.weight", "side.bias")
    assert finding.location.line == marked_line(Decayed if kind is Uncalled else kind.branch)
    assert finding.resolved_step is None


class WithPrior(Decayed):
    def __init__(self):
        super().__init__()
        self.log_width = nn.Parameter(torch.zeros(3, 16))

    def loss(self, batch):
        return super().loss(batch) + 1e-4 * (self.head.weight.square() / self.log_width.exp() + self.log_width).sum()


@pytest.mark.parametrize("kind", [Decayed, WithPrior])
def test_correct_recipes_pass(kind):
    assert status_of(run(kind(), steps=60)).outcome == "passed"


def test_a_layer_that_no_graph_shows_in_use_but_whose_gradient_jumps_is_not_judged():
    class Seldom(Decayed):
        def branch(self, x):
            return self.side(x) if self.global_step % 10 == 4 else 0

    assert "a penalty on `side.weight`" in skipped(run(Seldom()))


def test_it_resolves_when_the_layer_comes_into_use():
    class Late(Decayed):
        def branch(self, x):
            return self.side(x) if self.global_step >= 35 else 0

    assert only(alerts(run(Late(), steps=45))).resolved_step >= 35


def test_the_layers_of_a_sequence_are_not_taken_for_experts():
    class Model(Decayed):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16))

        def forward(self, x):
            return self.head(self.encoder[1](self.encoder[0](x).round()) + self.side(x))  # here

    assert only(alerts(watch(MissingGradients(), Model(), steps=70))).location.line == marked_line(Model)
