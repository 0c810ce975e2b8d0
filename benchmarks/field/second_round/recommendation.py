"""Ranking, retrieval and next-item models of torch-rechub, on users who each prefer one genre."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.loss_func import BPRLoss
from torch_rechub.models import matching, multi_task, ranking
from torchmetrics.functional.classification import binary_auroc

from .recipe import EPOCHS, Fields, Recipe, each_epoch, on_plateau

USERS, GENRES, PER_GENRE, HISTORY, WIDTH = 40, 4, 12, 8, 8
ITEMS = GENRES * PER_GENRE + 1  # Item 0 pads.


def of_genre(genre: Tensor) -> Tensor:
    return 1 + genre * PER_GENRE + torch.randint_like(genre, PER_GENRE)


def impressions(count: int) -> Fields:
    user, price = torch.randint(USERS, (count,)), torch.rand(count)
    taste = user % GENRES
    genre = torch.where(torch.rand(count) < 0.3, taste, torch.randint(GENRES, (count,)))
    real = torch.arange(HISTORY) < torch.randint(3, HISTORY + 1, (count, 1))
    click = torch.bernoulli(torch.sigmoid(5 * (genre == taste) - 2 - price))
    return {
        "user": user,
        "item": of_genre(genre),
        "genre": genre,
        "price": price,
        "history": of_genre(taste[:, None].repeat(1, HISTORY)) * real,
        "click": click,
        "purchase": click * torch.bernoulli(1 - price),
    }


def categories() -> list[SparseFeature]:
    return [
        SparseFeature("user", USERS, WIDTH),
        SparseFeature("item", ITEMS, WIDTH, padding_idx=0),
        SparseFeature("genre", GENRES, WIDTH),
    ]


def history(pooling: str) -> SequenceFeature:
    return SequenceFeature("history", ITEMS, WIDTH, pooling=pooling, shared_with="item", padding_idx=0)


def deep_fm() -> nn.Module:
    sparse = categories()
    return ranking.DeepFM([DenseFeature("price"), *sparse], sparse, {"dims": [32, 16], "dropout": 0.2})


def dcn_v2() -> nn.Module:
    features = [DenseFeature("price"), *categories()]
    return ranking.DCNv2(features, 2, {"dims": [32, 16], "dropout": 0.2}, low_rank=4, num_experts=2)


def din() -> nn.Module:
    user, item, genre = categories()
    return ranking.DIN([user, genre], [history("concat")], [item], {"dims": [32, 16]}, {"dims": [16]})


def dssm() -> nn.Module:
    user, item, genre = categories()
    tower = {"dims": [32, 16], "activation": "prelu"}
    return matching.DSSM([user, history("mean")], [item, genre], tower, tower)


class Clicks(Recipe):
    rows = 64

    def __init__(self, make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = make()

    def draw(self, count: int) -> Fields:
        return impressions(count)

    def loss(self, batch: Fields) -> Tensor:
        return F.binary_cross_entropy(self.model(batch), batch["click"])

    def scores(self, batch: Fields) -> Fields:
        return {"auc": binary_auroc(self.model(batch), batch["click"].long())}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 3e-3, weight_decay=1e-5)
        return each_epoch(optimizer, lr_scheduler.StepLR(optimizer, 2, 0.8))


class ClicksAndPurchases(Recipe):
    rows = 64

    def __init__(self) -> None:
        super().__init__()
        features = [DenseFeature("price"), *categories()]
        self.model = multi_task.MMOE(features, ["classification"] * 2, 3, {"dims": [16]}, [{"dims": [8]}] * 2)

    def draw(self, count: int) -> Fields:
        return impressions(count)

    def loss(self, batch: Fields) -> Tensor:
        return F.binary_cross_entropy(self.model(batch), torch.stack([batch["click"], batch["purchase"]], 1))

    def scores(self, batch: Fields) -> Fields:
        chances = zip(("click", "purchase"), self.model(batch).T, strict=True)
        return {f"{task}_auc": binary_auroc(chance, batch[task].long()) for task, chance in chances}

    def configure_optimizers(self) -> Any:
        return on_plateau(torch.optim.Adam(self.parameters(), 3e-3, weight_decay=1e-4))


class NextItem(Recipe):
    """SASRec on sessions, padded on the left, that mostly go on to one of the next two items."""

    rows = 32

    def __init__(self) -> None:
        super().__init__()
        features = [
            SequenceFeature(name, ITEMS, 16, pooling="concat", shared_with=None if name == "seq" else "seq")
            for name in ("seq", "pos", "neg")
        ]
        self.model, self.criterion = matching.SASRec(features, max_len=HISTORY, dropout_rate=0.2), BPRLoss()

    def draw(self, count: int) -> Fields:
        walk = torch.randint(ITEMS, (count, 1)) + torch.randint(1, 3, (count, HISTORY + 1)).cumsum(1)
        items = 1 + walk % (ITEMS - 1)
        real = torch.arange(HISTORY) >= torch.randint(4, (count, 1))
        others = torch.randint(1, ITEMS, (count, HISTORY))
        return {"seq": items[:, :-1] * real, "pos": items[:, 1:] * real, "neg": others * real}

    def loss(self, batch: Fields) -> Tensor:
        return self.criterion(*(scores[batch["pos"] > 0] for scores in self.model(batch)))

    def scores(self, batch: Fields) -> Fields:
        liked, other = self.model(batch)
        return {"auc": (liked[:, -1] > other[:, -1]).float().mean()}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 5e-3, betas=(0.9, 0.98))
        return each_epoch(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS))


RECIPES: dict[str, Callable[[], Recipe]] = {
    "torch-rechub/deepfm": lambda: Clicks(deep_fm),
    "torch-rechub/dcn-v2": lambda: Clicks(dcn_v2),
    "torch-rechub/din": lambda: Clicks(din),
    "torch-rechub/dssm": lambda: Clicks(dssm),
    "torch-rechub/mmoe": ClicksAndPurchases,
    "torch-rechub/sasrec": NextItem,
}
