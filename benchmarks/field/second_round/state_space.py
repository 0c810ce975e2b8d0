"""Selective state-space models of mambapy."""

from collections.abc import Callable
from typing import Any

import torch
from mambapy.jamba import JambaLM, JambaLMConfig, load_balancing_loss
from mambapy.mamba import Mamba, MambaConfig, RMSNorm
from running import BATCHES
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .recipe import Fields, Recipe, accuracy, each_step

WORDS, LENGTH, EXPERTS = 20, 16, 4


def adamw(module: nn.Module, rate: float) -> torch.optim.AdamW:
    """Decays the matrices, except those of the state's dynamics."""
    decayed, others = [], []
    for parameter in module.parameters():
        (decayed if parameter.dim() > 1 and not hasattr(parameter, "_no_weight_decay") else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, rate, betas=(0.9, 0.95))


class Latch(Recipe):
    """Has to give the last value that came with a mark."""

    clip = 1.0

    def __init__(self) -> None:
        super().__init__()
        mamba = Mamba(MambaConfig(d_model=16, n_layers=2, d_state=4))
        self.model = nn.Sequential(nn.Linear(2, 16), mamba, RMSNorm(16), nn.Linear(16, 1))

    def draw(self, count: int) -> Fields:
        values, marks = torch.randn(count, LENGTH), torch.rand(count, LENGTH) < 0.3
        marks[:, 0] = True
        latest = (marks * torch.arange(LENGTH)).cummax(1).values
        return {"inputs": torch.stack([values, marks.float()], -1), "targets": values.gather(1, latest)[..., None]}

    def loss(self, batch: Fields) -> Tensor:
        return F.mse_loss(self.model(batch["inputs"]), batch["targets"])

    def scores(self, batch: Fields) -> Fields:
        return {"mae": F.l1_loss(self.model(batch["inputs"]), batch["targets"])}

    def configure_optimizers(self) -> Any:
        optimizer = adamw(self, 1e-2)
        warm, cool = lr_scheduler.LinearLR(optimizer, 0.05, 1, 15), lr_scheduler.CosineAnnealingLR(optimizer, BATCHES)
        return each_step(optimizer, lr_scheduler.SequentialLR(optimizer, [warm, cool], [15]))


class Jamba(Recipe):
    """A language model of a Mamba layer and an attention layer with experts."""

    rows, clip = 8, 1.0

    def __init__(self) -> None:
        super().__init__()
        attention = {"num_attention_heads": 2, "num_key_value_heads": 1, "attn_layer_offset": 1, "attn_layer_period": 2}
        self.model = JambaLM(JambaLMConfig(16, 2, 32, d_state=4, num_experts=EXPERTS, vocab_size=WORDS, **attention))

    def draw(self, count: int) -> Fields:
        strides = torch.randint(1, 4, (count, 1)) * torch.arange(LENGTH + 1)
        tokens = 1 + (torch.randint(WORDS, (count, 1)) + strides) % (WORDS - 1)
        return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}

    def loss(self, batch: Fields) -> Tensor:
        logits, routes = self.model(batch["tokens"])
        return F.cross_entropy(logits.mT, batch["labels"]) + 1e-3 * load_balancing_loss(routes, EXPERTS, 2)

    def scores(self, batch: Fields) -> Fields:
        return {"accuracy": accuracy(self.model(batch["tokens"])[0], batch["labels"])}

    def configure_optimizers(self) -> Any:
        optimizer = adamw(self, 5e-3)
        trapezoid = lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 10, 1, (BATCHES - n) / 30))
        return each_step(optimizer, trapezoid)


RECIPES: dict[str, Callable[[], Recipe]] = {"mambapy/mamba": Latch, "mambapy/jamba": Jamba}
