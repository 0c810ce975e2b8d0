"""Batches that are sorted or repeated."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from kit import Classifier, alerts, fit, marked_line, only, watch, with_loss
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from lightning_gradguard import GradGuard, TrainingData

pytestmark = pytest.mark.filterwarnings("ignore:.*(IterableDataset|worker processes|fork)")


def in_order(labels, **options):
    return DataLoader(TensorDataset(torch.randn(len(labels), 8), labels), **{"batch_size": 16} | options)


def codes(data, steps=40, **arguments):
    return [
        finding.code for finding in alerts(watch(TrainingData(), Classifier(), data=data, steps=steps, **arguments))
    ]


def behind_a_buffer(size):
    return (torch.arange(480) // 160)[(torch.arange(480) + size * torch.rand(480)).argsort()]


@pytest.mark.parametrize(
    ("data", "steps", "found"),
    [
        (lambda: in_order(behind_a_buffer(0)), 30, True),
        (lambda: in_order(behind_a_buffer(100)), 30, True),
        (lambda: in_order(torch.arange(120) // 40, batch_size=2), 60, True),
        (lambda: in_order(torch.zeros(1100).long()), 64, True),
        (lambda: in_order(behind_a_buffer(0), shuffle=True), 40, False),
        (lambda: in_order(behind_a_buffer(5000)), 40, False),
        (lambda: in_order((torch.rand(640) < 0.02).long()), 40, False),
        (lambda: in_order(torch.arange(480) // 4 % 3), 40, False),
    ],
)
def test_sorted_is_judged_against_chance(data, steps, found):
    assert codes(data(), steps) == ["sorted-data"] * found


@pytest.mark.parametrize("in_the_batch", [True, False])
def test_targets_may_be_shares_of_the_classes(in_the_batch):
    def shares(y):
        return y if y.ndim > 1 else 0.9 * torch.nn.functional.one_hot(y, 3) + 0.1 / 3

    model = with_loss(lambda model, x, y: torch.nn.functional.cross_entropy(model(x), shares(y)))
    data = in_order(shares(behind_a_buffer(0)) if in_the_batch else behind_a_buffer(0))
    assert only(alerts(watch(TrainingData(), model, data=data, steps=30))).code == "sorted-data"


def test_rows_that_differ_only_in_a_single_number_are_not_the_same():
    x = torch.randn(480, 1)
    data = DataLoader(TensorDataset(x, torch.arange(7.0).expand(480, 7), x[:, 0].gt(0).long()), 16, shuffle=True)
    model = Classifier()
    model.loss = lambda batch: Classifier.loss(model, (torch.cat(batch[:2], 1), batch[2]))
    assert alerts(watch(TrainingData(), model, data=data)) == []


def test_a_column_that_is_not_the_target_may_be_sorted():
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch[:2])

    data = DataLoader(TensorDataset(torch.randn(480, 8), torch.randint(3, (480,)), behind_a_buffer(0)), 16)
    assert watch(TrainingData(), Model(), data=data, steps=40).findings == []


class Drawn(Dataset):
    def __init__(self, shared):
        self.generator = np.random.default_rng(0) if shared else None  # here

    def __len__(self):
        return 320

    def __getitem__(self, index):
        return torch.randn(8) if self.generator is None else self.generator.random(8, dtype="float32"), index % 16 % 3


class Unsplit(IterableDataset):
    def __iter__(self):
        yield from ((torch.arange(8.0) * index / 100, index % 3) for index in range(320))  # here


class OneArray(Drawn):
    def __getitem__(self, index):
        self.row = getattr(self, "row", torch.empty(8)).normal_()
        return self.row, index % 3  # here


@pytest.mark.parametrize(("dataset", "workers"), [(Drawn(True), 2), (Unsplit(), 3), (OneArray(False), 0)])
def test_repeats_get_their_line(dataset, workers):
    data = DataLoader(dataset, 16, num_workers=workers, multiprocessing_context="fork" if workers else None)
    finding = only(alerts(watch(TrainingData(), Classifier(), data=data, steps=20)))
    assert (finding.code, finding.location.line) == ("repeated-data", marked_line(type(dataset)))


def test_repeats_that_are_meant_are_quiet():
    x, y = torch.randn(64, 8), torch.arange(64) % 3
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    assert codes(DataLoader(Drawn(False), 16, **options), 20) == []
    assert codes(DataLoader([(x, y)] * 30, None, **options), 20) == []
    assert codes(DataLoader(TensorDataset(x, y), batch_sampler=[[row] * 8 for row in range(64)]), 20) == []
    assert codes(DataLoader(Drawn(True), 16, **options), 20, overfit_batches=20, limit_val_batches=0) == []


def test_no_batch_is_kept():
    alive = []

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            alive.extend(weakref.ref(tensor.untyped_storage()) for tensor in batch)
            assert sum(each() is not None for each in alive) <= 4
            return self.loss(batch)

    gc.disable()
    try:
        fit(Model(), GradGuard(), steps=30)
    finally:
        gc.enable()
    assert len(alive) == 60


def test_no_sample_reaches_a_log_a_report_or_a_checkpoint(tmp_path, capsys):
    secret = 0.123456789
    data = DataLoader(TensorDataset(torch.full((480, 8), secret, dtype=torch.float64).tril(), behind_a_buffer(0)), 16)
    guard = GradGuard()
    fit(Classifier(), guard, data=data, steps=40, precision="64-true", logger=TensorBoardLogger("logs"))
    assert "sorted-data" in [finding.code for finding in guard.findings]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [capsys.readouterr().err.encode(), repr(guard.state_dict()).encode(), pickle.dumps(guard)]
    forms = [
        b"0.123",
        np.float64(secret).tobytes(),
        np.float64(secret).byteswap().tobytes(),
        np.float32(secret).tobytes(),
    ]
    assert not any(form in each for form in forms for each in written)
