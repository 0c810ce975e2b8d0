"""Small models, data and a quiet Trainer for the tests."""

import hashlib
import inspect
import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CAN_SCRIPT = hasattr(torch.jit, "script")
QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def loader(*tensors, batch_size=16):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, shuffle=True, drop_last=True)


def classification(features=8, classes=3, rows=480, batch_size=16):
    x = torch.randn(rows, features)
    return loader(x, (x @ torch.randn(features, classes)).argmax(1), batch_size=batch_size)


class Classifier(L.LightningModule):
    """Learns `classification()`. Tests override one method to plant a fault."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.encoder(x))

    def loss(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


class ManualClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class StopAfter(L.Callback):
    """Counts batches, which `max_steps` cannot do when no optimizer steps."""

    def __init__(self, batches):
        self.remaining = batches

    def on_train_batch_end(self, trainer, *_):
        self.remaining -= 1
        trainer.should_stop |= self.remaining <= 0


def fit(module, *callbacks, steps=60, data=None, **trainer_arguments):
    """Train for `steps` batches."""
    trainer = L.Trainer(**{**QUIET, "max_epochs": -1, **trainer_arguments}, callbacks=[*callbacks, StopAfter(steps)])
    trainer.fit(module, classification() if data is None else data)
    return trainer


def alerts(callback):
    return [finding for finding in callback.findings if finding.severity != "info"]


def only(items):
    assert len(items) == 1, "\n".join(map(str, items)) or "nothing found"
    return items[0]


def golden(name, text):
    """The agreed text. `UPDATE_GOLDEN=1` makes it this one."""
    path = Path(__file__).parent / "golden" / name
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    return path.read_text(encoding="utf-8")


def marked_line(owner, marker="# here"):
    """The number of the one line in a class or function that ends with the marker."""
    lines, first = inspect.getsourcelines(owner)
    return only([first + offset for offset, line in enumerate(lines) if line.rstrip().endswith(marker)])


def fingerprint(trainer):
    """A hash of weights, buffers, optimizer state, the user's logged metrics and the random generators."""
    digest = hashlib.sha256(repr((random.random(), np.random.rand(), torch.rand(1).item())).encode())
    values = list(trainer.lightning_module.state_dict().values())
    values += [value for opt in trainer.optimizers for state in opt.state.values() for value in state.values()]
    values += [value for name, value in sorted(trainer.callback_metrics.items()) if not name.startswith("gradguard")]
    for value in values:
        if isinstance(value, torch.Tensor):
            digest.update(value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def events(log_dir):
    """Everything in a run's event files."""
    return EventAccumulator(str(log_dir), size_guidance={"scalars": 0, "histograms": 0, "tensors": 0}).Reload()


def with_scaler(**scaler_arguments):
    """Trainer arguments for real loss scaling, which `precision="16-mixed"` drops on a CPU."""
    scaler = torch.amp.GradScaler("cpu", **scaler_arguments)
    return {"plugins": [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}


def optimized_by(make_optimizer, base=Classifier):
    """A `base` whose `configure_optimizers` is `make_optimizer(parameters)`."""

    class Model(base):
        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    return Model()


def scheduled(factor, interval="step", base=Classifier):
    """A `base` whose learning rate is multiplied by `factor(step)`."""

    def make_optimizer(parameters):
        optimizer = torch.optim.Adam(parameters, lr=1e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}

    return optimized_by(make_optimizer, base)


def watch(callback, module, **fit_arguments):
    """Train with one callback of ours, and return it."""
    fit(module, callback, **fit_arguments)
    return callback


ENCODER = ("encoder.0.weight", "encoder.0.bias")
HEAD = ("head.weight", "head.bias")


class ForgottenEncoder(Classifier):
    """The optimizer holds only the head: one `stale-weights` error."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=1e-2)


class FlatEncoder(Classifier):
    """One `zero-gradient` warning."""

    def forward(self, x):
        return self.head(self.encoder(x).sign())


def status_of(check):
    """The summary's line for a check that has been a callback of its own."""
    return only(check._engine.statuses())


def skipped(check):
    return status_of(check).detail if status_of(check).outcome == "skipped" else ""


class Unlistable(Classifier):
    """From its ninth step on, on some ranks, it refuses to list its parameters. Only GradGuard asks."""

    ranks = (0,)

    def named_parameters(self, *args, **kwargs):
        if (
            not args
            and not kwargs
            and self._trainer
            and self.trainer.training
            and self.global_step > 8
            and self.global_rank in self.ranks
        ):
            raise ZeroDivisionError("planted")
        return super().named_parameters(*args, **kwargs)


def with_loss(loss, base=Classifier):
    """A `base` whose loss is `loss(model, x, y)`."""

    class Model(base):
        def loss(self, batch):
            return loss(self, *batch)

    return Model()


def collector():
    """A list, and a decorator that adds a function to it as a test's parameter."""
    collected = []

    def add(function):
        collected.append(pytest.param(function, id=function.__name__))
        return function

    return collected, add
