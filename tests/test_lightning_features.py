"""The rest of what a Trainer can be asked to do."""

import csv
import signal
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
from kit import (
    ENCODER,
    QUIET,
    Classifier,
    ForgottenEncoder,
    alerts,
    classification,
    events,
    fingerprint,
    fit,
    marked_line,
    only,
)
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_gradguard import GradCheck, GradGuard, StaleWeights


class Complete(Classifier):
    """Has every loop, and the attributes that the Tuner sets."""

    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 1e-2, 16
        self.rows = classification().dataset

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, batch_size=self.batch_size, shuffle=True)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Forgotten(ForgottenEncoder, Complete):
    pass


def trainer_with(*ours, **arguments):
    return L.Trainer(**{**QUIET, "max_epochs": 4, "limit_val_batches": 2, **arguments}, callbacks=list(ours))


def test_a_second_fit_continues_and_shows_a_lasting_fault_again(capsys):
    guard, model = GradGuard(), Forgotten()
    trainer = trainer_with(guard, max_epochs=2)
    trainer.fit(model)
    first = only(guard.findings)
    trainer.fit(model)  # has no epoch left
    assert only(guard.findings) == first
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model)
    assert (only(guard.findings), trainer.global_step) == (first, 120)
    assert capsys.readouterr().err.count("[stale-weights]") == 2


def test_another_trainer_starts_afresh():
    guard = GradGuard()
    trainer_with(guard, max_epochs=2).fit(Forgotten())
    assert alerts(guard)
    trainer_with(guard, max_epochs=2).fit(Complete())
    assert guard.findings == []


def test_validate_test_and_predict_say_nothing_and_keep_the_findings(capsys):
    guard, model = GradGuard(), Forgotten()
    trainer = trainer_with(guard, max_epochs=2)
    trainer.validate(model)
    assert (guard.findings, "GradGuard" in capsys.readouterr().err) == ([], False)
    trainer.fit(model)
    found = only(guard.findings)
    capsys.readouterr()
    for loop in (trainer.validate, trainer.test, trainer.predict):
        loop(model)
    assert (guard.findings, "GradGuard" in capsys.readouterr().err) == ([found], False)


def test_fast_dev_run_gives_no_false_all_clear(capsys):
    guard = GradGuard()
    trainer_with(guard, fast_dev_run=True, logger=TensorBoardLogger("logs")).fit(Complete())
    assert guard.findings == []
    assert "too few steps" in capsys.readouterr().err
    assert not Path("logs").exists()


def test_barebones():
    guard = GradGuard()
    L.Trainer(accelerator="cpu", barebones=True, max_epochs=2, callbacks=[guard]).fit(Forgotten())
    assert only(guard.findings).subjects == ENCODER


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.encoder)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.encoder, optimizer)


def with_backbone(trainer, model):
    model.backbone = model.encoder


RECIPES = {
    "lr_find": (list, lambda trainer, model: Tuner(trainer).lr_find(model, min_lr=1e-3, num_training=20)),
    "scale_batch_size": (list, lambda trainer, model: Tuner(trainer).scale_batch_size(model, max_trials=2)),
    "LearningRateFinder": (lambda: [callbacks.LearningRateFinder(1e-3, 0.1, 20)], None),
    "BatchSizeFinder": (lambda: [callbacks.BatchSizeFinder(max_trials=2)], None),
    "SWA": (lambda: [callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=2, device=None)], None),
    "BaseFinetuning": (lambda: [Unfreezes()], None),
    "BackboneFinetuning": (lambda: [callbacks.BackboneFinetuning(2)], with_backbone),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_lightnings_recipes_are_silent_watched_and_bit_identical(recipe, capsys):
    def train(*ours):
        L.seed_everything(0, verbose=False)
        others, prepare = RECIPES[recipe]
        trainer, model = trainer_with(*ours, *others()), Complete()
        model.encoder.append(nn.BatchNorm1d(16))  # SWA adds an epoch without updates for it
        model.rows = classification(rows=1120).dataset if "SWA" in recipe else model.rows
        if prepare is not None:
            prepare(trainer, model)
        trainer.fit(model)
        return fingerprint(trainer)

    guard = GradGuard()
    assert train(guard) == train()
    assert alerts(guard) == []
    assert "passed" in only([line for line in capsys.readouterr().err.splitlines() if "StaleWeights" in line])


def test_unfreezing_without_telling_the_optimizer_is_found():
    class Forgets(Unfreezes):
        def finetune_function(self, module, epoch, optimizer):
            module.encoder.requires_grad_(epoch >= 1)

    guard = GradGuard()
    trainer_with(guard, Forgets()).fit(Complete())
    assert (only(alerts(guard)).code, alerts(guard)[0].subjects) == ("stale-weights", ENCODER)


def test_each_of_several_loggers_gets_the_curves():
    loggers = [CSVLogger("table"), TensorBoardLogger("one"), TensorBoardLogger("two")]
    fit(Classifier(), GradGuard(), logger=loggers)
    tag = "gradguard/total_grad_norm"
    with open(Path(loggers[0].log_dir, "metrics.csv")) as file:
        expected = [float(row[tag]) for row in csv.DictReader(file) if row[tag]]
    assert expected
    for log in (events(logger.log_dir) for logger in loggers[1:]):
        assert [point.value for point in log.Scalars(tag)] == pytest.approx(expected)
        assert len(log.Tags()["histograms"]) == 4


class Interrupts(nn.Module):
    def __init__(self, during):
        super().__init__()
        self.during = during

    def forward(self, x):
        probed = x.dtype == torch.float64
        if self.during == ("probe" if probed else "trace"):
            raise KeyboardInterrupt
        return x


def global_state(model):
    hooks = sys.modules["torch.optim.optimizer"]
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._dynamo.eval_frame._stance.stance,
        torch.is_grad_enabled(),
        torch.backends.cudnn.enabled,
        len(hooks._global_optimizer_pre_hooks) + len(hooks._global_optimizer_post_hooks),
        len(nn.modules.module._global_forward_hooks) + len(nn.modules.module._global_forward_pre_hooks),
        [dict(vars(kind)) for kind in (torch.Tensor, torch.autograd.Function, torch.optim.Optimizer, nn.Module)],
        [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()],
        [parameter.dtype for parameter in model.parameters()],
    )


@pytest.mark.parametrize("during", ["probe", "trace"])
def test_ctrl_c_ends_the_run_and_leaves_nothing_behind(during, capsys):
    fit(Classifier(), steps=1)  # torch patches its own classes on first use
    guard, model = GradGuard(gradcheck=GradCheck(modules="encoder")), Classifier()
    model.encoder.append(Interrupts(during))
    before, handler = global_state(model), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(SystemExit):
            fit(model, guard)
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning ignores the signal from then on
    assert global_state(model) == before
    assert guard.findings == []
    assert "after 1 batch" in capsys.readouterr().err


class Standalone(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.middle, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def training_step(self, batch, batch_idx):
        hidden = self.encoder(batch[0]).detach()  # here
        return nn.functional.cross_entropy(self.head(self.middle(hidden)), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam([*self.encoder.parameters(), *self.head.parameters()], lr=1e-2)


def test_the_same_classes_serve_a_pytorch_lightning_trainer():
    guard, logger = GradGuard(), pytorch_lightning.loggers.TensorBoardLogger("logs")
    trainer = pytorch_lightning.Trainer(**{**QUIET, "logger": logger}, max_steps=60, callbacks=guard)
    trainer.fit(Standalone(), classification())
    found = {finding.code: finding for finding in alerts(guard)}
    assert set(found) == {"no-gradient", "stale-weights"}
    assert found["no-gradient"].location.line == marked_line(Standalone)
    assert events(logger.log_dir).Tags()["histograms"]

    check = StaleWeights()
    pytorch_lightning.Trainer(**QUIET, max_steps=60, callbacks=check).fit(Standalone(), classification())
    assert only(check.findings).subjects == ("middle.weight", "middle.bias")
