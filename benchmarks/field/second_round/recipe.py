"""What the recipes of this round share: the length of an epoch, the data loaders and the Trainer."""

from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from running import BATCHES, with_checkpoints
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

EPOCH = 25
EPOCHS = BATCHES // EPOCH
Fields = dict[str, Tensor]


class Recipe(L.LightningModule):
    """A subclass gives `draw`, `loss` and its optimizers, and may add `scores`."""

    rows = 16
    clip: float | None = None
    inference_mode = True

    def draw(self, count: int) -> Fields:
        raise NotImplementedError

    def loss(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def scores(self, batch: Any) -> Fields:
        return {}

    def prepare_data(self) -> None:
        self.training_rows, self.held_out_rows = self.examples(EPOCH * self.rows), self.examples(2 * self.rows)

    def examples(self, count: int) -> Any:
        fields = self.draw(count)
        return [{key: values[row] for key, values in fields.items()} for row in range(count)]

    def train_dataloader(self) -> Any:
        return DataLoader(self.training_rows, batch_size=self.rows, shuffle=True)

    def val_dataloader(self) -> Any:
        return DataLoader(self.held_out_rows, batch_size=self.rows)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, batch_size=self.rows)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        scores = {"loss": self.loss(batch), **self.scores(batch)}
        self.log_dict({f"val_{name}": score for name, score in scores.items()}, batch_size=self.rows)


def each_step(optimizer: Optimizer, schedule: LRScheduler) -> Any:
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def each_epoch(optimizer: Optimizer, schedule: LRScheduler) -> Any:
    return {"optimizer": optimizer, "lr_scheduler": schedule}


def on_plateau(optimizer: Optimizer, factor: float = 0.5) -> Any:
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=1)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).float().mean()


def weights_of(module: nn.Module) -> nn.Module:
    """Only the tensors of its state, to be compared: some libraries keep settings there too."""
    weights = nn.Module()
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            weights.register_buffer(name.replace(".", "/"), value)
    return weights


def train(make: Callable[[], Any], callbacks: list[Any]) -> nn.Module:
    recipe = make()
    trainer = L.Trainer(
        **with_checkpoints(callbacks),
        max_epochs=EPOCHS,
        limit_train_batches=EPOCH,
        gradient_clip_val=recipe.clip,
        inference_mode=recipe.inference_mode,
    )
    trainer.fit(recipe)
    return weights_of(recipe)
