import copy

import pytest
import torch
from kit import ENCODER, Classifier, alerts, only, watch
from torch import nn

from lightning_gradguard import GradGuard, explain

BATCH = torch.linspace(-1, 1, 128).view(16, 8), torch.arange(16) % 3


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


class Dead(Classifier):
    def forward(self, x):
        return self.head(torch.relu(self.encoder(x) - 2))


class Penalised(Classifier):
    def loss(self, batch):
        return super().loss(batch) + self.encoder(batch[0]).detach().square().mean()


@pytest.mark.parametrize("kind", [Cut, Dead, Penalised])
def test_the_finding_is_that_of_a_trainer(kind):
    module = kind()
    plain, trained = only(explain(module, lambda: module.loss(BATCH))), only(alerts(watch(GradGuard(), module)))
    for field in ("code", "severity", "message", "subjects", "location", "label"):
        assert getattr(plain, field) == getattr(trained, field)


@pytest.mark.parametrize("fails", [False, True])
def test_gradients_buffers_and_generators_are_left_as_found(fails):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    x = torch.randn(16, 8, requires_grad=True)
    kept = model[0].weight.grad = torch.ones(8, 8)
    state, generator = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()

    def closure():
        loss = model(x).square().mean()
        if fails:
            raise KeyError("mine")
        return loss

    if fails:
        with pytest.raises(KeyError, match="mine"):
            explain(model, closure)
    else:
        assert not explain(model, closure)
    assert model[0].weight.grad is kept
    assert torch.equal(kept, torch.ones(8, 8))
    assert [tensor.grad for tensor in (x, *list(model.parameters())[1:])] == [None] * 6
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_buffer_that_the_step_rebinds_is_put_back():
    model = nn.Linear(8, 1)
    model.register_buffer("average", torch.zeros(8))

    def closure():
        model.average = model.average + 1
        return model(BATCH[0]).sum()

    explain(model, closure)
    assert not model.average.any()


def test_a_buffer_that_repeats_its_elements_is_no_obstacle():
    model = nn.Linear(8, 1)
    model.register_buffer("positions", torch.arange(8.0).expand(2, 8))
    assert explain(model, lambda: model(model.positions).sum()) == []


def test_it_can_run_between_a_forward_and_its_backward():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    loss = model(BATCH[0]).square().mean()
    explain(model, lambda: model(BATCH[0]).square().mean())
    loss.backward()
    assert model[0].weight.grad.any()


def test_a_lazy_model_is_judged_as_it_is_after_its_first_call():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(1))
    finding = only(explain(model, lambda: model[1](model[0](BATCH[0]).detach()).square().mean()))
    assert finding.subjects == ("0.weight", "0.bias")
    assert "detach" in finding.location.source
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_lazy_layer_that_is_built_or_copied_in_the_step_does_not_end_the_trace():
    module = Cut()

    def closure():
        copy.deepcopy(nn.LazyLinear(4))
        return module.loss(BATCH)

    assert "detach" in only(explain(module, closure)).location.source


def test_frozen_and_ignored_parameters_are_left_out():
    module = Cut()
    assert only(explain(module, lambda: module.loss(BATCH))).subjects == ENCODER
    assert not explain(module, lambda: module.loss(BATCH), ignore="encoder")
    module.encoder.requires_grad_(False)
    assert not explain(module, lambda: module.loss(BATCH))


def test_a_wholly_frozen_model_is_no_all_clear():
    module = Classifier().requires_grad_(False)
    assert "frozen" in only(explain(module, lambda: module.loss(BATCH))).message


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    module = Classifier()
    with mode():
        assert not explain(module, lambda: module.loss(BATCH))


def test_a_compiled_model_gives_its_plain_names():
    module = Cut()
    compiled = torch.compile(module, backend="eager")
    assert only(explain(compiled, lambda: compiled(BATCH[0]).square().mean())).subjects == ENCODER


@pytest.mark.parametrize(
    ("model", "closure", "complaint"),
    [
        (len, lambda: torch.zeros(()), "`model`"),
        (nn.Linear(1, 1), torch.zeros(()), "function"),
        (nn.Linear(1, 1), lambda: None, "NoneType"),
        (nn.Linear(1, 1), lambda: torch.zeros(3), r"shape \[3\]"),
    ],
)
def test_bad_arguments_are_named(model, closure, complaint):
    with pytest.raises(TypeError, match=complaint):
        explain(model, closure)
