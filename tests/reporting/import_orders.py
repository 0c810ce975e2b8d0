"""A program that imports the Lightning packages and GradGuard in the order of its arguments, and uses them."""

import importlib
import json
import logging
import pickle
import sys
import warnings
from pathlib import Path

import torch
from lightning_utilities.core import rank_zero

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
CONFIG = """
trainer:
  callbacks:
    - class_path: lightning_gradguard.StaleWeights
    - class_path: __main__.Own
"""
SETTINGS = {"accelerator": "cpu", "max_steps": 60, "enable_checkpointing": False, "enable_progress_bar": False}


def model_of(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.used, self.spare = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)

        def training_step(self, batch, batch_idx):
            return (self.used(batch) + self.spare(batch)).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(48, 2), batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.used.parameters(), lr=0.1)

    return Model


def use(name, ours, guard):
    package = sys.modules[name]
    model = model_of(package)
    package.Trainer(**SETTINGS, callbacks=guard).fit(model())
    importlib.import_module("lightning_gradguard.testing")

    class WithGuard(importlib.import_module(f"{name}.cli").LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_lightning_class_args(ours.NonFinite, "non_finite")

    Path("config.yaml").write_text(CONFIG)
    cli = WithGuard(model, args=["--config=config.yaml"], trainer_defaults=SETTINGS, run=False)
    cli.trainer.fit(cli.model)
    checks = [callback for callback in cli.trainer.callbacks if isinstance(callback, ours.Check)]
    return [[finding.code for finding in callback.findings] for callback in (guard, *checks)]


def outcome(order):
    for name in order:
        module = importlib.import_module(name)
        if name == "lightning_gradguard":
            ours, guard = module, pickle.loads(pickle.dumps(module.GradGuard()))
            globals()["Own"] = type("Own", (ours.Check,), {})
    return {
        "findings": [use(name, ours, guard) for name in order if name in PACKAGES],
        "imported": [name for name in PACKAGES if name in sys.modules],
        "logger": rank_zero.log.name,
        "deprecation": rank_zero.rank_zero_deprecation_category.__module__,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    order, sys.argv[1:] = sys.argv[1:], []
    Path("outcome.json").write_text(json.dumps(outcome(order)))
