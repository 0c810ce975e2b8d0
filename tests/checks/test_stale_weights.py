import copy

import lightning as L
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
    fit,
    marked_line,
    only,
    optimized_by,
    scheduled,
    watch,
    with_scaler,
)
from torch import nn
from torchmetrics import MeanMetric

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


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_weights_that_only_creep_are_found(precision):
    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=5e-10))
    finding = only(alerts(watch(StaleWeights(), model, steps=80, precision=precision)))
    assert {"encoder.0.weight", "head.weight"} <= set(finding.subjects)
    assert "raise the learning rate" in finding.hint


def test_a_rate_as_low_as_fine_tuning_uses_is_no_fault():
    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=5e-7))
    assert watch(StaleWeights(), model, steps=80).findings == []


def test_an_optimizer_that_updates_a_copy_is_blamed_and_not_rounding():
    class OutOfPlace(torch.optim.SGD):
        def step(self, closure):  # here
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter = parameter - 0.1 * parameter.grad

    finding = assert_stale(optimized_by(lambda parameters: OutOfPlace(parameters, lr=0.1)), "does not change them")
    assert (finding.severity, finding.location.line) == ("error", marked_line(OutOfPlace))


def test_so_is_one_that_does_that_to_some_weights():
    class Flat(torch.optim.SGD):
        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.reshape(-1).sub_(parameter.grad.reshape(-1), alpha=self.defaults["lr"])  # here

    model = optimized_by(lambda parameters: Flat(parameters, lr=0.1))
    model.head.weight = nn.Parameter(torch.randn(16, 3).T)
    finding = assert_stale(model, "does not change it", ("head.weight",))
    assert (finding.severity, finding.location.line) == ("warning", marked_line(Flat))


class Adversarial(ManualClassifier):
    """The encoder forges what the head is to tell from noise."""

    order, rates, steps_forger = 1, (1e-2, 1e-2), True

    def training_step(self, batch, batch_idx):
        for_forger, for_judge = self.optimizers()[:: self.order]  # here
        forged = self.encoder(batch[0])
        for_judge.zero_grad()
        self.manual_backward(self.head(forged.detach()).exp().mean() + self.head(torch.rand(16, 16)).square().mean())
        for_judge.step()
        for_forger.zero_grad()
        self.manual_backward(self.head(forged).square().mean())
        if self.steps_forger:
            for_forger.step()

    def configure_optimizers(self):
        return [
            torch.optim.Adam(part.parameters(), rate) for part, rate in zip(self.children(), self.rates, strict=True)
        ]


def test_swapped_optimizers_are_named_where_they_are_unpacked():
    finding = assert_stale(type("Swapped", (Adversarial,), {"order": -1})(), "swapped", ENCODER)
    assert finding.location.line == marked_line(Adversarial)
    assert watch(StaleWeights(), Adversarial()).findings == []


@pytest.mark.parametrize("change", [{"rates": (0, 1e-2)}, {"steps_forger": False}], ids=str)
def test_an_optimizer_whose_whole_network_never_moves_is_an_error(change):
    assert assert_stale(type("Model", (Adversarial,), change)(), "", ENCODER, steps=150).severity == "error"


def test_so_is_one_whose_network_is_toggled_off_for_the_first_backward_pass():
    class Toggling(Adversarial):
        def training_step(self, batch, batch_idx):
            for_forger, for_judge = self.optimizers()
            for optimizer in (for_judge, for_forger):
                self.toggle_optimizer(optimizer)
                self.zero_grad()
                self.manual_backward(self.loss(batch))
                for_judge.step()
                self.untoggle_optimizer(optimizer)

    assert assert_stale(Toggling(), "never stepped", ENCODER, steps=100).severity == "error"


@pytest.mark.parametrize("how", ["under a condition", "after an early return", "always", "from then on", "no clock"])
def test_a_layer_whose_gradient_is_dropped_for_a_while_is_only_noted(how):
    def cancel(layer, current_epoch):
        if current_epoch >= 5:
            return
        layer.weight.grad = None

    class Held(Classifier):
        def on_after_backward(self):
            if how == "under a condition" and self.global_step < 500:
                self.head.weight.grad.zero_()
            if how == "after an early return":
                cancel(self.head, self.current_epoch)
            if how == "always":
                self.head.weight.grad = None
            if how == "from then on" and self.current_epoch >= 0:
                self.head.weight.grad = None
            if how == "no clock" and len(getattr(self, "criterion", "")) < 1:
                self.head.weight.grad = None

    finding = only(watch(StaleWeights(), optimized_by(lambda p: torch.optim.SGD(p, lr=0.1), Held)).findings)
    assert (finding.subjects, finding.severity) == (
        ("head.weight",),
        "info" if how.startswith(("under", "after")) else "warning",
    )


@pytest.mark.parametrize("how", ["rate", "step"])
def test_so_is_one_whose_own_optimizer_starts_later(how):
    class Late(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            late, head = self.optimizers()
            head.step()
            if how == "rate" or self.current_epoch >= 5:
                late.param_groups[0]["lr"] = 1e-2 * (self.current_epoch >= 5)
                late.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), lr=1e-2) for part in (self.encoder, self.head)]

    finding = only(watch(StaleWeights(), Late(), steps=195).findings)
    assert (finding.severity, finding.resolved_step is None) == ("info", False)


def test_a_reset_in_the_first_batch_is_found_at_its_line():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.encoder[0].reset_parameters()  # here
            return self.loss(batch)

    finding = only(watch(StaleWeights(), Model(), steps=50, data=classification(rows=320)).findings)
    assert finding.location.line == marked_line(Model)


def test_so_is_one_in_a_callback_beside_the_reset_of_a_metric():
    class Model(Classifier):
        def on_train_epoch_end(self):
            MeanMetric().reset()

    class Reload(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.load_state_dict(saved)  # here

    model, check = Model(), StaleWeights()
    saved = copy.deepcopy(model.state_dict())
    fit(model, check, Reload(), steps=50, data=classification(rows=320))
    assert only(check.findings).location.line == marked_line(Reload)


def test_a_head_that_is_drawn_anew_for_each_batch_is_not_said_to_be_reset_between_epochs():
    class Episodic(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.head.reset_parameters()

    assert watch(StaleWeights(), Episodic(), steps=50, data=classification(rows=160)).findings == []


def test_a_layer_that_training_builds_anew_is_blamed_there():
    class Model(Classifier):
        def on_train_epoch_start(self):
            self.head = nn.Linear(16, 3)  # here

    assert only(watch(StaleWeights(), Model(), steps=30).findings).location.line == marked_line(Model)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("how", ["put back", "drawn anew"])
def test_weights_that_are_reset_between_epochs_are_found(hook, how):
    def reset(self):
        self.encoder.load_state_dict(saved) if how == "put back" else self.encoder[0].reset_parameters()

    model = type("Model", (Classifier,), {hook: reset})()
    saved = copy.deepcopy(model.encoder.state_dict())
    finding = only(alerts(watch(StaleWeights(), model, steps=70, data=classification(rows=320))))
    assert how in finding.message
    assert "encoder.0.weight" in finding.subjects
    assert set(finding.subjects) <= set(ENCODER)


@pytest.mark.parametrize("recipe", ["normalised", "pruned", "rewound once", "averaged for validation"])
def test_other_changes_between_epochs_are_no_fault(recipe):
    class Model(Classifier):
        @torch.no_grad()
        def on_train_epoch_end(self):
            weight = self.head.weight
            if recipe == "normalised":
                weight.copy_(nn.functional.normalize(weight))
            if recipe == "pruned":
                weight.mul_(weight.abs() > weight.abs().median())
            if recipe == "rewound once" and self.current_epoch == 1:
                self.head.reset_parameters()
            if recipe == "averaged for validation":
                self.kept = weight.clone()
                weight.zero_()

        @torch.no_grad()
        def on_train_epoch_start(self):
            self.head.weight.copy_(getattr(self, "kept", self.head.weight))

    assert watch(StaleWeights(), Model(), steps=60, data=classification(rows=160)).findings == []
