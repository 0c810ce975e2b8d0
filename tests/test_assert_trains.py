import copy
import threading

import lightning as L
import pytest
import pytorch_lightning
import torch
from kit import Classifier, ForgottenEncoder, ManualClassifier, classification, only, scheduled
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import MeanMetric

from lightning_gradguard import ConstantLoss, GradGuard
from lightning_gradguard.testing import assert_trains


@pytest.mark.parametrize("kind", [Classifier, ManualClassifier])
def test_a_healthy_module_passes_and_no_file_is_written(kind, tmp_path):
    assert assert_trains(kind(), classification()) == []
    assert list(tmp_path.iterdir()) == []


def test_a_fault_fails_with_its_finding():
    with pytest.raises(AssertionError, match=r"(?s)error\[stale-weights\].*`encoder`.*-->"):
        assert_trains(ForgottenEncoder(), classification())


def test_a_configured_guard_is_used():
    assert assert_trains(ForgottenEncoder(), classification(), guard=GradGuard(ignore="encoder")) == []


def test_too_few_steps_fail():
    with pytest.raises(AssertionError, match=r"MissingGradients: too few steps \(12 of 50\)"):
        assert_trains(Classifier(), classification(), steps=12)


@pytest.mark.filterwarnings("ignore:Total length")
def test_no_data_fails():
    with pytest.raises(AssertionError, match="no batch ran"):
        assert_trains(Classifier(), classification(rows=2))


class Stateful(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.append(nn.BatchNorm1d(16))
        self.lock, self.history, self.seen, self.mean = threading.Lock(), [], 0, MeanMetric()
        self.through_self = lambda x: self.head(self.encoder(x))

    def forward(self, x):
        self.history.append(len(x))
        self.seen += 1
        self.added = True
        self.mean.update(x.mean())
        if self.seen == getattr(self, "fails_at", None):
            raise KeyError("the user's own")
        return self.through_self(x)


@pytest.mark.parametrize("arguments", [{}, {"precision": "64-true"}, {"fails_at": 7}], ids=str)
def test_the_module_and_the_generator_are_left_as_they_were(arguments):
    model, data = Stateful(), classification()
    model.head.bias.grad = gradient = torch.ones(3)
    model.fails_at = arguments.get("fails_at")
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if model.fails_at:
        with pytest.raises(KeyError, match="own"):
            assert_trains(model, data)
    else:
        assert_trains(model, data, **arguments)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.history, model.seen, hasattr(model, "added"), model.mean.update_count) == ([], 0, False, 0)
    assert model.head.bias.grad is gradient
    assert gradient.tolist() == [1, 1, 1]
    assert model.head.weight.grad is None
    assert model._trainer is None
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_lazy_module_stays_lazy():
    model = Classifier()
    model.head = nn.LazyLinear(3)
    assert_trains(model, classification())
    assert model.head.has_uninitialized_params()


def test_a_module_of_the_other_lightning_package_works():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(8, 3), nn.Linear(8, 3)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.used(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    with pytest.raises(AssertionError, match="unused"):
        assert_trains(Other(), classification())


@pytest.mark.parametrize(
    ("module", "arguments", "named"),
    [(nn.Linear(1, 1), {}, "module"), (Classifier(), {"steps": 0}, "steps"), (Classifier(), {"guard": True}, "guard")],
)
def test_a_bad_argument_is_named(module, arguments, named):
    with pytest.raises(ValueError, match=f"`{named}`"):
        assert_trains(module, classification(), **arguments)


class Deaf(Classifier):
    def forward(self, x):
        return super().forward(torch.rand_like(x))


def test_a_loss_that_a_warm_up_kept_from_being_judged_fails():
    with pytest.raises(AssertionError, match=r"the loss was not judged: .*warming up"):
        assert_trains(scheduled(lambda step: (step + 1) / 5000, base=Deaf), classification())


def test_a_loss_that_need_not_fall_passes():
    class Policy(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss - loss.detach() + (-1) ** self.global_step

    assert_trains(Policy(), classification())


def test_a_warning_that_has_resolved_passes():
    class Late(Classifier):
        def __init__(self):
            super().__init__()
            self.late = nn.Linear(8, 3)

        def forward(self, x):
            return super().forward(x) + (self.late(x) if self.global_step > 55 else 0)

    assert only(assert_trains(Late(), classification(), steps=70)).resolved_step is not None


class TakesAnyData(Classifier):
    def train_dataloader(self):
        return classification()

    def training_step(self, batch, batch_idx):
        assert self.trainer.max_epochs == 3
        return self.loss(batch["a"] if isinstance(batch, dict) else batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float("nan"))


def data_module():
    return L.LightningDataModule.from_datasets(classification().dataset, batch_size=16)


@pytest.mark.filterwarnings("ignore:.*(val_dataloader|shuffling)")
@pytest.mark.parametrize(
    "data",
    [
        dict,
        lambda: {"dataloader": data_module()},
        lambda: {"datamodule": data_module()},
        lambda: {"train_dataloaders": {"a": classification(), "b": classification()}},
    ],
)
def test_data_is_taken_as_fit_takes_it(data):
    assert assert_trains(TakesAnyData(), steps=61, **data()) == []


def test_validation_data_is_used():
    with pytest.raises(AssertionError, match="val_loss"):
        assert_trains(TakesAnyData(), steps=61, val_dataloaders=classification(rows=16))


def test_a_monitor_that_is_never_logged_fails():
    with pytest.raises(AssertionError, match="no finite value of `los`"):
        assert_trains(Classifier(), classification(), guard=GradGuard(constant_loss=ConstantLoss(monitor="los")))


def test_a_module_may_use_its_logger_its_own_callbacks_and_the_number_of_epochs(tmp_path):
    class Frozen(dict):
        def clear(self):
            raise TypeError

    class Model(ForgottenEncoder):
        def loss(self, batch):
            self.logger.experiment.add_scalar("size", len(batch[0]))
            assert self.trainer.max_epochs == 5
            return super().loss(batch)

        def configure_callbacks(self):
            return [GradGuard(ignore="encoder"), ModelCheckpoint()]

    model = Model()
    model.settings = Frozen(a=1)
    assert assert_trains(model, classification()) == []
    assert list(tmp_path.iterdir()) == []
    assert len(model.configure_callbacks()) == 2


def test_a_generator_that_runs_out_fails():
    with pytest.raises(AssertionError, match="too few steps"):
        assert_trains(Classifier(), (batch for batch in classification(rows=80)))


def test_quick_takes_five_batches_and_fails_on_what_they_prove():
    seen = []

    class Model(Classifier):
        def forward(self, x):
            seen.append(self.global_step)
            return self.head(self.encoder(x).detach() if self.cut else self.encoder(x))

    model = Model()
    model.cut = False
    assert (assert_trains(model, classification(), quick=True), seen) == ([], [0, 1, 2, 3, 4])
    model.cut = True
    with pytest.raises(AssertionError, match=r"no-gradient(.|\n)*detach"):
        assert_trains(model, classification(), quick=True)
