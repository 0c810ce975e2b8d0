"""The models whose training the overhead benchmark measures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Batch = tuple[Tensor, Tensor]
DISTINCT_BATCHES = 256


class Learner(L.LightningModule):
    def __init__(self, net: nn.Module, rate: float = 1e-3) -> None:
        super().__init__()
        self.net, self.rate = net, rate

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        output = self.net(batch[0])
        return cross_entropy(getattr(output, "logits", output).flatten(0, -2), batch[1].flatten())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int = 1000, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(64, width)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth))
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))


class Residuals(nn.Module):
    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(tensors // 2 - 1))
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x).tanh() / len(self.blocks) ** 0.5
        return self.head(x)


def features() -> list[Batch]:
    rule = torch.randn(32, 10)
    return [(x, (x @ rule + torch.randn(64, 10)).argmax(1)) for x in torch.randn(DISTINCT_BATCHES, 64, 32)]


def texts(size: int, length: int) -> list[Batch]:
    inputs = torch.randint(1000, (DISTINCT_BATCHES, size, length))
    return [(x, torch.where(torch.rand(size, length) < 0.2, torch.randint_like(x, 1000), x // 2)) for x in inputs]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()


@dataclass(frozen=True)
class Workload:
    """A model, its data, and how many steps count as its opening and as the cycle that follows."""

    build: Callable[[], tuple[Learner, list[Batch]]]
    opening: int = 200
    cycle: int = 1000

    @property
    def steps(self) -> int:
        return self.opening + self.cycle


WORKLOADS = {
    "mlp": Workload(lambda: (Learner(mlp()), features()), cycle=4000),
    "transformer-2x16": Workload(lambda: (Learner(Transformer()), texts(2, 16)), cycle=2000),
    "transformer-16x64": Workload(lambda: (Learner(Transformer()), texts(16, 64))),
    # Steps 10 to 110 hold four sets of histograms and a round of probes: more than any later thousand.
    "distilgpt2": Workload(lambda: (Learner(distilgpt2(), 5e-5), texts(2, 64)), opening=10, cycle=100),
    "500-tensors": Workload(lambda: (Learner(Residuals(500)), features()), opening=10, cycle=100),
    "5000-tensors": Workload(lambda: (Learner(Residuals(5000)), features()), opening=10, cycle=100),
    "10000-tensors": Workload(lambda: (Learner(Residuals(10000)), features()), opening=0, cycle=12),
}
ON_A_CPU = list(WORKLOADS)
# 86 million weights, which keep a GPU busy.
WORKLOADS["transformer-large"] = Workload(lambda: (Learner(Transformer(1000, 768, 12), 1e-4), texts(32, 64)), cycle=300)
