import copy

import pytest
import torch
from kit import ENCODER, HEAD, Classifier, ManualClassifier, alerts, fit, only, watch
from torch import nn

from lightning_gradguard import GradGuard, MissingGradients


def found(model, steps=70, **arguments):
    return [(f.code, f.subjects) for f in alerts(watch(MissingGradients(), model, steps=steps, **arguments))]


class Cut(Classifier):
    def __init__(self, when=lambda step: True):
        super().__init__()
        self.when = when

    def forward(self, x):
        features = self.encoder(x)
        return self.head(features.detach() if self.when(self.global_step) else features)


@pytest.mark.parametrize("arguments", [{}, {"accumulate_grad_batches": 4}], ids=["plain", "accumulating"])
def test_the_parameters_behind_a_detach_are_one_finding(arguments):
    assert found(Cut(), **arguments) == [("no-gradient", ENCODER)]


def test_a_layer_that_is_never_called_is_named():
    model = Classifier()
    model.spare = nn.Linear(2, 2)
    assert found(model) == [("no-gradient", ("spare.weight", "spare.bias"))]


def test_a_dead_relu_is_a_zero_gradient():
    model = Classifier()
    model.encoder[1] = nn.ReLU()
    nn.init.constant_(model.encoder[0].bias, -100)
    assert found(model) == [("zero-gradient", (*ENCODER, "head.weight"))]


def test_encoders_read_through_a_forward_hook_are_named():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            del self.encoder
            self.encoders = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
            self.captured = []
            for encoder in self.encoders:
                encoder.register_forward_hook(self.capture)

        def capture(self, module, inputs, output):
            self.captured.append(output.detach())

        def forward(self, x):
            self.captured = []
            for encoder in self.encoders:
                encoder(x)
            return self.head(torch.cat(self.captured, dim=1))

    finding = only(alerts(watch(GradGuard(), Model(), steps=70)))
    assert finding.code == "no-gradient"
    assert finding.subjects == tuple(f"encoders.{i}.0.{kind}" for i in range(2) for kind in ("weight", "bias"))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("base", [Classifier, ManualClassifier])
def test_a_run_without_any_backward_pass_is_found(base):
    class Model(base):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    assert found(Model()) == [("no-gradient", (*ENCODER, *HEAD))]


def test_a_cut_that_begins_late_recovers_and_returns_is_two_findings():
    model = Cut(lambda step: 100 <= step < 260 or step >= 320)
    first, second = alerts(watch(MissingGradients(), model, steps=480))
    assert (first.code, first.subjects) == (second.code, second.subjects) == ("no-gradient", ENCODER)
    assert 100 <= first.step < 260 <= first.resolved_step < 320 <= second.step
    assert second.resolved_step is None


def test_a_layer_that_learns_on_some_batches_is_no_fault():
    assert found(Cut(lambda step: step % 10), steps=150) == []


def test_an_expert_that_the_router_never_picks_is_no_fault():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            return super().forward(x + self.experts[int(x[0, :3].argmax())](x))

    model = Model()
    assert found(model, steps=120) == []
    assert model.experts[3].weight.grad is None


def test_a_list_whose_last_layer_is_skipped_is_not_taken_for_experts():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            for block in self.blocks[:-1]:
                x = block(x)
            return super().forward(x)

    assert found(Model()) == [("no-gradient", ("blocks.2.weight", "blocks.2.bias"))]


class Adapted(Classifier):
    def __init__(self, down):
        super().__init__()
        self.down, self.up = nn.Parameter(down), nn.Parameter(torch.zeros(2, 8))

    def forward(self, x):
        return super().forward(x + x @ self.down @ self.up)


def test_an_adapter_with_one_half_at_zero_is_no_fault():
    assert found(Adapted(torch.randn(8, 2))) == []


def test_an_adapter_with_both_halves_at_zero_never_starts():
    assert found(Adapted(torch.zeros(8, 2))) == [("zero-gradient", ("down", "up"))]


def test_a_bias_before_batch_norm_is_no_fault():
    model = Classifier()
    model.encoder.insert(1, nn.BatchNorm1d(16))
    assert watch(GradGuard(), model, steps=120).findings == []


def test_a_bias_that_a_difference_cancels_exactly_is_no_fault():
    class Model(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x)) - self.head(self.encoder(-x))

    model = Model()
    assert found(model) == []
    assert not model.head.bias.grad.any()


@pytest.mark.parametrize("steps", [150, 250], ids=["ends with a window", "ends within one"])
def test_a_margin_loss_that_every_sample_satisfies_is_no_fault(steps):
    class Model(Classifier):
        def loss(self, batch):
            return torch.relu(super().loss(batch) - 0.9)

    model = Model()
    assert found(model, steps=steps) == []
    assert not model.head.weight.grad.any()


class HardestSample(Classifier):
    margin = 3.0

    def loss(self, batch):
        each = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return torch.relu(each - self.margin * (self.global_step > 2 or self.margin > 3)).max() + 1


def test_so_is_one_beside_another_term():
    model = HardestSample()
    assert not alerts(watch(MissingGradients(patience=10), model, steps=45))
    assert not model.head.weight.grad.any()


def test_a_margin_that_is_met_from_the_start_is_named_as_such():
    model = HardestSample()
    model.margin = 9.0
    assert "meets this margin" in only(alerts(watch(MissingGradients(patience=10), model, steps=12))).label


def test_a_throwaway_model_on_the_meta_device_is_no_fault():
    class Model(Classifier):
        def loss(self, batch):
            with torch.device("meta"):
                nn.Linear(8, 2)(torch.randn(4, 8)).sum().backward()
            return super().loss(batch) + 0.5  # the constant has a step traced

    assert watch(GradGuard(), Model(), steps=12).findings == []


def test_frozen_parameters_are_no_fault():
    model = Classifier()
    model.encoder.requires_grad_(False)
    assert found(model) == []


def test_an_ema_teacher_outside_the_optimizer_is_quiet():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.head)

        def on_train_batch_end(self, *_):
            with torch.no_grad():
                for a, b in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
                    a.lerp_(b, 0.01)

        def configure_optimizers(self):
            return torch.optim.Adam([*self.encoder.parameters(), *self.head.parameters()], lr=1e-2)

    assert watch(GradGuard(), Model(), steps=130).findings == []


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_delayed_start_of_the_whole_model_resolves():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return None if self.global_step < 70 else self.loss(batch)

    assert only(watch(GradGuard(), Model(), steps=150).findings).resolved_step


def test_direct_backward_with_a_wrapped_optimizer_finds_a_cut():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            nn.functional.cross_entropy(self.head(self.encoder(batch[0]).detach()), batch[1]).backward()
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert only(alerts(watch(GradGuard(), Model(), steps=70))).subjects == ENCODER


def test_a_check_that_cannot_see_enough_does_not_pass(capsys):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return None if self.global_step > 2 else self.loss(batch)

    fit(Model(), MissingGradients(), steps=100)
    assert "MissingGradients  passed" not in capsys.readouterr().err


def test_a_detached_term_that_is_added_after_a_warm_up_is_found():
    class Model(Classifier):
        def loss(self, batch):
            penalty = self.head.weight.square().sum().item() if self.global_step >= 30 else 0.0
            return super().loss(batch) + penalty

    assert only(alerts(watch(MissingGradients(), Model(), steps=150))).code == "detached-loss-term"


@pytest.mark.parametrize(
    "total",
    [lambda loss, weight: loss + weight.round().abs().mean(), lambda loss, weight: (loss + weight.data.norm()).log()],
    ids=["rounded", "under a logarithm"],
)
def test_the_graph_gives_away_a_term_that_teaches_nothing(total):
    class Model(Classifier):
        def loss(self, batch):
            return total(super().loss(batch), self.head.weight)

    assert found(Model(), steps=5) == [("detached-loss-term", ("head.weight",))]


def test_a_sign_that_no_trace_may_settle_is_no_all_clear(capsys):
    class Model(Classifier):
        def loss(self, batch):
            return super().loss(batch) + self.head.weight.square().sum().item()

    fit(Model(), GradGuard(trace=False))
    assert "skipped (the graph shows a sign of a loss term without a gradient" in capsys.readouterr().err


def test_a_gradient_that_is_now_zero_and_now_noise_is_one_finding():
    class Model(Classifier):
        def forward(self, x):
            scale = 1.0 if self.global_step % 10 == 5 else 0.0
            return self.head(torch.sigmoid(self.encoder(x) - 40) * scale + x.repeat(1, 2))

    finding = only(alerts(watch(MissingGradients(), Model(), steps=70)))
    assert (finding.code, finding.subjects) == ("zero-gradient", ENCODER)


@pytest.mark.parametrize(("switched", "severity"), [(True, "info"), (False, "warning")])
def test_a_term_that_the_epoch_switches_on_later_is_only_noted(switched, severity):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.critic = nn.Linear(8, 1)

        def loss(self, batch):
            term = self.critic(batch[0]).square().mean()
            if switched:
                weight = float(self.current_epoch >= 5)
                return super().loss(batch) + weight * term
            return super().loss(batch) + self.global_step // 1000 * term

    assert only(watch(MissingGradients(patience=10), Model(), steps=20).findings).severity == severity
