"""One faulty run, under `lightning` or `pytorch_lightning`."""

import torch
from kit import QUIET, classification
from torch import nn


def train(package, logger, *callbacks, after_batch=lambda step: None, axis=None, **trainer_arguments):
    """The optimizer holds only the head: one `stale-weights` error. The loss is logged at every fifth step."""

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(self.head(self.encoder(batch[0])), batch[1])
            self.log("loss", loss)
            if axis:
                self.log("step", float(axis(self.global_step)))
            return loss

        def on_train_batch_end(self, *_):
            after_batch(self.global_step - 1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), lr=1e-2)

    package.seed_everything(0, verbose=False)
    arguments = {**QUIET, "logger": logger, "max_epochs": 2, "log_every_n_steps": 5, **trainer_arguments}
    trainer = package.Trainer(**arguments, callbacks=list(callbacks))
    trainer.fit(Model(), classification())
    return trainer
