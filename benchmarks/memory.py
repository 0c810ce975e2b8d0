"""The memory that GradGuard holds after 5,000 and after 50,000 steps of one run.

Usage: python benchmarks/memory.py [STEPS ...]

It adds up every Python object, array and tensor that can be reached from the guard, short of the Trainer and what that
owns. The model has a fault early on, so that there is a finding to keep.
"""

import gc
import logging
import sys
import tempfile
import types

import lightning as L
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradguard import GradGuard

_NOT_OURS = (type, types.ModuleType, types.FunctionType, types.CodeType, L.Trainer, Logger, logging.Logger)
_THE_USERS = (nn.Module, nn.Parameter, torch.optim.Optimizer)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def training_step(self, batch, batch_idx):
        hidden = self.encoder(batch).tanh()
        if self.global_step in range(200, 400):
            hidden = hidden.detach()
        return nn.functional.cross_entropy(self.head(hidden), batch[:, :3].argmax(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def bytes_held(root):
    seen, pending, total = set(), [root], 0
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (*_NOT_OURS, *_THE_USERS)):
            continue
        seen.add(id(item))
        total += sys.getsizeof(item) + (item.untyped_storage().nbytes() if isinstance(item, torch.Tensor) else 0)
        pending += gc.get_referents(item)
    return total


class Measures(L.Callback):
    def __init__(self, guard, steps):
        self.guard, self.steps = guard, steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            held, findings = bytes_held(self.guard) / 1024, len(self.guard.findings)
            print(f"{trainer.global_step:>7,} steps: {held:7.1f} KiB, {findings} findings", flush=True)


def main(steps):
    L.seed_everything(0, verbose=False)
    guard = GradGuard()
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            max_steps=max(steps),
            callbacks=[guard, Measures(guard, steps)],
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Model(), DataLoader(torch.randn(8000, 8), batch_size=16))


if __name__ == "__main__":
    logging.getLogger("lightning_gradguard").setLevel(logging.CRITICAL)
    main([int(argument) for argument in sys.argv[1:]] or [5_000, 50_000])
