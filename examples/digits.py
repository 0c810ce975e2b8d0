"""A small CNN on scikit-learn's handwritten digits, watched by GradGuard.

python examples/digits.py fit                                   # healthy
python examples/digits.py fit --model.bug detached_features     # one of the bugs in `Bug`
python examples/digits.py fit --config configs/strict.yaml
tensorboard --logdir lightning_logs
"""

from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import ArgsType, LightningCLI
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

Bug = Literal[
    "shuffled_labels",  # found by ConstantLoss
    "detached_features",  # found by MissingGradients
    "forgotten_head",  # found by StaleWeights
    "wrong_backward",  # found by GradCheck
]

CLASSES = 10


class SwishFunction(torch.autograd.Function):
    """x * sigmoid(x), with a hand-written backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forget_product_rule: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.forget_product_rule = forget_product_rule
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        if ctx.forget_product_rule:
            return gradient * gate, None
        return gradient * (gate + x * gate * (1 - gate)), None


class Swish(nn.Module):
    def __init__(self, forget_product_rule: bool) -> None:
        super().__init__()
        self.forget_product_rule = forget_product_rule

    def forward(self, x: Tensor) -> Tensor:
        return SwishFunction.apply(x, self.forget_product_rule)


class DigitClassifier(LightningModule):
    """Two convolutions and a linear head.

    Args:
        bug: A mistake to plant. None of them makes training crash.
        learning_rate: For Adam.
    """

    def __init__(self, bug: Bug | None = None, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.bug = bug
        self.learning_rate = learning_rate
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, kernel_size=3, padding=1),
            Swish(forget_product_rule=bug == "wrong_backward"),
            nn.Conv2d(16, 32, kernel_size=3, padding=1, stride=2),
            nn.GELU(),
            nn.Flatten(),
        )
        self.head = nn.Linear(32 * 4 * 4, CLASSES)
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(images)
        if self.bug == "detached_features":
            features = features.detach()
        return self.head(features)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        if self.bug == "shuffled_labels":
            labels = labels[torch.randperm(len(labels))]
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.accuracy.update(self(images), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = self.encoder if self.bug == "forgotten_head" else self
        return torch.optim.Adam(trained.parameters(), lr=self.learning_rate)


class Digits(LightningDataModule):
    """1,797 images of 8 by 8 pixels. They come with scikit-learn, so nothing is downloaded."""

    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        dataset = TensorDataset(images, torch.tensor(digits.target, dtype=torch.long))
        self.training, self.validation = random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, self.batch_size)


def main(args: ArgsType = None) -> LightningCLI:
    return LightningCLI(
        DigitClassifier,
        Digits,
        args=args,
        seed_everything_default=0,
        parser_kwargs={"fit": {"default_config_files": [str(Path(__file__).with_suffix(".yaml"))]}},
    )


if __name__ == "__main__":
    main()
