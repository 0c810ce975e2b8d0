"""A healthy run meets no mode and no patch. A suspicion, right or wrong, costs one trace."""

import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, fit, loader, marked_line, only
from torch import nn
from torch.nn import functional as F
from tracing import test_terms
from tracing.planted import Net

from lightning_gradguard import GradGuard, MissingGradients


def traced_steps(kind, steps=260, **arguments):
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch cannot say whether a saved tensor is safe to read, so a loss at rest is traced")
    traced, clean = [], torch.overrides.has_torch_function

    class Looking(kind):
        def loss(self, batch):
            if torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack():
                traced.append(self.global_step)
            else:
                assert torch.overrides.has_torch_function is clean
            return super().loss(batch)

    guard = GradGuard()
    fit(Looking(), guard, steps=steps, **arguments)
    assert alerts(guard) == []
    return traced


class NoisyRegression(Classifier):
    """Comes to rest at its noise floor."""

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])


class ByHand(NoisyRegression):
    def loss(self, batch):
        return ((self(batch[0]) - batch[1]) ** 2).mean()


class Adapted(Classifier):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return super().forward(x + self.up(self.down(x)))


class Decayed(Classifier):
    def loss(self, batch):
        return super().loss(batch) + 1e-4 * self.head.weight.square().sum()


@pytest.mark.parametrize("kind", [Classifier, ManualClassifier, Adapted, Decayed])
@pytest.mark.parametrize("arguments", [{}, {"precision": "bf16-mixed"}], ids=str)
def test_a_healthy_run_is_never_traced(kind, arguments):
    assert traced_steps(kind, **arguments) == []


@pytest.mark.parametrize("kind", [NoisyRegression, ByHand])
def test_nor_is_a_loss_at_rest_that_is_seen_to_beat_chance(kind):
    x = torch.randn(960, 8)
    assert traced_steps(kind, steps=400, data=loader(x, x[:, :3] + 0.3 * torch.randn(960, 3), batch_size=32)) == []


def test_a_wrong_suspicion_is_traced_once():
    class Summed(Classifier):
        def loss(self, batch):
            return sum([super().loss(batch), super().loss(batch)])

    assert traced_steps(Summed, steps=450) == [1]


def test_nor_is_the_zero_that_a_total_starts_from_a_placeholder():
    class Totalled(Classifier):
        def loss(self, batch):
            total = 0.0
            for _ in range(2):
                total += super().loss(batch)
            return total

    assert traced_steps(Totalled) == [1]


def test_heads_that_take_turns_are_traced_once_each():
    class Turns(Classifier):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(16, 3)

        def forward(self, x):
            return (self.other if self.global_step // 40 % 2 else self.head)(self.encoder(x))

    assert len(traced_steps(Turns, steps=500)) == 2


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
@pytest.mark.parametrize("announced", [False, True])
def test_the_graph_of_a_direct_backward_is_read_too(backward, announced):
    if "handle_torch_function" not in backward.__code__.co_names:
        pytest.skip("in this torch no mode sees the call")

    class Detached(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            if announced:
                self.manual_backward(self.loss(batch))
            backward(self.loss(batch) + self.head.weight.norm().item())  # here
            self.optimizers().step()

    guard = GradGuard()
    fit(Detached(), guard, steps=5)
    assert only(alerts(guard)).location.line == marked_line(Detached)


@pytest.mark.parametrize("zero", [lambda: 0.0, lambda: torch.tensor(0.0), lambda: torch.zeros(())])
def test_a_term_that_takes_a_zeros_place_is_found_and_resolves_when_the_zero_is_back(zero):
    class Late(Classifier):
        def loss(self, batch):
            term = self.head.weight.norm().detach() if 150 <= self.global_step < 300 else zero()  # here
            return super().loss(batch) + term

    check = MissingGradients()
    fit(Late(), check, steps=480)
    finding = only(alerts(check))
    assert (finding.location.line, finding.step < 300 < finding.resolved_step) == (marked_line(Late), True)


def test_a_term_in_some_batches_only_does_not_resolve_between_them():
    class Sometimes(Classifier):
        def loss(self, batch):
            loss = super().loss(batch)
            return loss if self.global_step in range(5, 40) else loss + self.head.weight.norm().item()

    check = MissingGradients()
    fit(Sometimes(), check, steps=130)
    assert only(alerts(check)).resolved_step is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", test_terms.detached)
def test_every_kind_of_detached_term_shows_a_sign_in_the_graph(case):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head, self.net = nn.Identity(), nn.Identity(), Net()

        def loss(self, batch):
            return case(self.net, batch[0], batch[1])

    check = MissingGradients()
    fit(Model(), check, steps=3, data=loader(torch.randn(36, 6), torch.arange(36) % 3, batch_size=12))
    assert only(alerts(check)).location.line == marked_line(case)
