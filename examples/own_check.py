"""A check of your own: it reports layers that one optimizer step changes by more than a tenth."""

from collections.abc import Iterator

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import Check, GradGuard, Symptom, Window


class LargeUpdates(Check):
    codes = ("large-update",)

    def __init__(self, *, limit: float = 0.1) -> None:
        self.limit = limit

    def examine(self, window: Window) -> Iterator[Symptom]:
        names = window.parameters.select(window.update_ratios > self.limit)
        if names:
            yield Symptom(
                code="large-update",
                severity="warning",
                message=f"one step changes {{subjects}} by more than {self.limit:.0%}",
                subjects=names,
                hint="lower the learning rate, or warm it up",
            )


class Hasty(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.3)


def main() -> GradGuard:
    L.seed_everything(0)
    x = torch.randn(2048, 4)
    guard = GradGuard(extra_checks=[LargeUpdates()])
    trainer = L.Trainer(max_steps=64, devices=1, callbacks=[guard], enable_checkpointing=False)
    trainer.fit(Hasty(), DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=32))
    return guard


if __name__ == "__main__":
    main()
