import copy

import pytest
import torch
from kit import (
    ENCODER,
    HEAD,
    Classifier,
    ForgottenEncoder,
    ManualClassifier,
    alerts,
    classification,
    only,
    optimized_by,
    scheduled,
    watch,
    with_scaler,
)
from torch import nn

from lightning_gradguard import GradGuard, StaleWeights

EVERYTHING = (*ENCODER, *HEAD)


def assert_stale(model, reason, subjects=EVERYTHING, steps=60, **arguments):
    finding = only(alerts(watch(StaleWeights(), model, steps=steps, **arguments)))
    assert (finding.code, finding.subjects) == ("stale-weights", subjects)
    assert reason in finding.message
    assert finding.hint
    return finding


def test_parameters_in_no_optimizer_are_an_error():
    assert assert_stale(ForgottenEncoder(), "in no optimizer", ENCODER).severity == "error"


def test_a_layer_replaced_after_the_optimizer_was_built_is_named():
    class Model(Classifier):
        def on_train_start(self):
            self.head = nn.Linear(16, 3)

    assert_stale(Model(), "holds other objects", HEAD)


def test_layers_in_a_plain_list_go_by_their_attribute_path():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.filters = [nn.Linear(8, 8)]

        def forward(self, x):
            return super().forward(self.filters[0](x))

    assert_stale(Model(), "not registered", ("filters.0.weight", "filters.0.bias"))


@pytest.mark.parametrize(
    "make",
    [lambda: torch.ones(8, requires_grad=True), lambda: nn.Parameter(torch.ones(1, 8)).squeeze()],
    ids=["plain-tensor", "view-of-a-parameter"],
)
def test_a_tensor_that_is_no_parameter_is_named(make):
    class Model(Classifier):
        def forward(self, x):
            return super().forward(x * self.gain)

    model = Model()
    model.gain = make()
    assert_stale(model, "not registered", ("gain",))


def test_an_optimizer_that_is_never_stepped_is_an_error():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))

    assert assert_stale(Model(), "never stepped", steps=110).severity == "error"


def test_an_optimizer_step_override_that_only_runs_the_closure_is_found():
    class Model(Classifier):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer_closure()

    assert_stale(Model(), "never stepped")


@pytest.mark.parametrize(("set_to_none", "reason"), [(True, "cleared before"), (False, "zeroed")])
def test_zero_grad_between_backward_and_step_is_found_despite_weight_decay(set_to_none, reason):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().zero_grad(set_to_none=set_to_none)
            self.optimizers().step()

    assert_stale(optimized_by(torch.optim.AdamW, Model), reason)


def test_gradients_clipped_to_nothing_are_found():
    class Model(Classifier):
        def configure_gradient_clipping(self, optimizer, **_):
            nn.utils.clip_grad_norm_(self.parameters(), max_norm=0)

    assert_stale(Model(), "clipped")


def test_a_learning_rate_of_zero_is_found():
    assert_stale(optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=0)), "learning rate is zero")


@pytest.mark.parametrize(("first", "reason"), [(0, "learning rate is zero"), (1e-4, "stuck")])
def test_a_warm_up_that_advances_only_once_an_epoch_is_found(first, reason):
    model = scheduled(lambda step: first + step / 100, interval="epoch")
    finding = assert_stale(model, reason, steps=110, data=classification(rows=2000))
    assert '"interval": "step"' in finding.hint


def test_updates_lost_to_bfloat16_rounding_are_found():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=1e-7))
    assert_stale(model, "rounding in bfloat16", precision="bf16-true")


def test_updates_lost_to_float32_rounding_are_found():
    assert_stale(optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=1e-14)), "rounding in float32")


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_scaler_that_skips_every_step_is_found(fused):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) + (self.head.bias * 0).sqrt().sum()

    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, fused=fused), Model)
    assert_stale(model, "scaler skips every step", **with_scaler())


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_weights_that_are_overwritten_after_each_step_are_found(hook):
    def restore(self, *_):
        self.encoder.load_state_dict(saved)

    model = type("Model", (Classifier,), {hook: restore})()
    saved = copy.deepcopy(model.encoder.state_dict())
    assert_stale(model, "overwritten", ENCODER)


def test_a_fault_that_begins_late_recovers_and_returns_is_two_findings():
    model = scheduled(lambda step: 0 if 100 <= step < 230 or step >= 300 else 1)
    first, second = alerts(watch(StaleWeights(), model, steps=450))
    assert first.subjects == second.subjects == EVERYTHING
    assert 100 < first.step < 230 <= first.resolved_step < 300 < second.step
    assert second.resolved_step is None


@pytest.mark.parametrize("arguments", [{"accumulate_grad_batches": 4}, {"gradient_clip_val": 0.1}], ids=str)
def test_the_reason_is_the_same_under_other_trainer_settings(arguments):
    assert_stale(ForgottenEncoder(), "in no optimizer", ENCODER, **arguments)


def test_sparse_readings_still_find_the_fault():
    assert only(alerts(watch(GradGuard(every_n_steps=7), ForgottenEncoder(), steps=90))).subjects == ENCODER


@pytest.mark.parametrize(
    "factor", [lambda step: step / 1000, lambda step: max(0, 1 - step / 60)], ids=["warm-up", "decay-to-zero"]
)
def test_usual_schedules_are_no_fault(factor):
    assert alerts(watch(StaleWeights(), scheduled(factor), steps=160)) == []


def test_long_accumulation_by_hand_is_no_fault():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if self.trainer.fit_loop.total_batch_idx % 64 == 63:
                self.optimizers().step()
                self.optimizers().zero_grad()

    assert watch(StaleWeights(), Model(), steps=200).findings == []


def test_a_frozen_layer_and_a_target_network_are_no_fault():
    model = ForgottenEncoder()
    model.encoder.requires_grad_(False)
    model.target = copy.deepcopy(model.head)
    assert watch(GradGuard(), model).findings == []


def test_gradients_cleared_from_late_on_are_found():
    class Model(Classifier):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step >= 200:
                self.encoder.zero_grad()

    assert only(alerts(watch(GradGuard(), Model(), steps=350))).subjects == ENCODER


def test_a_stale_layer_is_found_with_lbfgs():
    model = Classifier()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.head.parameters(), lr=0.1, max_iter=3)
    assert only(alerts(watch(GradGuard(), model))).subjects == ENCODER


@pytest.mark.parametrize("every", [64, 128])
def test_a_long_accumulation_by_hand_is_quiet(every):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if self.trainer.fit_loop.total_batch_idx % every == every - 1:
                self.optimizers().step()
                self.optimizers().zero_grad()

    assert alerts(watch(StaleWeights(), Model(), steps=400)) == []


def test_a_warm_up_over_short_epochs_may_start_at_zero():
    assert alerts(watch(GradGuard(), scheduled(lambda epoch: min(1, epoch / 3), interval="epoch"), steps=200)) == []


def test_a_rate_that_collapses_without_reaching_zero_is_found():
    assert_stale(scheduled(lambda step: 1 if step < 100 else 1e-13), "has fallen from", steps=260)


def test_a_schedule_that_ends_far_too_soon_is_a_warning():
    model = scheduled(lambda step: max(0, 1 - step / 60))
    assert_stale(model, "learning rate is zero", steps=160, max_steps=5000)


def test_a_gradient_clipped_to_almost_nothing_is_found():
    assert_stale(Classifier(), "clipped to nothing", gradient_clip_val=1e-14)


def test_a_gradient_cleared_after_a_direct_backward_is_found():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.optimizers().zero_grad()
            self.optimizers().step()

    assert_stale(Model(), "cleared before")


def test_bfloat16_weights_of_which_only_the_smallest_move_are_found():
    model = optimized_by(lambda parameters: torch.optim.AdamW(parameters, lr=1e-5))
    finding = only(alerts(watch(StaleWeights(), model, steps=100, precision="bf16-true")))
    assert "rounding in bfloat16" in finding.message
    assert "encoder.0.weight" in finding.subjects


def test_a_parameter_that_is_wrapped_anew_on_every_step_is_found():
    class Model(Classifier):
        def forward(self, x):
            self.head.weight = nn.Parameter(nn.functional.normalize(self.head.weight.data))
            return super().forward(x)

    finding = only(alerts(watch(StaleWeights(), Model())))
    assert finding.subjects == ("head.weight",)
    assert "holds other objects" in finding.message
