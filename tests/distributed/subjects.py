"""Models and checks for tests on two ranks."""

import random

import lightning as L
import numpy as np
import torch
from kit import Classifier, ForgottenEncoder
from torch import distributed, nn

from lightning_gradguard import Check


class Noisy(Classifier):
    """Draws on every generator, and logs across ranks."""

    def __init__(self):
        super().__init__()
        self.encoder.extend([nn.BatchNorm1d(16), nn.Dropout(0.3)])

    def loss(self, batch):
        loss = super().loss(batch) * (1 + random.random() + np.random.rand())
        self.log("loss", loss, sync_dist=True)
        return loss


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here


class CutOnRankOne(Classifier):
    start = 0

    def forward(self, x):
        hidden = self.encoder(x)
        if self.global_rank == 1 and self.trainer.fit_loop.total_batch_idx >= self.start:
            hidden = hidden.detach()  # here
        return self.head(hidden)


class NaNOnRankOne(Classifier):
    def forward(self, x):
        hidden = self.encoder(x)
        if self.global_rank == 1 and self.global_step == 12:
            hidden = (hidden - 9).sqrt()  # here
        return self.head(self.mix(hidden))

    def mix(self, hidden):
        return hidden


class ReadsInWorkers(ForgottenEncoder):
    def on_fit_end(self):
        self.trainer.strategy.barrier()
        assert self.trainer.callbacks[0].findings


class Gather(torch.autograd.Function):
    """Every rank's rows, as in SimCLR."""

    @staticmethod
    def forward(ctx, rows):
        pieces = [torch.empty_like(rows) for _ in range(distributed.get_world_size())]
        distributed.all_gather(pieces, rows.contiguous())
        return torch.cat(pieces)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        distributed.all_reduce(gradient)
        return gradient.chunk(distributed.get_world_size())[distributed.get_rank()]


class MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        values = values / distributed.get_world_size()
        distributed.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx, gradient):
        return MeanOverRanks.forward(ctx, gradient)


class SyncNorm(nn.Module):
    """Communicates as `SyncBatchNorm` does, which refuses to run on a CPU."""

    def forward(self, x):
        return x - MeanOverRanks.apply(x.mean(0))


class Contrast(nn.Module):
    def forward(self, x):
        return x + 0.1 * (x @ Gather.apply(x).T).logsumexp(1, keepdim=True)


class Recorder(Check):
    """Keeps what the checks are shown."""

    def __init__(self):
        self.losses, self.norms = [], []

    def examine(self, window):
        self.losses += window.losses.tolist()
        self.norms += window.norms.tolist()
        self.sizes = dict(zip(window.parameters.names, window.parameters.sizes.tolist(), strict=True))
        return ()


class CountsCollectives(L.Callback):
    """How many collectives the job's group has run by the start of each batch."""

    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, *_):
        self.counts.append(distributed.group.WORLD._get_sequence_number_for_group())
