"""Cuts that a second use of the same weights hides, and the correct recipes that look like them."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from kit import ENCODER, Classifier, alerts, fit, loader, marked_line, only
from torch import nn

from lightning_gradguard import GradGuard, explain


class Tied(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(12, 8), nn.Parameter(torch.randn(5, 8))
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 12, bias=False)
        self.head.weight = self.embed.weight

    def embedded(self, x):
        return self.embed(x)

    def logits(self, hidden):
        hidden = self.body(hidden + self.positions)
        return self.head(hidden.tanh())

    def training_step(self, batch, batch_idx):
        logits = self.logits(self.embedded(batch[0]))
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], lr=1e-2)


def tokens():
    x = torch.randint(12, (160, 5))
    return loader(x, (x + 1) % 12)


class Detached(Tied):
    def embedded(self, x):
        self.logged = self.embed(x).norm().item()
        return (self.embed(x) * 2).detach()  # here


class WithoutGrad(Tied):
    def embedded(self, x):
        with torch.no_grad():  # here
            return self.embed(x)


class ThroughNumpy(Tied):
    def embedded(self, x):
        values = self.embed(x).detach().numpy()  # here
        return torch.from_numpy(values.clip(-9, 9))


class TiedByHand(Detached):
    def logits(self, hidden):
        return self.body(hidden + self.positions).tanh() @ self.embed.weight.T


class TiedByCosine(Detached):
    def logits(self, hidden):
        return F.linear(self.body(hidden + self.positions).tanh(), F.normalize(self.embed.weight))


class FixedPositions(Detached):
    def __init__(self):
        super().__init__()
        self.positions.requires_grad_(False)


@pytest.mark.parametrize("kind", [Detached, WithoutGrad, ThroughNumpy, TiedByHand, TiedByCosine, FixedPositions])
def test_a_cut_behind_a_tied_embedding_is_named(kind):
    model, guard = kind(), GradGuard()
    fit(model, guard, data=tokens(), steps=70)
    batch = next(iter(tokens()))
    explained = explain(model, lambda: model.training_step(batch, 0))
    for finding in only(alerts(guard)), only(explained):
        assert (finding.code, finding.severity, finding.subjects) == ("no-gradient", "warning", ("embed.weight",))
        assert finding.location.line == marked_line(kind.embedded)
        assert "only from the layer that is tied to it" in finding.message
        assert ("probably" in finding.label) == (kind is ThroughNumpy)
        assert finding.resolved_step is None


class Penalised(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here

    def loss(self, batch):
        return super().loss(batch) + 1e-4 * sum(weight.square().sum() for weight in self.parameters())


@pytest.mark.parametrize("frozen", [(), ("head.weight",), ("head.weight", "encoder.0.bias")])
def test_a_weight_penalty_does_not_hide_a_cut(frozen):
    model, guard = Penalised(), GradGuard(constant_loss=False)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    fit(model, guard, steps=70)
    finding = only(alerts(guard))
    assert (finding.code, set(finding.subjects)) == ("no-gradient", set(ENCODER) - set(frozen))
    assert "only from a penalty" in finding.message
    assert finding.location.line == marked_line(Penalised)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda weight: F.mse_loss(weight, torch.zeros_like(weight)),
        lambda weight: (torch.ones_like(weight) * weight**2).sum(),
        lambda weight: (weight[1:] - weight[:-1]).abs().max(),
    ],
    ids=["anchor", "weighted", "variation"],
)
def test_nor_does_any_other_kind_of_penalty(penalty):
    class Model(Penalised):
        def loss(self, batch):
            return Classifier.loss(self, batch) + 1e-2 * torch.stack(list(map(penalty, self.parameters()))).sum()

    guard = GradGuard(constant_loss=False)
    fit(Model(), guard, steps=70)
    assert only(alerts(guard)).location.line == marked_line(Penalised)


class CutAfterAnotherLayer(Tied):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)

    def embedded(self, x):
        return self.first(self.embed(x)).detach()  # here


def test_a_line_that_also_cuts_other_layers_is_one_error():
    guard = GradGuard()
    fit(CutAfterAnotherLayer(), guard, data=tokens())
    finding = only(alerts(guard))
    assert (finding.severity, finding.subjects) == ("error", ("first.weight", "first.bias"))


def test_it_is_resolved_when_a_resumed_run_has_mended_it():
    fit(Detached(), GradGuard(), data=tokens(), steps=70).save_checkpoint("cut.ckpt")
    guard = GradGuard()
    trainer = L.Trainer(max_steps=80, callbacks=[guard], logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Tied(), tokens(), ckpt_path="cut.ckpt")
    assert only(alerts(guard)).resolved_step is not None


class TwoViews(Tied):
    def embedded(self, x):
        return self.embed(x) + self.embed(x.flip(1)).detach()


class SecondNetwork(Tied):
    def __init__(self):
        super().__init__()
        self.second = nn.Linear(8, 8)

    def embedded(self, x):
        return self.embed(x) + self.second(self.embed(x.flip(1)).detach())  # here


def test_a_cut_in_one_of_two_lookups_is_info():
    model, batch = SecondNetwork(), next(iter(tokens()))
    finding = only(explain(model, lambda: model.training_step(batch, 0)))
    assert (finding.code, finding.severity) == ("no-gradient", "info")
    assert finding.location.line == marked_line(SecondNetwork)


class Targets(Tied):
    def __init__(self):
        super().__init__()
        self.targets = nn.Embedding(12, 8)
        self.targets.weight = self.embed.weight

    def training_step(self, batch, batch_idx):
        wanted = self.targets(batch[1]).detach()
        return super().training_step(batch, batch_idx) + F.mse_loss(self.body(self.embed(batch[0])), wanted)


class PseudoLabels(Tied):
    def __init__(self):
        super().__init__()
        self.guesser = nn.Linear(8, 12, bias=False)
        self.guesser.weight = self.embed.weight

    def embedded(self, x):
        with torch.no_grad():
            guesses = self.guesser(self.embed(x)).argmax(-1)
        return self.embed(x) + self.embed(guesses)


class FrozenEncoder(Tied):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8).requires_grad_(False)

    @torch.no_grad()
    def embedded(self, x):
        return self.encoder(self.embed(x))


class StraightThrough(Tied):
    def embedded(self, x):
        hidden = self.embed(x)
        return hidden + (hidden.round() - hidden).detach()


class Codebook(Tied):
    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(6, 8)

    def training_step(self, batch, batch_idx):
        hidden = self.embed(batch[0])
        chosen = torch.cdist(hidden, self.codes.weight[None]).argmin(-1)
        logits = self.logits(hidden + (self.codes(chosen) - hidden).detach())
        commitment = F.mse_loss(self.codes.weight[chosen], hidden.detach())
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten()) + commitment


class FrozenAtFirst(Tied):
    def embedded(self, x):
        with torch.set_grad_enabled(self.global_step >= 20):
            return self.embed(x)


class TiedActor(Tied):
    def __init__(self):
        super().__init__()
        self.copy, self.actor = nn.Linear(8, 8), nn.Linear(8, 1)
        self.copy.weight, self.copy.bias = self.body.weight, self.body.bias

    def training_step(self, batch, batch_idx):
        action = self.actor(self.copy(self.embed(batch[0])).detach())
        return super().training_step(batch, batch_idx) + (action - 1).square().mean()


@pytest.mark.parametrize(
    "kind",
    [
        Tied,
        TwoViews,
        Targets,
        PseudoLabels,
        FrozenEncoder,
        SecondNetwork,
        StraightThrough,
        Codebook,
        FrozenAtFirst,
        TiedActor,
    ],
)
def test_correct_recipes_are_silent(kind):
    guard = GradGuard()
    fit(kind(), guard, data=tokens(), steps=70)
    assert not alerts(guard)
