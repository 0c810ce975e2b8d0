import copy
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from probing.subjects import Apply, Cube
from torch import nn

from lightning_gradguard.probing.api import probe

GLOBAL_NORM = nn.BatchNorm1d(4).double()
GLOBAL_COUNT = torch.zeros((), dtype=torch.int64)


class Awkward(nn.Module):
    """Keeps state in every way that defeats `deepcopy` or `functional_call`."""

    def __init__(self, journal, factor):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Apply(Cube.apply, factor))
        self.plain = torch.ones(4)
        self.cached = self.layers[0].weight * 2
        self.lock = threading.Lock()
        self.journal = journal
        self.generator = torch.Generator().manual_seed(1)
        self.numpy_generator = np.random.default_rng(1)
        self.history = {"calls": []}
        self.count = 0
        self.bump = lambda: setattr(self, "count", self.count + 1)
        self.alias = weakref.proxy(self.layers[1])

    def forward(self, x):
        self.bump()
        self.history["calls"].append(len(x))
        self.plain += 1
        GLOBAL_COUNT.add_(1)
        with self.lock:
            print("called", file=self.journal)
        noise = torch.rand(4, generator=self.generator) + self.numpy_generator.random()
        return self.alias(self.layers(x.mul_(2))) * self.plain * noise * (random.random() + np.random.rand())


def generator_states():
    return random.getstate(), repr(np.random.get_state(legacy=False)), torch.get_rng_state().tolist()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "passed"), (2, "failed")])
def test_a_probe_leaves_no_trace(tmp_path, factor, verdict):
    hook_calls = []
    forward = vars(Cube)["forward"]
    x = torch.randn(8, 4, requires_grad=True)
    with open(tmp_path / "journal", "w") as journal:
        module = Awkward(journal, factor)
        module.layers[0].register_forward_hook(lambda *_: hook_calls.append("forward"))
        module.layers[0].weight.register_hook(lambda _: hook_calls.append("gradient"))
        module.layers[0].bias.grad = torch.ones(4)
        weights, values, states = copy.deepcopy(module.state_dict()), x.detach().clone(), generator_states()
        with module.lock:
            result = probe(module, x)

    assert result.verdict == verdict, result
    assert generator_states() == states
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(x, values)
    assert (x.grad, module.layers[0].weight.grad, module.layers[0].bias.grad.tolist()) == (None, None, [1] * 4)
    assert (module.count, module.history, module.plain.tolist(), GLOBAL_COUNT) == (0, {"calls": []}, [1] * 4, 0)
    assert torch.equal(module.generator.get_state(), torch.Generator().manual_seed(1).get_state())
    assert module.numpy_generator.random() == np.random.default_rng(1).random()
    assert (hook_calls, (tmp_path / "journal").read_text()) == ([], "")
    assert vars(Cube)["forward"] is forward


def test_modules_that_a_function_refers_to_are_checked_and_left_alone():
    enclosed = nn.Linear(4, 4)
    result = probe(lambda x: GLOBAL_NORM(enclosed(x)), torch.randn(8, 4))
    assert result.reason.startswith("the gradients of 5 tensors agree with finite differences")
    assert not GLOBAL_NORM.running_mean.any()


def test_generators_are_restored_when_the_target_raises():
    def draws_and_raises(x):
        raise ValueError(random.random() + np.random.rand() + torch.rand(()))

    x = torch.randn(3)
    states = generator_states()
    assert probe(draws_and_raises, x).verdict == "inconclusive"
    assert generator_states() == states


def test_a_collective_is_refused_even_if_the_forward_swallows_the_refusal():
    reduced = torch.zeros(1)

    class Synchronised(nn.Module):
        def forward(self, x):
            try:
                torch.distributed.all_reduce(reduced)
            except Exception:
                return x.sin()
            raise AssertionError("the collective ran")

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        result = probe(Synchronised(), torch.randn(3))
    finally:
        torch.distributed.destroy_process_group()
    assert result.verdict == "inconclusive"
    assert "communicates with other ranks" in result.reason
