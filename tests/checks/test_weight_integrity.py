"""Weights that are lost, that change while frozen, or that differ between ranks."""

import lightning as L
import pytest
import torch
from distributed.pair import succeed, train
from kit import (
    ENCODER,
    HEAD,
    QUIET,
    Classifier,
    ManualClassifier,
    alerts,
    classification,
    fit,
    marked_line,
    skipped,
    watch,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_gradguard import GradGuard, WeightIntegrity

pytestmark = pytest.mark.filterwarnings("ignore:Found keys", "ignore:Checkpoint directory")


def saving(kind):
    check = WeightIntegrity()
    L.Trainer(**QUIET | {"enable_checkpointing": True}, max_steps=8, callbacks=[check, ModelCheckpoint("saved")]).fit(
        kind(), classification()
    )
    return [(each.subjects, each.location.line) for each in alerts(check)]


class FrozenNorm(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.append(nn.BatchNorm1d(16)).requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.kept(checkpoint["state_dict"])  # here

    def kept(self, state):
        return {name: state[name] for name in HEAD}


class Renamed(FrozenNorm):
    def kept(self, state):
        return {f"model.{name}": value.half() for name, value in state.items() if "encoder.0" not in name}


class Quantised(Classifier):
    def on_save_checkpoint(self, checkpoint):
        weight = checkpoint["state_dict"].pop("head.weight")
        checkpoint["state_dict"] |= {"codes": (100 * weight).to(torch.int8), "scale": torch.tensor(0.01)}


class Elsewhere(Classifier):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["parts"] = {"head": checkpoint["state_dict"].pop("head.weight").clone()}


def test_statistics_that_changed_are_missed_and_frozen_weights_are_not():
    assert saving(FrozenNorm) == [(("encoder.2.running_mean", "encoder.2.running_var"), marked_line(FrozenNorm))]


@pytest.mark.parametrize("kind", [Classifier, Renamed, Quantised, Elsewhere])
def test_another_name_place_or_form_is_no_loss(kind):
    assert saving(kind) == []


def test_a_hook_that_may_save_elsewhere_does_not_pass():
    class Model(Classifier):
        def on_save_checkpoint(self, checkpoint):
            torch.save(checkpoint["state_dict"].pop("head.weight"), "head.pt")

    fit(
        Model(),
        check := WeightIntegrity(),
        ModelCheckpoint("saved", every_n_train_steps=5),
        steps=12,
        enable_checkpointing=True,
    )
    assert "may save that elsewhere" in skipped(check)


class Reinitialises(Classifier):
    def on_fit_start(self):
        self.head.reset_parameters()  # here


class DropsKeys(Classifier):
    def on_load_checkpoint(self, checkpoint):
        self.strict_loading = False
        del checkpoint["state_dict"]["head.weight"], checkpoint["state_dict"]["head.bias"]  # here


@pytest.mark.parametrize("kind", [Classifier, Reinitialises, DropsKeys])
def test_what_a_resume_does_not_restore(kind):
    fit(Classifier(), steps=30).save_checkpoint("first.ckpt")
    L.Trainer(**QUIET, max_steps=32, callbacks=[check := WeightIntegrity()]).fit(
        kind(), classification(), ckpt_path="first.ckpt"
    )
    expected = [] if kind is Classifier else [(HEAD, marked_line(kind))]
    assert [(each.subjects, each.location.line) for each in alerts(check)] == expected


@pytest.mark.parametrize("dropped", [False, True])
def test_a_frozen_parameter_with_a_leftover_gradient_goes_on_moving(dropped):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                self.encoder.requires_grad_(False)  # here
            self.optimizers().zero_grad(set_to_none=dropped)
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    found = [(each.subjects, each.location.line) for each in alerts(watch(WeightIntegrity(), Model(), steps=30))]
    assert found == [(ENCODER, marked_line(Model))] * (not dropped)


def test_freezing_between_the_backward_pass_and_the_step_is_quiet():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.encoder.requires_grad_(True)
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.encoder.requires_grad_(False)
            self.optimizers().step()

    assert watch(WeightIntegrity(), Model(), steps=30).findings == []


def test_weights_that_move_without_autograd_are_neither_drift_nor_idle():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            for parameter in self.parameters():
                parameter.grad = torch.randn_like(parameter)
            self.optimizers().step()

    assert alerts(watch(GradGuard(), Model().requires_grad_(False), steps=12)) == []


def test_statistics_that_adapt_in_a_frozen_part_are_info():
    assert [(each.severity, each.subjects) for each in watch(WeightIntegrity(), FrozenNorm(), steps=3).findings] == [
        ("info", ("encoder.2",))
    ]


# Two ranks


class Unfreezes(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.requires_grad_(False)

    def on_train_batch_start(self, *_):
        self.encoder.requires_grad_(self.global_step > 3)  # here


class UnfreezesForTheOptimizer(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.requires_grad_(False)

    def configure_optimizers(self):
        self.encoder.requires_grad_(True)  # here
        return super().configure_optimizers()

    def on_train_end(self):
        weights = torch.ones(3)
        self.trainer.strategy.reduce(weights)


class PrintsItsRank(Classifier):
    def on_train_start(self):
        print(f"rank {self.global_rank} starts")


class OwnRates(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01 * (1 + self.global_rank))  # here


class PastDDP(ManualClassifier):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.loss(batch).backward()  # here
        self.optimizers().step()


class FlipsABit(Classifier):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(400, 100))

    def loss(self, batch):
        return super().loss(batch) + 0 * self.table[0, 0]

    def on_train_batch_end(self, *_):
        if self.global_step == 160 and self.global_rank == 1:
            self.table.data.view(torch.int32)[37, 5] ^= 1


class AveragesNowAndThen(PastDDP):
    def on_train_batch_end(self, *_):
        for parameter in self.parameters() if self.global_step % 7 == 0 else ():
            torch.distributed.all_reduce(parameter.data.div_(2))


class Normalised(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.append(nn.BatchNorm1d(16))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(classification().dataset)


def on_each_rank():
    found = {}
    for kind in (Unfreezes, UnfreezesForTheOptimizer, OwnRates, PastDDP, FlipsABit, AveragesNowAndThen, Normalised):
        train(kind, check := WeightIntegrity(), steps=1000 if kind is FlipsABit else 12)
        found[kind.__name__] = [(f.severity, f.subjects, f.location and f.location.line) for f in alerts(check)]
    fit(PrintsItsRank(), guard := GradGuard(), data=DataLoader(Stream(), 16), steps=10, strategy="ddp", devices=2)
    return found, [finding.message for finding in alerts(guard)]


def test_ranks_whose_weights_part_or_whose_batches_are_the_same():
    drift = {
        "Unfreezes": [("error", ENCODER, marked_line(Unfreezes))],
        "UnfreezesForTheOptimizer": [("error", ENCODER, marked_line(UnfreezesForTheOptimizer))],
        "OwnRates": [("error", (*ENCODER, *HEAD), marked_line(OwnRates))],
        "PastDDP": [("warning", (*ENCODER, *HEAD), marked_line(PastDDP))],
        "FlipsABit": [("warning", ("table",), None)],
        "AveragesNowAndThen": [],
        "Normalised": [],
    }
    assert [each.value for each in succeed(on_each_rank)] == [(drift, ["the ranks train on the same batches"])] * 2
