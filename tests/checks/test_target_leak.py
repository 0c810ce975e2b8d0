"""A prediction that can read its own target."""

import lightning as L
import pytest
import torch
from kit import alerts, collector, fingerprint, fit, loader, marked_line, only, skipped, status_of, watch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradGuard, LossInputs

LEAKS, leak = collector()
HONEST, honest = collector()


class Language(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.objective, self.embedding, self.head = loss, nn.Embedding(12, 8), nn.Linear(8, 12)
        self.rnn, self.conv, self.norm = nn.LSTM(8, 8, batch_first=True), nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8)

    def forward(self, tokens, **mask):
        hidden = self.embedding(tokens)
        return hidden + F.scaled_dot_product_attention(hidden, hidden, hidden, **mask or {"is_causal": True})

    def predict(self, hidden, targets):
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    def training_step(self, batch, batch_idx):
        return self.objective(self, batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def texts():
    return loader(torch.randint(1, 12, (160, 11)))


@leak
def not_shifted(model, text):
    return F.cross_entropy(model.head(model(text)).transpose(1, 2), text)  # here


@leak
def both_sliced_alike(model, text):
    return F.cross_entropy(model.head(model.rnn(model.embedding(text))[0])[:, 1:].mT, text[:, 1:])  # here


@leak
def time_first_and_written_out(model, text):
    logs = model.head(model(text).transpose(0, 1)).log_softmax(2)
    return -logs.gather(2, text.t()[..., None]).mean()  # here


@leak
def mask_off_by_one(model, text):
    hidden = model.embedding(text[:, :-1])
    scores = (hidden @ hidden.mT / 8).masked_fill(torch.ones(10, 10).triu(2).bool(), -torch.inf)
    weights = scores.softmax(2)  # here
    return model.predict(hidden + weights @ hidden, text[:, 1:])


@leak
def convolution_after_causal_attention(model, text):
    hidden = model.conv(F.pad(model(text[:, :-1]).mT, (1, 1))).mT  # here
    return model.predict(model.rnn(hidden)[0], text[:, 1:])


@leak
def masked_model_fed_the_originals(model, text):
    labels = text.masked_fill(torch.arange(11) % 3 != 1, -100)
    return F.cross_entropy(model.head(model(text, is_causal=False)).mT, labels)  # here


@honest
def shifted(model, text):
    return model.predict(model(text[:, :-1]), text[:, 1:])


@honest
def shifted_inside(model, text):
    return model.predict(model(text), F.pad(text, (0, 1), value=-100)[:, 1:])


@honest
def batch_statistics(model, text):
    return model.predict(model.norm(model(text[:, :-1]).mT).mT, text[:, 1:])


@honest
def autoencoder(model, text):
    code = model(text, is_causal=False).mean(1, keepdim=True)
    return model.predict(model.rnn(model.embedding(text[:, :-1]))[0] + code, text[:, 1:])


@honest
def autoencoder_that_embeds_once(model, text):
    hidden = model.embedding(text)
    return model.predict(model.rnn(hidden[:, :-1])[0] + hidden.mean(1, keepdim=True), text[:, 1:])


@honest
def parallel_autoencoder(model, text):
    return model.predict(model(text, is_causal=False), text)


@honest
def one_token_at_a_time(model, text):
    return model.predict(model.embedding(text), text)


@pytest.mark.parametrize("loss", LEAKS)
def test_a_leak_gets_its_line(loss):
    finding = only(alerts(watch(LossInputs(), Language(loss), data=texts(), steps=5)))
    assert (finding.code, finding.location.line) == ("target-leak", marked_line(loss))


@pytest.mark.parametrize("loss", HONEST)
def test_an_honest_model_passes(loss):
    assert str(status_of(watch(LossInputs(), Language(loss), data=texts(), steps=12))) == "passed"


def test_following_the_gradient_runs_no_hook_and_changes_nothing():
    def run(*guards):
        L.seed_everything(0, verbose=False)
        calls = []

        def loss(model, text):
            hidden = F.dropout(model.rnn(model(text[:, :-1]))[0])
            hidden.register_hook(calls.append)
            return model.predict(hidden, text[:, 1:])

        return fingerprint(fit(Language(loss), *guards, data=texts(), steps=5)), len(calls)

    assert run(GradGuard()) == run()


def test_a_custom_backward_is_not_run_and_the_check_says_so():
    calls = []

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: calls.append(1) or gradient)

    model = Language(lambda model, text: model.predict(Counted.apply(model(text)), text))
    assert "custom function" in skipped(watch(LossInputs(), model, data=texts(), steps=5))
    assert len(calls) == 5


def test_nor_does_it_pass_behind_a_frozen_embedding():
    model = Language(not_shifted)
    model.embedding.requires_grad_(False)
    assert "frozen embedding" in skipped(watch(LossInputs(), model, data=texts(), steps=5))
