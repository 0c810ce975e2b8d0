"""A custom Function whose backward is wrong. The loss falls all the same; GradGuard finds it with no set-up."""

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard


class SoftSign(torch.autograd.Function):
    """x / (1 + |x|)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x / (1 + x.abs())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gradient / (1 + x.abs())  # the denominator should be squared


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(4, 32), nn.Linear(32, 1)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        loss = nn.functional.mse_loss(self.output(SoftSign.apply(self.hidden(x))), y)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> GradGuard:
    L.seed_everything(0)
    x = torch.randn(2048, 4)
    guard = GradGuard()
    trainer = L.Trainer(max_steps=150, devices=1, callbacks=[guard], enable_checkpointing=False)
    trainer.fit(Regressor(), DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), batch_size=32, shuffle=True))
    return guard


if __name__ == "__main__":
    main()
