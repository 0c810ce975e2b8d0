"""Node, graph and link prediction with torch-geometric, on graphs with planted communities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import stochastic_blockmodel_graph

from .recipe import EPOCH, EPOCHS, Fields, Recipe, accuracy, each_epoch, on_plateau

GROUPS, FEATURES = 3, 8


def communities(size: int, inside: float, across: float) -> Data:
    edges = stochastic_blockmodel_graph([size] * GROUPS, across + (inside - across) * torch.eye(GROUPS))
    groups = torch.arange(GROUPS).repeat_interleave(size)
    return Data(x=F.one_hot(groups, FEATURES) + 0.8 * torch.randn(len(groups), FEATURES), edge_index=edges, y=groups)


class GraphRecipe(Recipe):
    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training_rows, batch_size=self.rows, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out_rows, batch_size=self.rows)


class Nodes(GraphRecipe):
    """One graph is the batch. Half of its nodes have a label, and the others validate."""

    rows = 1

    def __init__(self) -> None:
        super().__init__()
        self.model = gnn.GAT(FEATURES, 16, 2, GROUPS, dropout=0.3, act="elu", v2=True, heads=2)

    def prepare_data(self) -> None:
        graph = communities(40, 0.12, 0.015)
        labelled = torch.rand(graph.num_nodes) < 0.5
        self.training_rows = [graph.clone().update({"chosen": labelled})] * EPOCH
        self.held_out_rows = [graph.clone().update({"chosen": ~labelled})]

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch.x, batch.edge_index)[batch.chosen], batch.y[batch.chosen])

    def scores(self, batch: Batch) -> Fields:
        return {"accuracy": accuracy(self.model(batch.x, batch.edge_index)[batch.chosen], batch.y[batch.chosen])}

    def configure_optimizers(self) -> Any:
        return on_plateau(torch.optim.Adam(self.parameters(), 5e-3, weight_decay=5e-4))


class WholeGraphs(GraphRecipe):
    """Tells how densely the communities of a graph are knit."""

    def __init__(self) -> None:
        super().__init__()
        self.model = gnn.GIN(FEATURES, 16, 2, norm="batch_norm", jk="cat")
        self.head = gnn.MLP([16, 16, 2], norm=None, dropout=0.2)

    def examples(self, count: int) -> list[Data]:
        labels = torch.randint(2, (count, 1))
        return [communities(4, 0.4 + 0.4 * float(label), 0.05).update({"y": label}) for label in labels]

    def forward(self, batch: Batch) -> Tensor:
        return self.head(gnn.global_add_pool(self.model(batch.x, batch.edge_index), batch.batch))

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch), batch.y)

    def scores(self, batch: Batch) -> Fields:
        return {"accuracy": accuracy(self(batch), batch.y)}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 5e-3)
        return each_epoch(optimizer, lr_scheduler.StepLR(optimizer, 2, 0.5))


class NodeEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.mean, self.log_std = gnn.GCNConv(FEATURES, 16), gnn.GCNConv(16, 8), gnn.GCNConv(16, 8)

    def forward(self, x: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(x, edges).relu()
        return self.mean(hidden, edges), self.log_std(hidden, edges)


class Links(GraphRecipe):
    rows = 1

    def __init__(self) -> None:
        super().__init__()
        self.model = gnn.VGAE(NodeEncoder())

    def prepare_data(self) -> None:
        split = RandomLinkSplit(0.15, 0.0, is_undirected=True, split_labels=True, add_negative_train_samples=False)
        training, held_out, _ = split(communities(30, 0.25, 0.01))
        self.training_rows, self.held_out_rows = [training] * EPOCH, [held_out]

    def loss(self, batch: Batch) -> Tensor:
        codes = self.model.encode(batch.x, batch.edge_index)
        return self.model.recon_loss(codes, batch.pos_edge_label_index) + self.model.kl_loss() / batch.num_nodes

    def scores(self, batch: Batch) -> Fields:
        codes = self.model.encode(batch.x, batch.edge_index)
        auc, precision = self.model.test(codes, batch.pos_edge_label_index, batch.neg_edge_label_index)
        return {"auc": torch.tensor(auc), "average_precision": torch.tensor(precision)}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        return each_epoch(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS))


RECIPES: dict[str, Callable[[], Recipe]] = {
    "torch-geometric/gat": Nodes,
    "torch-geometric/gin": WholeGraphs,
    "torch-geometric/vgae": Links,
}
