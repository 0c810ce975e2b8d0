"""Whatever state a healthy model keeps, and wherever, a default guard leaves it as it would be without one."""

import functools
import itertools
import queue
import random
import threading
import types

import lightning as L
import numpy as np
import pytest
import torch
from kit import Classifier, fingerprint, fit
from torch import nn

from lightning_gradguard import GradGuard

CALLS = 0
SHARED = {}


def global_counter():
    def advance():
        global CALLS
        CALLS += 1
        return CALLS

    return advance


def class_counter():
    class Counter:
        calls = 0

        def advance(self):
            type(self).calls += 1
            return Counter.calls

    return Counter().advance


def closure_counter():
    calls = 0

    def advance():
        nonlocal calls
        calls += 1
        return calls

    return advance


def module_attribute():
    module = types.ModuleType("settings")
    module.calls = 0
    return lambda: setattr(module, "calls", module.calls + 1) or module.calls


def global_cache():
    return lambda: SHARED.setdefault(len(SHARED), len(SHARED))


def default_argument():
    return lambda seen=[]: seen.append(0) or len(seen)


def function_cache():
    misses = []
    cached = functools.cache(lambda key: misses.append(key))
    return lambda: cached(len(misses)) or cached.cache_info().currsize


def background_thread():
    requests, answers = queue.Queue(), queue.Queue()

    def serve():
        for number in itertools.count():
            try:
                requests.get(timeout=20)
            except queue.Empty:
                return
            answers.put(number + np.random.rand())

    threading.Thread(target=serve, daemon=True).start()
    return lambda: requests.put(None) or answers.get()


def inner_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return lambda: optimizer.step() or scheduler.step() or scheduler.get_last_lr()[0]


SOURCES = [
    *(global_counter, class_counter, closure_counter, module_attribute, global_cache, default_argument),
    *(function_cache, background_thread, inner_scheduler),
    lambda: itertools.count().__next__,
    lambda: functools.partial(next, (number for number in itertools.count())),
    lambda: functools.partial(next, itertools.cycle([1, 2, 3, 5, 8])),
    lambda: list(range(999)).pop,
    lambda: random.random,
    lambda: random.Random(0).random,
    lambda: np.random.rand,
    lambda: np.random.default_rng(0).random,
    lambda: functools.partial(torch.rand, ()),
    lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
    lambda: torch.quasirandom.SobolEngine(1).draw,
    lambda: functools.partial(torch.zeros(()).add_, 1),
    lambda: lambda total=np.zeros(1): np.add(total, 1, out=total)[0],  # noqa: B008
    lambda: lambda total=torch.zeros(1): total.numpy().__iadd__(1)[0],  # noqa: B008
]


def gain(source):
    return 1 + 0.05 * np.sin(float(source()))


def on_the_instance(source):
    class Layer(nn.Module):
        def forward(self, x):
            self.last = x.detach().mean()
            return x * gain(self.source)

    layer = Layer()
    layer.source = source
    return layer


def on_the_class(source):
    class Layer(nn.Module):
        sources = (source,)

        def forward(self, x):
            return x * gain(*self.sources)

    return Layer()


def in_a_function(source, where):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.gain = gain(source) if where == "forward" else 1
            return x * ctx.gain

        @staticmethod
        def backward(ctx, grad):
            if where == "backward":
                source()
            return grad * ctx.gain

    class Layer(nn.Module):
        def forward(self, x):
            return Scale.apply(x)

    return Layer()


def in_a_hook(source):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: output * gain(source))
    return layer


PLACES = [
    on_the_instance,
    on_the_class,
    functools.partial(in_a_function, where="forward"),
    functools.partial(in_a_function, where="backward"),
    in_a_hook,
]


def outcome(seed, *callbacks):
    """Every source is first in one seed, where a probe is sure to reach it, and is joined by random others."""
    global CALLS
    CALLS = 0
    SHARED.clear()
    chance = random.Random(seed)
    L.seed_everything(seed, verbose=False)
    sources = [make() for make in (SOURCES[seed], *chance.sample(SOURCES, 2))]
    model = Classifier()
    model.encoder.extend([chance.choice(PLACES)(source) for source in sources])
    trainer = fit(model, *callbacks, steps=4)
    return fingerprint(trainer), [float(source()) for source in sources]


@pytest.mark.parametrize("seed", range(len(SOURCES)))
def test_weights_and_state_are_the_same_with_and_without_the_guard(seed):
    guard = GradGuard()
    assert outcome(seed, guard) == outcome(seed)
    assert guard.probes
    assert [finding for finding in guard.findings if finding.severity != "info"] == []
