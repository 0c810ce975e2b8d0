"""Modes, validation inputs and stuck scores."""

import sys

import lightning as L
import pytest
import torch
import torchmetrics
from kit import QUIET, Classifier, alerts, fingerprint, fit, loader, marked_line, only, skipped
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import Evaluation, GradGuard


class Regularised(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.extend([nn.BatchNorm1d(16), nn.Dropout(0.2)])


class Validated(Regularised):
    def val_dataloader(self):
        x = torch.randn(48, 8)
        return loader(x, x[:, :3].argmax(1))

    def train_dataloader(self):
        x = torch.randn(320, 8)
        return loader(x, x[:, :3].argmax(1))

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    test_step, test_dataloader = validation_step, val_dataloader


def run(model, *callbacks, epochs=3, guard=None):
    guard = guard or Evaluation()
    arguments = QUIET | {"enable_checkpointing": bool(callbacks)}
    L.Trainer(**arguments, max_epochs=epochs, callbacks=[guard, *callbacks]).fit(model)
    return guard


# Training in eval mode


def preview(model):
    model.encoder.eval()  # here
    with torch.no_grad():
        return model(torch.ones(2, 8))


class Previews(Validated):
    def on_train_epoch_end(self):
        preview(self)


def test_a_helper_that_leaves_a_part_in_eval_mode():
    finding = only(alerts(run(Previews())))
    assert (finding.subjects, finding.location.line) == (("encoder",), marked_line(preview))


def test_a_switch_that_is_undone_is_not_blamed_and_one_of_another_part_excuses_nothing():
    class Model(Validated):
        def on_train_start(self):
            self.eval()
            with torch.no_grad():
                self(torch.ones(2, 8))
            self.train()

        def on_train_batch_start(self, *_):
            self.head.train()

        def on_train_epoch_end(self):
            self.eval()  # here
            with torch.no_grad():
                self(torch.ones(2, 8))

    assert only(alerts(run(Model()))).location.line == marked_line(Model)


def test_it_resolves_when_the_mode_is_back():
    class Model(Previews):
        def on_train_epoch_start(self):
            self.train(self.current_epoch != 1)

    assert only(alerts(run(Model()))).resolved_step is not None


class FreezesStatistics(Validated):
    def on_train_epoch_start(self):
        self.encoder[2].train(self.current_epoch == 0)


class FreezesEncoder(Validated):
    def on_train_epoch_end(self):
        self.encoder.requires_grad_(False).eval()


class FreezesStatisticsInTheStep(Validated):
    def __init__(self):
        super().__init__()
        self.encoder[3].p = 0

    def training_step(self, batch, batch_idx):
        self.encoder.eval()
        return F.cross_entropy(self(batch[0]), batch[1])


class SwitchesInEachStep(Validated):
    def training_step(self, batch, batch_idx):
        self.train()
        loss = self.loss(batch)
        preview(self)
        return loss


@pytest.mark.parametrize(
    "kind", [Validated, FreezesStatistics, FreezesEncoder, FreezesStatisticsInTheStep, SwitchesInEachStep]
)
def test_a_mode_that_is_meant_is_quiet(kind):
    assert run(kind()).findings == []


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_a_model_that_came_in_eval_mode_is_info():
    assert [(each.severity, "from_pretrained" in each.hint) for each in run(Validated().eval()).findings] == [
        ("info", True)
    ]


# Evaluation in train mode


class AlwaysDrops(Validated):
    def forward(self, x):
        return self.head(F.dropout(self.encoder(x), 0.1))  # here


class IgnoresMode(Validated):
    def train(self, mode=True):
        return super().train()  # here


class UnlistedLayer(Validated):
    def __init__(self):
        super().__init__()
        self.layers = [nn.GRU(16, 16, 2, dropout=0.1).requires_grad_(False)]

    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden + self.layers[0](hidden[None])[0][0])  # here


class OwnLoop(Validated):
    def on_train_epoch_end(self):
        with torch.no_grad():
            for x, y in self.val_dataloader():
                self.error = F.cross_entropy(self(x), y)  # here


@pytest.mark.parametrize("kind", [AlwaysDrops, IgnoresMode, UnlistedLayer, OwnLoop])
def test_an_evaluation_with_noise_gets_its_line(kind):
    finding = only(alerts(run(kind())))
    assert (finding.code, finding.location.line) == ("wrong-mode", marked_line(kind))


def test_a_logged_spread_is_no_sign_of_sampling():
    class Model(AlwaysDrops):
        def validation_step(self, batch, batch_idx):
            self.log("spread", self(batch[0]).std())

    assert only(alerts(run(Model()))).code == "wrong-mode"


def test_a_sign_that_no_later_batch_could_settle_does_not_pass():
    L.Trainer(**QUIET, max_epochs=1, limit_val_batches=1, callbacks=[check := Evaluation()]).fit(AlwaysDrops())
    assert "no batch of it was traced" in skipped(check)


@pytest.mark.parametrize(("averages", "watched"), [(True, 0), (False, 4)])
def test_the_loader_runs_at_full_speed_after_nearly_every_batch(averages, watched):
    class Averages(Regularised):
        def on_train_batch_end(self, *_):
            with torch.no_grad():
                for parameter in self.parameters():
                    parameter.mul_(1)

    class Scores(Regularised):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx < 0:
                with torch.no_grad():
                    self.loss(batch)

    slowed = []

    def stream():
        for number in range(1, 102):
            slowed.extend([number] * (sys.gettrace() is not None))
            yield torch.randn(4, 8), torch.zeros(4).long()

    fit((Averages if averages else Scores)(), Evaluation(), data=stream(), steps=101)
    assert len(slowed) == watched


class TrainsAProbe(Validated):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.no_grad():
            features = self.encoder(batch[0])
        F.cross_entropy(features * torch.ones(16, requires_grad=True), batch[1]).backward()


class MonteCarlo(AlwaysDrops):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(sum(self(batch[0]) for _ in range(4)) / 4, batch[1]))


class DropsOnPurpose(Validated):
    def forward(self, x):
        return self.head(F.dropout(self.encoder(x), 0.1, training=True))


class Samples(Validated):
    def forward(self, x):
        return super().forward(x + 0.01 * torch.randn_like(x))


class Recalibrates(Validated):
    def on_train_epoch_end(self):
        with torch.no_grad():
            for x, _ in self.val_dataloader():
                self(x)


class ProperOwnLoop(OwnLoop):
    def on_train_epoch_end(self):
        self.eval()
        super().on_train_epoch_end()
        self.train()


@pytest.mark.parametrize("kind", [MonteCarlo, DropsOnPurpose, Samples, Recalibrates, ProperOwnLoop, TrainsAProbe])
def test_noise_that_is_meant_is_quiet_and_unharmed(kind):
    hashes, guard = [], GradGuard()
    for callbacks in ([guard], []):
        L.seed_everything(0, verbose=False)
        (trainer := L.Trainer(**QUIET, max_epochs=2, callbacks=callbacks)).fit(kind())
        hashes.append(fingerprint(trainer))
    assert (alerts(guard), hashes[0]) == ([], hashes[1])


def test_a_validation_is_traced_once_at_most_and_only_on_a_sign():
    def traced(kind):
        modes = []

        class Model(kind):
            def validation_step(self, batch, batch_idx):
                modes.append(torch._C._len_torch_function_stack())
                super().validation_step(batch, batch_idx)

        run(Model())
        return sum(modes)

    assert (traced(Validated), traced(Samples)) == (0, 1)


def test_without_a_trace_it_does_not_pass(capsys):
    run(AlwaysDrops(), guard=GradGuard(trace=False))
    assert "no batch of it was traced" in capsys.readouterr().err


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_the_modes_are_looked_at_outside_fit_too(stage, capsys):
    guard = GradGuard()
    for _ in range(2):
        getattr(L.Trainer(**QUIET, callbacks=[guard]), stage)(AlwaysDrops(), verbose=False)
    assert only(guard.findings).location.line == marked_line(AlwaysDrops)
    assert "warning[wrong-mode]" in capsys.readouterr().err


# Validation inputs


def validated_on(prepare, name="val_loss"):
    class Model(Validated):
        def validation_step(self, batch, batch_idx):
            scores = self(prepare(batch[0]))  # here
            accuracy = (scores.argmax(1) == batch[1]).float().mean()
            self.log(name, F.cross_entropy(scores, batch[1]) if name == "val_loss" else accuracy)

    return Model()


@pytest.mark.parametrize("name", ["val_loss", "val_acc"])
@pytest.mark.parametrize("prepare", [lambda x: x / 10 + torch.arange(8) / 4, lambda x: x + 4 * (torch.arange(8) == 1)])
def test_inputs_that_are_prepared_otherwise(prepare, name):
    finding = only(alerts(run(validated_on(prepare, name))))
    assert (finding.code, finding.location.line) == ("validation-mismatch", marked_line(validated_on))


def test_a_constant_in_validation_is_not_printed():
    finding = only(alerts(run(validated_on(lambda x: x * 0 + 87))))
    assert ("87" in finding.notes[0], "it is constant in validation" in finding.notes[0]) == (False, True)


def test_a_difference_that_does_no_harm_is_quiet():
    assert run(validated_on(lambda x: x * torch.tensor([1.0] * 3 + [0.1] * 5))).findings == []


def test_with_nothing_to_compare_it_does_not_pass():
    assert "nothing that it logs" in skipped(run(validated_on(lambda x: x / 4, "val_fid")))


# Scores


def scoring(log):
    class Model(Validated):
        def __init__(self):
            super().__init__()
            self.teacher, self.f1 = nn.Linear(8, 3).requires_grad_(False), torchmetrics.F1Score("binary")
            self.held_out = super().val_dataloader()

        def val_dataloader(self):
            return torch.utils.data.DataLoader(self.held_out.dataset, 16)

        validation_step = log

    return Model()


def argmax_of_a_column(self, batch, batch_idx):
    guesses = self(batch[0])[:, :1].argmax(1)
    self.log("val_acc", (guesses == batch[1]).float().mean())  # here


def squashed_twice(self, batch, batch_idx):
    self.f1.update(self(batch[0])[:, 0].sigmoid().sigmoid(), batch[1] == 0)
    self.log_dict({"val/F1": self.f1})  # here


def honest_constants(self, batch, batch_idx):
    x, y = batch
    self.log("val_teacher_acc", (self.teacher(x).argmax(1) == y).float().mean())
    self.log("val_first_class_acc", (y == 0).float().mean())
    self.log("val_top5_acc", (self(x).argsort(1) == y[:, None]).any(1).float().mean())
    self.log("val_nan_share", self(x).isnan().float().mean())


@pytest.mark.parametrize("log", [argmax_of_a_column, squashed_twice])
def test_a_score_that_never_moves(log):
    finding = only(alerts(run(scoring(log), epochs=6)))
    assert (finding.code, finding.location.line) == ("constant-metric", marked_line(log))


def test_it_says_if_checkpoints_go_by_it():
    assert "monitor it" in str(
        only(alerts(run(scoring(argmax_of_a_column), ModelCheckpoint(monitor="val_acc"), epochs=6)))
    )


def test_constants_that_are_true_are_quiet():
    assert run(scoring(honest_constants), epochs=6).findings == []
