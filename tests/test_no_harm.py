"""Weights, buffers, optimizer state, logged metrics and generators end bit-identical with and without the guard."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from kit import Classifier, ManualClassifier, fingerprint, fit, loader, optimized_by, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torchmetrics import MeanMetric

from lightning_gradguard import ConstantLoss, GradCheck, GradGuard, GradientHistograms


class Noisy(Classifier):
    """Draws on every generator, and has buffers and a metric."""

    def __init__(self):
        super().__init__()
        self.encoder.extend([nn.BatchNorm1d(16), nn.Dropout(0.3)])
        self.mean = MeanMetric()

    def loss(self, batch):
        loss = super().loss(batch) * (1 + random.random() + np.random.rand())
        self.mean.update(loss.detach())
        self.log("loss", loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss


class Manual(Noisy, ManualClassifier):
    def configure_optimizers(self):
        return [torch.optim.Adam(self.encoder.parameters()), torch.optim.SGD(self.head.parameters(), 0.1, 0.9)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers(use_pl_optimizer=False):
            optimizer.zero_grad()
            self.loss(batch).backward()
            optimizer.step()


class Broken(Noisy):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


def sparse():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9), Noisy)
    model.encoder[0] = nn.Embedding(5, 16, sparse=True)
    tokens = torch.randint(5, (200,))
    return model, {"data": loader(tokens, tokens % 3)}


SETUPS = {
    "plain": lambda: (Noisy(), {}),
    "accumulated-and-clipped": lambda: (Noisy(), {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}),
    "bf16-mixed": lambda: (Noisy(), {"precision": "bf16-mixed"}),
    "scaled": lambda: (Noisy(), with_scaler(init_scale=2.0**20)),
    "scaled-and-fused": lambda: (optimized_by(lambda p: torch.optim.Adam(p, fused=True), Noisy), with_scaler()),
    "lbfgs": lambda: (optimized_by(lambda p: torch.optim.LBFGS(p, 0.01, max_iter=2, history_size=2), Noisy), {}),
    "manual": lambda: (Manual(), {}),
    "sparse": sparse,
    "broken": lambda: (Broken(), {}),
}


def train(setup, *callbacks):
    L.seed_everything(1, verbose=False)
    model, arguments = SETUPS[setup]()
    trainer = fit(model, *callbacks, steps=65, logger=TensorBoardLogger("logs"), **arguments)
    return fingerprint(trainer), sorted(trainer.callback_metrics)


@pytest.mark.parametrize("setup", SETUPS)
def test_training_is_bit_identical(setup):
    guard = GradGuard(
        constant_loss=ConstantLoss(monitor="mean" if setup == "plain" else None),
        gradcheck=GradCheck(modules=["encoder", "head"], every_n_steps=40),
        histograms=GradientHistograms(every_n_steps=20),
    )
    assert train(setup, guard) == train(setup)
    assert [str(finding) for finding in guard.findings if finding.code == "check-failed"] == []


def test_the_comparison_notices_a_callback_that_draws_one_random_number():
    class Draws(L.Callback):
        def on_train_end(self, *_):
            torch.rand(1)

    assert train("plain", Draws()) != train("plain")


def test_the_model_is_left_without_hooks_or_attributes_of_ours():
    def layout(*callbacks):
        model = Broken()
        fit(model, *callbacks)
        return [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    assert layout(GradGuard(gradcheck=GradCheck(modules="head"))) == layout()
