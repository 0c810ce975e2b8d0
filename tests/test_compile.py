"""Compiled models: nothing changes for a healthy one, and a broken one gets its line."""

import lightning as L
import pytest
import torch
from kit import ENCODER, Classifier, ManualClassifier, alerts, fingerprint, fit, marked_line, only
from torch._dynamo.utils import counters

from lightning_gradguard import GradCheck, GradGuard


class Backend:
    """Counts the graphs that it compiles, and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


def whole(model, backend):
    return torch.compile(model, backend=backend)


def part(model, backend):
    model.encoder = torch.compile(model.encoder, backend=backend)
    return model


def in_place(model, backend):
    model.encoder.compile(backend=backend)
    return model


def forward_only(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def helper(model, backend):
    model.encoder.squash = torch.compile(squash, backend=backend)
    return model


def squash(x):
    return x.tanh() * 2


class Encoder(torch.nn.Sequential):
    squash = staticmethod(squash)

    def forward(self, x):
        return self.squash(self[0](x))


class CutEncoder(Encoder):
    def forward(self, x):
        return self.squash(self[0](x)).detach()  # here


class NaNEncoder(Encoder):
    def forward(self, x):
        return (self.squash(self[0](x)) - 9).sqrt()  # here


def built(encoder=Encoder, kind=Classifier):
    model = kind()
    model.encoder = encoder(torch.nn.Linear(8, 16))
    return model


@pytest.fixture(autouse=True)
def no_compiled_code_left():
    yield
    torch.compiler.reset()


def train(how, kind, *callbacks):
    torch.compiler.reset()
    counters.clear()
    L.seed_everything(0, verbose=False)
    backend = Backend()
    trainer = fit(how(built(kind=kind), backend), *callbacks, steps=110)
    return fingerprint(trainer), backend.graphs, backend.calls, sum(counters["graph_break"].values())


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        (whole, Classifier),
        (part, Classifier),
        (in_place, Classifier),
        (forward_only, Classifier),
        (whole, ManualClassifier),
    ],
)
def test_a_healthy_run_has_the_same_graphs_and_bits_and_no_more_breaks(how, kind):
    guard = GradGuard()
    plain = train(how, kind)
    assert plain[2] >= 110
    guarded = train(how, kind, guard)
    assert guarded[:3] == plain[:3]
    assert guarded[3] <= plain[3]
    assert alerts(guard) == []


def test_a_compiled_helper_costs_at_most_one_more_compilation():
    guard = GradGuard()
    bits, graphs, calls, breaks = train(helper, Classifier)
    guarded = train(helper, Classifier, guard)
    assert (guarded[0], guarded[2], guarded[3]) == (bits, calls, breaks)
    assert guarded[1] <= graphs + 1
    assert alerts(guard) == []


@pytest.mark.parametrize("how", [whole, part, in_place, helper])
@pytest.mark.parametrize(("encoder", "code"), [(CutEncoder, "no-gradient"), (NaNEncoder, "non-finite")])
def test_a_broken_run_gets_its_line(how, encoder, code):
    guard = GradGuard()
    fit(how(built(encoder), "aot_eager"), guard, steps=70)
    finding = only(alerts(guard))
    assert (finding.code, finding.location.line) == (code, marked_line(encoder))
    assert set(finding.subjects) >= set(ENCODER)


def test_a_named_module_is_probed_in_one_uncompiled_batch():
    guard = GradGuard(gradcheck=GradCheck(modules="encoder"))
    _, graphs, calls, _ = train(whole, Classifier, guard)
    assert (graphs, calls) == (1, 109)
    assert only(guard.probes).verdict == "passed"


def test_training_under_inductor_is_bit_identical():
    def hashed(*callbacks):
        L.seed_everything(0, verbose=False)
        model = built()
        model.encoder = torch.compile(model.encoder, options={"compile_threads": 1})
        return fingerprint(fit(model, *callbacks))

    guard = GradGuard()
    plain = hashed()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert hashed(guard) == plain
    assert alerts(guard) == []
