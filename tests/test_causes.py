"""A symptom is a note on a finding only if that lies in its way."""

import pytest
import torch
import yaml
from kit import Classifier, alerts, loader, marked_line, only, watch
from torch import nn

from lightning_gradguard import GradGuard, explain
from lightning_gradguard.engine.advice import as_shown
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.locate import locate_function


class Branched(Classifier):
    def __init__(self):
        super().__init__()
        self.side, self.faint = nn.Linear(8, 16), nn.Linear(8, 16)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("side", [lambda layer, x: layer(x).detach(), lambda layer, x: layer(x) * 0])
def test_a_fault_in_a_side_branch_does_not_explain_a_flat_loss(side):
    class Model(Branched):
        def forward(self, x):
            return self.head(self.encoder(x) + self.faint(x) + side(self.side, x))

    noise = loader(torch.randn(9600, 8), torch.randint(3, (9600,)), batch_size=64)
    first, second = alerts(watch(GradGuard(gradcheck=False), Model(), data=noise, steps=150))
    assert (first.subjects, second.code) == (("side.weight", "side.bias"), "constant-loss")
    assert "as a result" not in str(first)


def test_a_fault_across_the_only_way_does():
    class Model(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x) * 0)

    assert "[constant-loss]" in str(only(alerts(watch(GradGuard(gradcheck=False), Model(), steps=150))))


def test_a_zero_gradient_in_one_branch_does_not_explain_a_small_one_in_another():
    class Model(Branched):
        def forward(self, x):
            return self.head(self.encoder(x) + self.side(x) * 0 + self.faint(x) * 1e-9)

    found = alerts(watch(GradGuard(gradcheck=False), Model(), steps=90))
    assert [(each.code, each.subjects[0]) for each in found] == [
        ("zero-gradient", "side.weight"),
        ("vanishing-gradient", "faint.weight"),
    ]


class Joined(Branched):
    """The output reads one token, so `side` matters only through the layer that mixes the two."""

    def __init__(self, cut):
        super().__init__()
        self.cut = cut

    def forward(self, x):
        tokens = torch.stack([self.encoder(x), self.side(x)], 1)
        return self.head(tokens[:, 0] + self.cut(self, tokens.mean(1), x))


def in_no_grad(model, mixed, x):
    with torch.no_grad():
        return model.faint(mixed[:, :8])


@pytest.mark.parametrize("cut", [in_no_grad, lambda model, mixed, x: model.faint(mixed[:, :8]).detach()])
def test_a_cut_explains_the_zero_gradient_of_what_only_its_way_would_use(cut):
    finding = only(alerts(watch(GradGuard(gradcheck=False), Joined(cut), steps=90)))
    assert (finding.code, finding.subjects) == ("no-gradient", ("faint.weight", "faint.bias"))
    assert "as a result, the gradient of 2 parameters of `side` is zero" in str(finding)


def test_a_cut_on_another_way_does_not():
    model = Joined(lambda model, mixed, x: model.faint(x).detach())
    found = alerts(watch(GradGuard(gradcheck=False), model, steps=90))
    assert [(each.code, each.subjects[0]) for each in found] == [
        ("no-gradient", "faint.weight"),
        ("zero-gradient", "side.weight"),
    ]


@pytest.mark.parametrize("label", ["multiplied by zero", "probably the cause: a hook zeroes it"])
def test_the_line_that_calls_a_library_is_as_certain_as_the_line_inside_it(label):
    inside, own = locate_function(yaml.safe_load), locate_function(in_no_grad)
    symptom = Symptom(code="zero-gradient", severity="warning", message="", location=inside, call=own, label=label)
    shown = as_shown(symptom)
    assert (shown.location, "probably" in shown.label) == (own, "probably" in label)


def test_weight_norm_of_zeros_gets_advice_on_its_weights():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))
    layer.parametrizations.weight.original1.data.zero_()
    assert "with zeros" in explain(layer, lambda: layer(torch.randn(3, 4)).sum())[0].hint


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.ignored = nn.Linear(8, 8)  # gradguard: ignore
        self.second = nn.Linear(8, 8)  # here
        self.third = nn.Linear(8, 8)  # too


def test_the_unused_layers_of_one_module_are_one_finding():
    model = nn.ModuleDict({"encoder": Stages(), "spare": nn.Linear(8, 8)})
    stages, spare = explain(model, lambda: model.encoder.first(torch.randn(4, 8)).square().mean())
    assert {name.split(".")[1] for name in stages.subjects} == {"second", "third"}
    assert stages.location.line == marked_line(Stages)
    assert only(stages.notes).endswith(f":{marked_line(Stages, '# too')}")
    assert spare.subjects == ("spare.weight", "spare.bias")


def test_a_module_that_is_assigned_again_is_blamed_there():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.kept = [self.encoder]

        def restore(self):
            self.encoder = nn.Linear(8, 16)  # here

    model = Model()
    model.restore()
    finding = only(explain(model, lambda: model.head(model.kept[0](torch.randn(4, 8))).sum()))
    assert finding.location.line == marked_line(Model)
    assert "the old one" in finding.hint
