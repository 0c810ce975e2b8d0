import math

import lightning as L
import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, fingerprint, fit, marked_line, only, status_of, with_scaler
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import ConstantLoss, GradGuard, GradGuardError, NonFinite, explain


def spoiled(at_batch=7, value=math.nan):
    x, y = torch.randn(640, 8), torch.randint(3, (640,))
    x[16 * at_batch + 3, 2] = value
    return DataLoader(TensorDataset(x, y), batch_size=16)


def found(model, steps=20, guard=None, **arguments):
    guard = guard or GradGuard()
    fit(model, guard, steps=steps, **arguments)
    finding = only(alerts(guard))
    assert finding.code == "non-finite"
    return finding


def with_activation(function, base=Classifier, after=6):
    class Model(base):
        def forward(self, x):
            hidden = self.encoder(x)
            return self.head(function(hidden) if self.global_step >= after else hidden)

    return Model()


def logarithm(x):
    return x.log()  # here


def overflow(x):
    odds = (200 * x).exp()  # here
    return odds / odds.sum(1, keepdim=True)


def hidden_overflow(x):
    large = (200 * x).exp()  # here
    share = 1 / (1 + large)
    return share.log()


def masked_row(x):
    scores = x.masked_fill(torch.ones_like(x, dtype=torch.bool), -math.inf)
    return scores.softmax(1)  # here


def root_of_zero(x):
    return (x - x.detach()).square().sqrt() + x  # here


def untaken_branch(x):
    root = x.sqrt()  # here
    return torch.where(x > 0, root, x)


def after_healthy_mask(x):
    weights = x.masked_fill(torch.arange(16) > 8, -math.inf).softmax(1)
    return (weights - 0.5).sqrt()  # here


def after_dropout(x):
    kept = nn.functional.dropout(torch.ones_like(x), 0.01)
    return x / kept  # here


@pytest.mark.parametrize("base", [Classifier, ManualClassifier])
@pytest.mark.parametrize("after", [0, 6], ids=["while-traced", "later"])
@pytest.mark.parametrize(
    ("function", "place"),
    [
        (logarithm, "forward"),
        (overflow, "forward"),
        (hidden_overflow, "forward"),
        (masked_row, "forward"),
        (after_healthy_mask, "forward"),
        (after_dropout, "forward"),
        (root_of_zero, "backward"),
        (untaken_branch, "backward"),
    ],
)
def test_the_line_of_birth_is_named(function, place, after, base):
    finding = found(with_activation(function, base, after), steps=12)
    assert (finding.severity, finding.location.line) == ("error", marked_line(function))
    assert f"{place} pass" in finding.message


def test_a_custom_backward_is_named():
    class Spoil(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):  # here
            return grad / 0

    finding = found(with_activation(Spoil.apply), guard=GradGuard(gradcheck=False))
    assert finding.location.line == marked_line(Spoil)
    assert finding.subjects == ("encoder.0.weight", "encoder.0.bias")


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_field_of_the_batch_is_named_also_early_in_an_accumulation(accumulate):
    finding = found(Classifier(), data=spoiled(at_batch=9), accumulate_grad_batches=accumulate)
    assert "from the batch (`batch[0]`)" in finding.message
    assert finding.step == 9 // accumulate


def test_divergence_blames_the_optimizer_and_nothing_follows():
    class Model(Classifier):
        def loss(self, batch):
            return (self.head(self.encoder[0](batch[0])) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=3.0)  # here

    guard = GradGuard(gradient_scale=False)
    finding = found(Model(), steps=140, guard=guard)
    assert "divergence" in finding.message
    assert finding.location.line == marked_line(Model)


def test_a_nan_that_makes_a_distribution_raise_is_named_first():
    class Model(Classifier):
        def loss(self, batch):
            logits = self(batch[0])
            logits = logits.sqrt() if self.global_step == 7 else logits  # here
            return -torch.distributions.Categorical(logits=logits, validate_args=True).log_prob(batch[1]).mean()

    guard = GradGuard()
    with pytest.raises(ValueError, match="invalid values"):
        fit(Model(), guard)
    assert only(alerts(guard)).location.line == marked_line(Model)


def test_a_nan_that_the_module_discards_is_info_and_is_not_replayed():
    class Model(Classifier):
        calls = 0

        def loss(self, batch):
            Model.calls += 1
            return super().loss(batch)

        def on_before_optimizer_step(self, optimizer):
            if not all(parameter.grad.isfinite().all() for parameter in self.parameters()):
                optimizer.zero_grad()

    guard = GradGuard()
    fit(Model(), guard, steps=20, data=spoiled())
    assert [(finding.code, finding.severity) for finding in guard.findings] == [("non-finite", "info")]
    assert Model.calls == 20


def test_replay_can_be_forbidden():
    steps = []

    class Model(Classifier):
        def loss(self, batch):
            steps.append(self.global_step)
            return super().loss(batch)

    assert "`batch[0]`" in found(Model(), guard=GradGuard(replay=False), data=spoiled()).message
    assert steps == list(range(20))


@pytest.mark.parametrize("base", [Classifier, ManualClassifier])
def test_a_replay_leaves_the_run_as_it_would_have_been(base):
    class Model(base):
        def __init__(self):
            super().__init__()
            self.encoder.extend([nn.BatchNorm1d(16), nn.Dropout()])
            self.seen = 0

        def loss(self, batch):
            self.seen += 1
            self.log("seen", float(self.seen), on_epoch=True)
            return super().loss(batch)

    def run(*callbacks):
        L.seed_everything(1, verbose=False)
        trainer = fit(Model(), *callbacks, steps=12, data=spoiled())
        return fingerprint(trainer), trainer.global_step

    assert run(GradGuard()) == run()


class Normalised(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.insert(1, nn.BatchNorm1d(16))


def assert_finite(state):
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("accumulate", [1, 4])
def test_skip_step_drops_the_update_and_goes_on(accumulate):
    model, guard = Normalised(), GradGuard(non_finite=NonFinite(skip_step=True), action="raise")
    trainer = fit(model, guard, steps=100, data=spoiled(at_batch=9), accumulate_grad_batches=accumulate)
    assert (only(alerts(guard)).severity, trainer.global_step) == ("warning", 100 // accumulate)
    assert_finite(model.state_dict())
    assert_finite({index: state["exp_avg"] for index, state in enumerate(trainer.optimizers[0].state.values())})


@pytest.mark.parametrize("min_epochs", [None, 3])
def test_stop_keeps_model_and_checkpoint_finite(min_epochs):
    model, checkpoint = Normalised(), ModelCheckpoint(every_n_train_steps=1, save_last=True)
    arguments = {"data": spoiled(), "enable_checkpointing": True, "min_epochs": min_epochs}
    trainer = fit(model, GradGuard(action="stop"), checkpoint, steps=200, **arguments)
    assert trainer.global_step == (120 if min_epochs else 8)
    assert_finite(model.state_dict())
    assert_finite(torch.load(checkpoint.last_model_path, weights_only=True)["state_dict"])


def test_raise_keeps_the_model_finite():
    model = Normalised()
    with pytest.raises(GradGuardError, match="the update is dropped"):
        fit(model, GradGuard(action="raise"), data=spoiled())
    assert_finite(model.state_dict())


class Excused(Normalised):
    def forward(self, x):
        return super().forward(x.log() if self.global_step == 3 else x)  # gradguard: ignore[non-finite]


class PartlySpoilt(Normalised):
    def on_before_backward(self, loss):
        if self.global_step == 3:
            self.encoder[0].bias.grad = torch.full((16,), math.nan)


@pytest.mark.parametrize(
    ("kind", "ignore"),
    [
        (PartlySpoilt, "non-finite"),
        (PartlySpoilt, "non-finite:encoder"),
        (PartlySpoilt, ["encoder", "head"]),
        (Excused, ()),
    ],
)
def test_an_ignored_nan_changes_no_training(kind, ignore):
    def run(*callbacks):
        L.seed_everything(1, verbose=False)
        trainer = fit(kind(), *callbacks, steps=7)
        return fingerprint(trainer), trainer.global_step

    guard = GradGuard(action="stop", ignore=ignore)
    assert run(guard) == run()
    assert alerts(guard) == []


def test_each_source_is_a_finding_and_a_frequent_one_is_replayed_only_now_and_then():
    steps = []

    class Model(Classifier):
        def forward(self, x):
            steps.append(self.global_step)
            hidden = self.encoder(x)
            hidden = logarithm(hidden) if self.global_step % 2 else hidden
            return self.head(untaken_branch(hidden) if self.global_step in (2, 40) else hidden)

    guard = GradGuard(non_finite=NonFinite(skip_step=True))
    fit(Model(), guard, steps=40, data=spoiled(at_batch=30))
    lines = [finding.location and finding.location.line for finding in alerts(guard)]
    assert lines == [marked_line(logarithm), marked_line(untaken_branch), None]
    assert len(steps) < 50


def test_a_monitor_does_not_hide_the_loss():
    class Model(Classifier):
        def loss(self, batch):
            self.log("noise", torch.rand(()))
            return super().loss(batch) + math.inf

    assert "every batch" in found(Model(), 30, GradGuard(constant_loss=ConstantLoss(monitor="noise"))).message


def test_a_short_run_whose_loss_is_never_finite_has_not_passed():
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) + math.nan

    fit(Model(), check := NonFinite(), steps=5)
    assert str(status_of(check)) == "too few steps (5 of 25)"


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflow_is_no_finding_but_its_collapse_is(fused):
    class Model(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=fused)

    guard = GradGuard()
    fit(Model(), guard, steps=40, **with_scaler(init_scale=2.0**30))
    assert guard.findings == []
    check = NonFinite()
    finding = found(with_activation(logarithm, Model), steps=40, guard=check, **with_scaler(init_scale=1024.0))
    assert "collapsed" in finding.message
    assert finding.location.line == marked_line(logarithm)


def test_a_loss_that_is_always_nan_without_harming_a_gradient_is_a_warning():
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) + batch[0][:0].mean()  # here

    finding = found(Model(), steps=60)
    assert (finding.severity, finding.location.line) == ("warning", marked_line(Model))


class SkipsBadBatches(Normalised):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if loss.isfinite() else None


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_nan_that_a_skipped_batch_leaves_in_running_statistics_is_reported_or_undone():
    assert found(SkipsBadBatches(), data=spoiled()).subjects == ("encoder.1.running_mean", "encoder.1.running_var")
    model, guard = SkipsBadBatches(), GradGuard(non_finite=NonFinite(skip_step=True))
    fit(model, guard, steps=20, data=spoiled())
    assert alerts(guard) == []
    assert_finite(model.state_dict())


def test_when_every_update_is_dropped_that_is_an_error_and_the_only_other_finding():
    guard = GradGuard(non_finite=NonFinite(skip_step=True))
    fit(with_activation(logarithm, after=30), guard, steps=200, data=spoiled())
    assert [(finding.code, finding.severity) for finding in alerts(guard)] == [
        ("non-finite", "warning"),
        ("non-finite", "error"),
    ]
    assert alerts(guard)[1].location.line == marked_line(logarithm)


def test_a_replay_is_undone_in_lists_and_plain_tensors():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.history, self.counter = [], torch.zeros(())

        def loss(self, batch):
            self.history.append(self.counter.add_(1).item())
            return super().loss(batch)

    model = Model()
    found(model, data=spoiled())
    assert model.history == list(range(1, 21))


def test_explain_names_the_birth_of_a_nan():
    model = Classifier()
    finding = only(explain(model, lambda: untaken_branch(model(torch.randn(16, 8))).sum()))
    assert (finding.code, finding.location.line) == ("non-finite", marked_line(untaken_branch))
