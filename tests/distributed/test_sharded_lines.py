"""Under FSDP, FSDP2 and tensor parallelism a fault gets the line that it gets in a single process."""

from contextlib import suppress
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from distributed.pair import succeed
from distributed.subjects import CountsCollectives
from kit import QUIET, Classifier, StopAfter, alerts, marked_line, only
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard, MissingGradients, NonFinite, StaleWeights

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this FSDP2 cannot use a CPU")
FSDP2 = pytest.param("fsdp2", marks=needs_fsdp2)
STRATEGIES = pytest.mark.parametrize("strategy", ["fsdp", FSDP2, "tensor"])


class NestedFSDP(FSDPStrategy):
    """Lightning's own refuses a CPU."""

    def _setup_model(self, model):
        options = {**self.kwargs, "device_id": torch.device("cpu")}
        if model.dressed:
            options["mixed_precision"] = fsdp.MixedPrecision(torch.bfloat16, cast_forward_inputs=True)
            options["sharding_strategy"] = fsdp.ShardingStrategy.SHARD_GRAD_OP
        model.encoder = fsdp.FullyShardedDataParallel(model.encoder, **options)
        return fsdp.FullyShardedDataParallel(model, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.activate(self.up(x)))

    def activate(self, x):
        return x.tanh()


class Healthy(Classifier):
    """If `dressed`, with activation checkpointing, mixed precision, and weights that stay gathered."""

    block_kind = Block

    def __init__(self, strategy=None, dressed=False):
        super().__init__()
        self.block, self.kind, self.dressed = self.block_kind(), strategy, dressed
        if dressed:
            self.encoder = checkpoint_wrapper(self.encoder.append(nn.Dropout(0.1)))

    def configure_model(self):
        if self.kind == "tensor":
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.block, self.device_mesh["tensor_parallel"], plan)
        elif self.kind == "fsdp2":
            policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if self.dressed else None)
            options = {"mp_policy": policy, "reshard_after_forward": not self.dressed}
            for part in (self.encoder, self.block, self):
                fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"], **options)

    def forward(self, x):
        return self.head(self.block(self.encoder(x)))

    @property
    def is_last_rank(self):
        return self.global_rank == self.trainer.world_size - 1


class Rounding(Block):
    def activate(self, x):
        return x.round()  # zero


class Faulty(Healthy):
    block_kind = Rounding

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cut, self.quiet, self.forgotten = (nn.Linear(8, 16) for _ in range(3))
        self.spare = nn.Linear(16, 16)  # unused

    def forward(self, x):
        cut = self.cut(x).detach()  # detach
        with torch.no_grad():  # no_grad
            quiet = self.quiet(x)
        hidden = self.encoder(x)
        return self.head(self.block(hidden + cut + quiet + self.forgotten(x))).float(), hidden

    def loss(self, batch):
        logits, hidden = self(batch[0])
        penalty = hidden.float().square().mean()
        if self.is_last_rank:
            penalty = penalty.detach()  # term
        return nn.functional.cross_entropy(logits, batch[1]) + 0.1 * penalty

    def configure_optimizers(self):
        held = [parameter for name, parameter in self.named_parameters() if "forgotten" not in name]
        return torch.optim.SGD(held, lr=0.1)  # optimizer


class NaN(Healthy):
    """On one rank. Under tensor parallelism, the other meets it in an all-reduce."""

    steps = range(5, 99)

    def on_train_batch_start(self, *_):
        self.block.activate = self.spoil if self.is_last_rank and self.global_step in self.steps else torch.tanh

    def spoil(self, x):
        return (x - 99).sqrt()  # here


class NaNOnce(NaN):
    steps = (5,)


class NaNAtEndOfWindow(NaN):
    steps = range(4, 99)


class NaNAfterAllReduce(Healthy):
    def forward(self, x):
        shift = (x.mean() - 99 * (self.global_step >= 5 and self.is_last_rank) + 9).log()  # here
        distributed.all_reduce(shift)
        return super().forward(x + shift)


class SteepForOneShard(Healthy):
    """The first rank holds all of `gate`, and the last gives it a NaN in the backward pass."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate = nn.Linear(8, 1)

    def forward(self, x):
        floor = float(self.global_step < 5 or not self.is_last_rank)
        return super().forward(x) * (self.gate(x).square() * floor + floor).sqrt()  # here


class Erasing(Healthy):
    """FSDP gives all of `head` to the last rank."""

    def on_before_optimizer_step(self, optimizer):
        for parameter in self.head.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()  # here


class NoGraph(Healthy):
    """It survives the error, and so shows what the replay has left behind."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss.detach() if batch_idx == 2 else loss  # here

    def backward(self, loss):
        with suppress(RuntimeError):
            loss.backward()


def fit(kind, strategy, *callbacks, steps=30, dressed=False, checkpoint=None, **arguments):
    L.seed_everything(0, verbose=False)
    x = torch.randn(480, 8)
    y = (x @ torch.randn(8, 3)).argmax(1)
    own = slice(distributed.get_rank(), None, 2) if strategy in ("fsdp", "fsdp2") else slice(None)
    strategies = {
        "fsdp": NestedFSDP,
        "fsdp2": partial(ModelParallelStrategy, 2, 1),
        "tensor": partial(ModelParallelStrategy, 1, 2),
    }
    if strategy is not None:
        arguments |= {"strategy": strategies[strategy](), "devices": 2, "use_distributed_sampler": False}
    trainer = L.Trainer(**{**QUIET, "max_epochs": -1, **arguments}, callbacks=[*callbacks, StopAfter(steps)])
    trainer.fit(kind(strategy, dressed), DataLoader(TensorDataset(x[own], y[own]), 12), ckpt_path=checkpoint)
    return trainer


class Watches(CountsCollectives):
    def __init__(self):
        super().__init__()
        self.traced = []

    def on_train_batch_start(self, trainer, *_):
        super().on_train_batch_start()
        self.traced += [trainer.fit_loop.total_batch_idx] * bool(torch.overrides._get_current_function_mode_stack())


def local_state(trainer):
    tensors = list(trainer.lightning_module.parameters())
    tensors += [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    tensors = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    return repr([tensor.tolist() for tensor in tensors]), torch.rand(1).item()


def guarded(kind, strategy, options, arguments):
    """The findings, and the traced batches. Training is as without the guard, and so are the collectives of a step."""
    guard, watches = GradGuard(**options), (Watches(), Watches())
    assert local_state(fit(kind, strategy, guard, watches[0], **arguments)) == local_state(
        fit(kind, strategy, watches[1], **arguments)
    )
    ours, plain = (np.diff(each.counts) for each in watches)
    assert np.count_nonzero(ours != plain) <= 5 + len(ours) // 10
    assert not [finding for finding in guard.findings if finding.code.startswith("check-")]
    return alerts(guard), watches[0].traced


def lines(findings):
    return sorted((finding.code, finding.location and finding.location.line) for finding in findings)


EXPECTED = [
    ("detached-loss-term", marked_line(Faulty, "# term")),
    *(("no-gradient", marked_line(Faulty, f"# {fault}")) for fault in ("unused", "detach", "no_grad")),
    ("stale-weights", marked_line(Faulty, "# optimizer")),
    ("zero-gradient", marked_line(Rounding, "# zero")),
]


def impatient():
    return {"missing_gradients": MissingGradients(patience=5), "stale_weights": StaleWeights(patience=5)}


def test_a_single_process_gives_the_expected_lines():
    guard = GradGuard(**impatient())
    fit(Faulty, None, guard, steps=20)
    assert lines(alerts(guard)) == EXPECTED


@STRATEGIES
def test_faults_get_their_lines_from_steps_that_all_ranks_trace(strategy):
    arguments = {"steps": 20, "dressed": True, "accumulate_grad_batches": 2}
    first, second = (rank.value for rank in succeed(guarded, Faulty, strategy, impatient(), arguments))
    assert lines(first[0]) == lines(second[0]) == EXPECTED
    assert only([finding for finding in first[0] if finding.code == "detached-loss-term"]).message.endswith("on rank 1")
    assert first[1] == second[1] != []


@STRATEGIES
def test_a_healthy_run_is_silent_and_untraced(strategy):
    assert [rank.value for rank in succeed(guarded, Healthy, strategy, {}, {"steps": 12})] == [([], [])] * 2


@STRATEGIES
def test_a_loss_without_a_graph_gets_its_line_and_the_sharding_is_left_as_it_was(strategy):
    for findings, _ in (rank.value for rank in succeed(guarded, NoGraph, strategy, {}, {"steps": 5})):
        assert lines(findings) == [("no-gradient", marked_line(NoGraph))]


def found(kind, strategy):
    guard = GradGuard(**impatient())
    fit(kind, strategy, guard, steps=10)
    return lines(alerts(guard))


def test_a_line_that_only_one_rank_can_see_is_one_finding():
    assert [rank.value for rank in succeed(found, Erasing, "fsdp")] == [[("stale-weights", marked_line(Erasing))]] * 2


def spoilt(kind, strategy, steps, skip_step=True):
    guard, watches = GradGuard(non_finite=NonFinite(skip_step=skip_step)), Watches()
    fit(kind, strategy, guard, watches, steps=steps)
    return only(alerts(guard)), watches.traced


@pytest.mark.parametrize(("strategy", "kind", "step"), [("fsdp", NaNAtEndOfWindow, 4), ("tensor", NaN, 5)])
def test_a_nan_of_one_rank_gets_its_line_from_the_next_batch(strategy, kind, step):
    for rank in succeed(spoilt, kind, strategy, 11):
        finding, traced = rank.value
        assert (finding.location.line, finding.step, traced[0]) == (marked_line(NaN), step, step + 1)
        assert finding.message.endswith("on rank 1")


@needs_fsdp2
def test_a_nan_that_reaches_only_the_shards_of_another_rank_gets_its_line():
    for rank in succeed(spoilt, SteepForOneShard, "fsdp2", 14):
        assert rank.value[0].location.line == marked_line(SteepForOneShard)


def test_a_rank_that_receives_a_nan_blames_no_line_of_its_own():
    for rank in succeed(spoilt, NaNAfterAllReduce, "fsdp", 10):
        assert rank.value[0].location.line == marked_line(NaNAfterAllReduce)


@pytest.mark.parametrize(("kind", "skip_step"), [(NaNOnce, True), (NaN, False)])
def test_a_nan_that_cannot_be_seen_again_says_why_it_has_no_line(kind, skip_step):
    for rank in succeed(spoilt, kind, "fsdp", 10, skip_step):
        assert (rank.value[0].location, "not replayed" in rank.value[0].notes[0]) == (None, True)


def resumed():
    guards = [GradGuard(**impatient()) for _ in range(2)]
    fit(Faulty, "fsdp2", guards[0], steps=3).save_checkpoint("halfway")
    states = [local_state(fit(Faulty, "fsdp2", *ours, steps=10, checkpoint="halfway")) for ours in (guards[1:], [])]
    assert states[0] == states[1]
    return [alerts(guard) for guard in guards]


@needs_fsdp2
def test_a_resumed_run_keeps_its_findings_and_finds_the_rest():
    for before, after in (rank.value for rank in succeed(resumed)):
        assert 0 < len(before) < len(after)
        assert [(each.message, each.step) for each in after[: len(before)]] == [(e.message, e.step) for e in before]
        assert lines(after) == EXPECTED
