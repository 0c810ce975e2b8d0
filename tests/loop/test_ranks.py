"""Plain DDP, where nothing promises that the ranks do the same."""

import random
from contextlib import nullcontext

import torch
from distributed.pair import succeed
from kit import alerts, classification, marked_line
from loop.subjects import Net, state_of
from torch import distributed
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_gradguard import GradGuard


def train(watches=True, cut=False, splits=True, past_ddp=False, validates=False, uneven=False):
    torch.manual_seed(0)
    random.seed(0)
    rank, net, dataset = distributed.get_rank(), Net(cut), classification().dataset
    model = DistributedDataParallel(net, find_unused_parameters=cut)
    data = DataLoader(dataset, 8, sampler=DistributedSampler(dataset) if splits else None)  # loader
    optimizer, guard = torch.optim.Adam(model.parameters(), 1e-2), GradGuard()
    with guard.watch(model, "logs") if watches else nullcontext(), model.join() if uneven else nullcontext():
        for _ in range(2 + uneven * rank):
            for x, y in data:
                optimizer.zero_grad()
                F.cross_entropy((net if past_ddp else model)(x), y).backward()  # here
                optimizer.step()
            if validates and rank == 0:
                evaluate(net, dataset.tensors[0])
            if validates:
                distributed.barrier()
    return [(f.code, f.location and f.location.line) for f in alerts(guard)], state_of(net), str(guard.summary())


@torch.no_grad()
def evaluate(net, x):
    net.eval()
    net(x)
    net.train()


def each_way():
    alone = train(watches=distributed.get_rank() == 0)
    faults = {name: train(**{name: name != "splits"})[0] for name in ("cut", "splits", "past_ddp")}
    bare, watched, uneven = train(watches=False), train(validates=True), train(uneven=True)
    return faults, watched[0] + alone[0] + uneven[0], bare[1] == watched[1] == alone[1], alone[2]


def test_findings_reach_all_ranks_and_a_rank_that_acts_alone_hangs_none():
    first, second = succeed(each_way)
    faults = {
        "cut": [("no-gradient", marked_line(Net))],
        "splits": [("repeated-data", marked_line(train, "# loader"))],
        "past_ddp": [("replica-drift", marked_line(train))],
    }
    assert [each.value[:3] for each in (first, second)] == [(faults, [], True)] * 2
    assert "no errors or warnings after 60 batches" in first.value[3]
    assert "so they were not compared" in first.value[3]
    assert (first.printed.count("error[no-gradient]"), second.printed.count("GradGuard")) == (1, 0)
