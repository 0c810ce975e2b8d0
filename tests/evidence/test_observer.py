"""What a check is shown must equal what autograd gives for the same loss, computed apart from the Trainer."""

import numpy as np
import pytest
import torch
from kit import Classifier, ManualClassifier, fit, loader, optimized_by, with_scaler
from torch import nn

from lightning_gradguard import Check, GradGuard
from lightning_gradguard.evidence.numerics import FROZEN, NO_GRADIENT


class Recorder(Check):
    def __init__(self):
        self.rows, self.losses, self.windows = {}, [], []

    def examine(self, window):
        self.windows.append(window)
        self.losses += window.losses.tolist()
        for step, row in zip(window.steps.tolist(), window.norms.tolist(), strict=True):
            self.rows[step] = dict(zip(window.parameters.names, row, strict=True))


def observe(model, steps=12, every_n_steps=1, **arguments):
    recorder = Recorder()
    guard = GradGuard(extra_checks=[recorder], every_n_steps=every_n_steps, gradient_scale=False)
    fit(model, guard, steps=steps, **arguments)
    assert [str(finding) for finding in guard.findings] == []
    return recorder


class Known(Classifier):
    """Keeps each loss, and the gradients that autograd gives for it."""

    def __init__(self):
        super().__init__()
        self.losses, self.gradients = [], []

    def loss(self, batch):
        return self.remember(super().loss(batch))

    def remember(self, loss):
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        gradients = torch.autograd.grad(loss, list(trainable.values()), retain_graph=True)
        self.gradients.append({name: value.to_dense() for name, value in zip(trainable, gradients, strict=True)})
        self.losses.append(loss.item())
        return loss


class ManualKnown(Known, ManualClassifier):
    pass


def norms(*gradients, divisor=1):
    return {name: sum(one[name] for one in gradients).abs().double().norm().item() / divisor for name in gradients[0]}


def assert_same(seen, expected, rel=1e-4):
    seen, expected = list(seen), list(expected)
    assert len(seen) == len(expected) > 0
    for one, other in zip(seen, expected, strict=True):
        assert one == pytest.approx(other, rel=rel, abs=0)


def assert_sees_each_batch(model, rel=1e-4, **arguments):
    seen = observe(model, **arguments)
    assert list(seen.rows) == list(range(12))
    assert_same(seen.rows.values(), map(norms, model.gradients), rel)
    return seen


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_clip_val": 1e-3},
        {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
    ],
    ids=["plain", "norm-clipping", "value-clipping", "bf16-mixed", "float64"],
)
def test_norms_and_losses_are_those_of_the_backward_pass(arguments):
    model = Known()
    assert assert_sees_each_batch(model, **arguments).losses == pytest.approx(model.losses)


def test_applied_norms_are_the_clipped_ones():
    window = observe(Known(), gradient_clip_val=1e-3).windows[0]
    assert np.linalg.norm(window.applied) == pytest.approx(1e-3, rel=1e-3)


def test_accumulation_gives_one_reading_per_step_and_undivided_losses():
    model = Known()
    seen = observe(model, accumulate_grad_batches=3)
    assert list(seen.rows) == [0, 1, 2, 3]
    assert_same(seen.rows.values(), (norms(*model.gradients[i : i + 3], divisor=3) for i in range(0, 12, 3)))
    assert seen.losses == pytest.approx(model.losses)


def test_a_short_last_accumulation_is_read_too():
    model = Known()
    data = loader(torch.randn(80, 8), torch.randint(3, (80,)))
    seen = observe(model, steps=5, data=data, accumulate_grad_batches=3)
    assert_same(seen.rows.values(), [norms(*model.gradients[:3], divisor=3), norms(*model.gradients[3:], divisor=3)])


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_loss_scaling_is_removed_while_the_scale_changes(fused):
    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=1e-2, fused=fused), Known)
    seen = assert_sees_each_batch(model, rel=1e-2, **with_scaler(init_scale=64.0, growth_interval=3))
    assert seen.losses == pytest.approx(model.losses)
    assert seen.windows[0].loss_scale == 64 < seen.windows[-1].loss_scale


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_scale_that_starts_too_high_is_no_fault(fused):
    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=1e-2, fused=fused), Known)
    seen = observe(model, steps=60, **with_scaler(init_scale=2.0**30))
    assert not np.isfinite(list(seen.rows[0].values())).all()
    assert seen.rows[59] == pytest.approx(norms(model.gradients[59]), rel=2e-2)


def test_manual_backward_under_a_scaler_is_unscaled():
    model = ManualKnown()
    seen = assert_sees_each_batch(model, rel=1e-2, **with_scaler(init_scale=64.0))
    assert seen.losses == pytest.approx(model.losses)


@pytest.mark.parametrize("direct", [False, True], ids=["manual_backward", "loss.backward"])
@pytest.mark.parametrize("raw", [False, True], ids=["wrapped-optimizer", "raw-optimizer"])
def test_manual_optimization_is_read_even_if_gradients_are_cleared_at_once(direct, raw):
    class Model(ManualKnown):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=not raw)
            (torch.Tensor.backward if direct else self.manual_backward)(self.loss(batch))
            optimizer.step()
            optimizer.zero_grad()

    assert np.isfinite(assert_sees_each_batch(Model()).windows[-1].update_ratios).all()


@pytest.mark.parametrize("direct", [False, True], ids=["manual_backward", "loss.backward"])
def test_toggled_optimizers_share_one_row_per_batch(direct):
    class Model(ManualKnown):
        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), lr=1e-2) for part in (self.encoder, self.head)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                (torch.Tensor.backward if direct else self.manual_backward)(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    model = Model()
    seen = observe(model)
    assert list(seen.rows) == list(range(12))
    assert_same(seen.rows.values(), (norms(model.gradients[i] | model.gradients[i + 1]) for i in range(0, 24, 2)))


def test_the_closure_evaluations_of_lbfgs_share_the_row_of_their_step():
    model = optimized_by(lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3), Known)
    seen = observe(model)
    assert list(seen.rows) == list(range(12))
    assert len(model.gradients) > 12
    for name in model.gradients[0]:
        largest = max(norms(gradients)[name] for gradients in model.gradients)
        assert max(row[name] for row in seen.rows.values()) == pytest.approx(largest, rel=1e-4)


class Skipping(Known):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 2 else self.loss(batch)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_returns_none_is_idle_rather_than_without_gradients():
    model = Skipping()
    seen = observe(model)
    assert list(seen.rows) == [0, 2, 4, 6, 8, 10]
    assert_same(seen.rows.values(), map(norms, model.gradients))
    assert sum(window.idle for window in seen.windows) == 6


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_an_accumulation_that_ends_in_none_is_still_read():
    model = Skipping()
    seen = observe(model, accumulate_grad_batches=2)
    assert_same(seen.rows.values(), (norms(gradients, divisor=2) for gradients in model.gradients))


def test_gradients_are_read_only_every_n_steps():
    model = Known()
    seen = observe(model, every_n_steps=5)
    assert list(seen.rows) == [0, 5, 10]
    assert_same(seen.rows.values(), map(norms, model.gradients[::5]))
    assert seen.losses == pytest.approx(model.losses)


def test_sparse_gradients_with_repeated_rows_are_summed_first():
    class Model(Known):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Embedding(5, 16, sparse=True)

    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1), Model)
    tokens = torch.randint(5, (200,))
    assert_sees_each_batch(model, data=loader(tokens, tokens % 3))


def test_complex_gradients_count_both_parts():
    class Model(Known):
        def __init__(self):
            super().__init__()
            self.phase = nn.Parameter(torch.randn(16, 16, dtype=torch.cfloat))

        def forward(self, x):
            return self.head((self.encoder(x).to(torch.cfloat) @ self.phase).abs())

    assert_sees_each_batch(Model())


def test_a_tied_parameter_appears_once_with_both_contributions():
    model = Known()
    model.encoder.extend([nn.Linear(16, 16), nn.Linear(16, 16)])
    model.encoder[3].weight = model.encoder[2].weight
    assert "encoder.3.weight" not in assert_sees_each_batch(model).rows[0]


def test_lazy_parameters_are_read_from_the_first_step():
    model = Known()
    model.head = nn.LazyLinear(3)
    assert assert_sees_each_batch(model).windows[0].parameters.sizes.tolist() == [128, 16, 48, 3]


def test_a_lazy_layer_that_is_never_called_has_no_gradient():
    model = Classifier()
    model.spare = nn.LazyLinear(3)
    recorder = Recorder()
    fit(model, recorder, steps=12)
    assert recorder.findings == []
    assert recorder.rows[11]["spare.weight"] == NO_GRADIENT


def test_a_parameter_is_frozen_until_it_is_unfrozen_and_given_to_the_optimizer():
    class Model(Known):
        def configure_optimizers(self):
            self.encoder.requires_grad_(False)
            return torch.optim.Adam(self.head.parameters(), lr=1e-2)

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 7:
                self.encoder.requires_grad_(True)
                self.optimizers().add_param_group({"params": self.encoder.parameters()})

    model = Model()
    seen = observe(model, steps=80)
    frozen = {"encoder.0.weight": FROZEN, "encoder.0.bias": FROZEN}
    assert_same(seen.rows.values(), (frozen | norms(gradients) for gradients in model.gradients))
    assert seen.windows[0].held.tolist() == [False, False, True, True]
    assert seen.windows[-1].held.all()


@pytest.mark.parametrize("factor", [1e25, 1e-25])
def test_norms_survive_squares_that_leave_the_range_of_float32(factor):
    class Model(Known):
        def loss(self, batch):
            return self.remember(Classifier.loss(self, batch) * factor)

    assert_sees_each_batch(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1 / factor), Model))


def test_update_ratios_are_the_relative_size_of_a_step():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1), Known)
    before = model.head.weight.detach().clone()
    window = observe(model, steps=1).windows[0]
    expected = ((model.head.weight - before).norm() / before.norm()).item()
    assert window.update_ratios[window.parameters.names.index("head.weight")] == pytest.approx(expected, rel=0.02)


def test_one_moving_row_of_a_large_table_is_not_taken_for_stillness():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    model.encoder = nn.Embedding(5000, 16)
    windows = observe(model, steps=80, data=loader(torch.full((160,), 7), torch.randint(3, (160,)))).windows
    assert not any(window.still[0] for window in windows)
    assert any(window.moved[0] for window in windows)
