"""FSDP and FSDP2 on two ranks give what a single process gives, and gather no weights."""

from collections import Counter

import lightning as L
import numpy as np
import pytest
import torch
from distributed.pair import succeed, train
from distributed.subjects import CountsCollectives, Recorder
from kit import Classifier, alerts, events, only
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_gradguard import GradCheck, GradGuard

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this FSDP2 cannot use a CPU")
STRATEGIES = pytest.mark.parametrize("strategy", ["fsdp", pytest.param("fsdp2", marks=needs_fsdp2)])


class FSDPOnCPU(FSDPStrategy):
    """Lightning's own refuses a CPU."""

    def _setup_model(self, model):
        model.encoder = FullyShardedDataParallel(model.encoder, device_id=torch.device("cpu"), **self.kwargs)
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Healthy(Classifier):
    """One rank's shard of `gate` is empty."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 1)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in (self.encoder, self.head, self.gate):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden * self.gate(hidden).sigmoid())


class Forgotten(Healthy):
    def configure_optimizers(self):
        return torch.optim.Adam([*self.head.parameters(), *self.gate.parameters()], lr=1e-2)


class Zeroed(Healthy):
    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden + 0 * self.gate(hidden))


class Unused(Healthy):
    def forward(self, x):
        return self.head(self.encoder(x))


class NaNAtStep12(Healthy):
    def loss(self, batch):
        return super().loss(batch) * (float("nan") if self.global_step == 12 else 1)


class Deep(Healthy):
    def __init__(self):
        super().__init__()
        self.encoder.extend(layer for _ in range(14) for layer in (nn.Linear(16, 16), nn.Sigmoid()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-2)


def sharded(kind, strategy, *callbacks, **arguments):
    strategies = {"fsdp": FSDPOnCPU, "fsdp2": lambda: ModelParallelStrategy(2, 1), None: lambda: None}
    return train(kind, *callbacks, strategy=strategies[strategy](), **arguments)


def measured(strategy):
    recorder, logger = Recorder(), TensorBoardLogger("logs", str(strategy), 0)
    guard = GradGuard(extra_checks=[recorder])
    sharded(Healthy, strategy, guard, logger=logger, steps=70)
    return recorder.norms, recorder.sizes, alerts(guard), logger.log_dir


@STRATEGIES
def test_norms_and_histograms_are_those_of_a_single_process(strategy):
    norms, sizes, _, folder = measured(None)
    for rank in succeed(measured, strategy):
        assert list(rank.value[1].items()) == list(sizes.items())
        np.testing.assert_allclose(rank.value[0], norms, rtol=1e-2)
        assert rank.value[2] == []
    alone, together = events(folder), events(rank.value[3])
    assert sorted(together.Tags()["histograms"]) == sorted(alone.Tags()["histograms"]) != []
    for tag in alone.Tags()["histograms"]:
        for one, two in zip(alone.Histograms(tag), together.Histograms(tag), strict=True):
            a, b = one.histogram_value, two.histogram_value
            assert (two.step, b.num, b.min, b.max) == pytest.approx((one.step, a.num, a.min, a.max), rel=1e-2)
        assert together.Histograms(tag)[0].histogram_value.bucket == alone.Histograms(tag)[0].histogram_value.bucket
    curve = [[point.value for point in run.Scalars("gradguard/total_grad_norm")] for run in (alone, together)]
    assert curve[1] == pytest.approx(curve[0], rel=1e-2)


def verdicts(strategy, kinds):
    found = []
    for kind in kinds:
        guard = GradGuard(trace=False)
        sharded(kind, strategy, guard, steps=20 if kind is NaNAtStep12 else 80 if kind is Deep else 60)
        found.append([(finding.code, finding.severity, {*finding.subjects}) for finding in alerts(guard)])
    return found


@STRATEGIES
def test_verdicts_are_those_of_a_single_process(strategy):
    kinds = [Forgotten, Zeroed, Unused, NaNAtStep12, Deep]
    alone = verdicts(None, kinds)
    assert all(alone)
    if strategy == "fsdp":  # it gives an unused parameter zeros, if others in its unit have a gradient
        alone[2] = [("zero-gradient", *only(alone[2])[1:])]
    for rank in succeed(verdicts, strategy, kinds):
        assert rank.value == alone


def local_state(trainer):
    tensors = list(trainer.lightning_module.parameters())
    tensors += [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    tensors = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    return [tensor.tolist() for tensor in tensors], torch.rand(1).item()


def with_and_without(strategy):
    guard = GradGuard(gradcheck=GradCheck(modules=["encoder", "encoder.1"]))
    arguments = {"logger": TensorBoardLogger("logs"), "accumulate_grad_batches": 2}
    states = [local_state(sharded(Healthy, strategy, *ours, **arguments)) for ours in ([guard], [])]
    assert states[0] == states[1]
    return guard.findings, {probe.subject: probe for probe in guard.probes}


@STRATEGIES
def test_training_is_bit_identical_and_what_is_left_out_is_named(strategy):
    for findings, probes in (rank.value for rank in succeed(with_and_without, strategy)):
        assert findings == []
        assert (probes["encoder"].verdict, "sharded" in probes["encoder"].reason) == ("inconclusive", True)
        assert probes["encoder.1"].verdict == "passed"


class Wide(Healthy):
    def __init__(self):
        super().__init__()
        self.encoder.extend([nn.Linear(16, 20_000), nn.Linear(20_000, 16)])


class Profiles(L.Callback):
    def on_train_start(self, *_):
        self.profile = torch.profiler.profile(record_shapes=True)
        self.profile.start()

    def on_train_end(self, *_):
        self.profile.stop()


def largest_added_transfer(strategy):
    """In elements, among the kinds of transfer that the guard makes more frequent."""
    tallies = []
    for ours in ([GradGuard(gradcheck=GradCheck(modules="encoder"))], []):
        profiler = Profiles()
        sharded(Wide, strategy, *ours, profiler, steps=3, logger=TensorBoardLogger("logs"))
        sent = [event for event in profiler.profile.events() if event.name.startswith("gloo:") and event.input_shapes]
        tallies.append(Counter(int(np.prod(event.input_shapes[0])) for event in sent))
    return max(tallies[0] - tallies[1]), max(tallies[1])


@STRATEGIES
def test_no_weights_are_gathered(strategy):
    for added, shard in (rank.value for rank in succeed(largest_added_transfer, strategy)):
        assert added < shard / 2


class Validated(Healthy):
    """The root of FSDP2 stays gathered after a forward pass that has no backward pass."""

    def configure_model(self):
        self.net = nn.Sequential(self.encoder, self.head)
        del self.encoder, self.head, self.gate
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.net(x)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 8), batch_size=2)

    def validation_step(self, batch, batch_idx):
        self(batch)


def validated(strategy):
    recorder = Recorder()
    guard = GradGuard(extra_checks=[recorder])
    sharded(Validated, strategy, guard, steps=60, val_check_interval=3)
    return recorder.norms, alerts(guard)


@needs_fsdp2
def test_validation_between_steps_changes_nothing():
    norms, _ = validated(None)
    for rank in succeed(validated, "fsdp2"):
        np.testing.assert_allclose(rank.value[0], norms, rtol=1e-2)
        assert rank.value[1] == []


def stopped(strategy):
    guard, counter = GradGuard(action="stop"), CountsCollectives()
    trainer = sharded(NaNAtStep12, strategy, guard, counter, steps=100)
    return len(counter.counts), all(np.isfinite(values).all() for values in local_state(trainer)[0])


@STRATEGIES
def test_stop_ends_both_ranks_with_finite_weights(strategy):
    assert [rank.value for rank in succeed(stopped, strategy)] == [(20, True)] * 2
