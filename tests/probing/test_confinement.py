"""What a probe that nobody asked for runs, and what it leaves alone."""

import collections
import ctypes
import dataclasses
import enum
import functools
import itertools
import logging
import math
import queue
import random
import signal
import statistics
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats
import torch
from kit import CAN_SCRIPT
from probing.subjects import Apply, Cube, function_with
from scipy.spatial.transform import Rotation
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_gradguard.probing.api import investigate, probe
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.shared_classes import added_to_torch

TABLE = {"sine": torch.sin}
NODES = np.array([0.25, 0.75])
HISTORY = []
CALLS = 0
Pair = collections.namedtuple("Pair", "first second")


class Curve(enum.Enum):
    SINE = "sine"


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    scale: float = 1.0


class Helper:
    scale = 1.0

    @classmethod
    def sine(cls, x):
        return cls().twice(x) / 2

    def twice(self, x):
        return 2 * self.one * x.sin()

    @property
    def one(self):
        return self.scale


@functools.lru_cache
def cached_one(size):
    return torch.ones(size)


def unasked(target, *args, **limits):
    args = args or (torch.linspace(-1, 1, 24).view(6, 4).requires_grad_(),)
    return investigate(Call(target, args, {}), Budget(**limits), asked=False)


def through_numpy(function):
    return lambda x: torch.from_numpy(function(x.detach().numpy()))


def imported_late(x):
    import numpy
    from torch import sin

    return sin(x) * numpy.ones(3).mean()


def counted(x):
    global CALLS
    CALLS += 1
    HISTORY.append(len(x))
    Helper.calls = getattr(Helper, "calls", 0) + 1
    return x.sin()


def talkative(x):
    print("sine")
    LOGGER.error("sine")
    warnings.warn("sine", stacklevel=1)
    return x.sin()


def annotated(x):
    with torch.profiler.record_function("sine"), sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", enabled=False):
        return x.sin()


def plain_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


LOGGER = logging.getLogger("confined")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    SCRIPTED = {"scripted": torch.jit.script(plain_sine)} if CAN_SCRIPT else {}

SINES = {
    "numpy": through_numpy(lambda x: np.sin(np.asarray(x).copy()) * NODES.sum()),
    "scipy": through_numpy(lambda x: x * scipy.special.sinc(x / math.pi) * 2 * scipy.stats.norm.cdf(0)),
    "global table": lambda x: TABLE[Curve.SINE.value](x),
    "getattr": lambda x: getattr(torch, "".join(["s", "in"]))(x),
    "helper class": Helper.sine,
    "records": lambda x: Pair(x.sin(), None).first * dataclasses.replace(Settings(2.0), scale=1.0).scale,
    "cache": lambda x: x.sin() * cached_one(4),
    "late import": imported_late,
    "local list": lambda x: torch.stack(list(map(torch.sin, itertools.chain(x)))),
    "counters": counted,
    "messages": talkative,
    "contexts": annotated,
    "no_grad": torch.no_grad()(plain_sine),
    "compiled": torch.compile(plain_sine, backend=lambda *_: pytest.fail("it was compiled")),
    **SCRIPTED,
    "aten": lambda x: torch.ops.aten.sin.default(x),
    "vmap": torch.vmap(plain_sine),
    "einsum": lambda x: torch.einsum("ij->ij", F.pad(x, (0, 0)).sin()) * torch.finfo(x.dtype).bits / 64,
    "device": lambda x: x.sin().to("cpu") + torch.zeros(4, device=x.device) * torch.cuda.is_available(),
}


@pytest.mark.parametrize("sine", SINES)
@pytest.mark.parametrize(("sign", "verdict"), [(1, "passed"), (-1, "failed")])
def test_a_function_is_judged_however_it_is_written(sine, sign, verdict, capsys, recwarn, caplog):
    layer = Apply(function_with(SINES[sine], lambda x, grad: sign * grad * x.cos()).apply)
    judgement = unasked(layer)
    assert (judgement.verdict, judgement.function) == (verdict, "Custom" * (sign < 0)), judgement.reason
    assert (CALLS, HISTORY, hasattr(Helper, "calls"), cached_one.cache_info().misses) == (0, [], False, 0)
    assert (capsys.readouterr().out, list(recwarn), caplog.records) == ("", [], [])


def test_decorators_and_a_separate_context_are_followed():
    class Decorated(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            HISTORY.append(x)
            return 2 * x

        @staticmethod
        @once_differentiable
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            HISTORY.append(grad)
            return 3 * grad

    class Separate(torch.autograd.Function):
        forward = staticmethod(lambda x, scale=2: scale * x)
        setup_context = staticmethod(lambda ctx, inputs, output: HISTORY.append(ctx))
        backward = staticmethod(lambda ctx, grad: (3 * grad, None))

    for function in (Decorated, Separate):
        judgement = unasked(nn.Sequential(Apply(function.apply)))
        assert (judgement.verdict, judgement.function, judgement.module) == ("failed", function.__name__, "0")
    assert HISTORY == []


def test_an_operator_runs_copies_of_its_functions():
    @torch.library.custom_op("gradguard_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        HISTORY.append("forward")
        return scale * x + torch.rand(())

    noisy.register_autograd(lambda ctx, grad: HISTORY.append("backward") or (3 * grad, None))
    before = process_state()
    for call in (noisy, lambda x: torch.ops.gradguard_tests.noisy(x, scale=2.5)):
        assert unasked(Apply(call)).function == "gradguard_tests_noisy"
    assert (HISTORY, process_state()) == ([], before)


EFFECTS = {
    "`io.open`": lambda path: open(path, "w").close(),
    "`pathlib": lambda path: path.touch(),
    "`numpy.save`": lambda path: np.save(str(path), np.ones(1)),
    "`tofile`": lambda path: np.ones(1).tofile("file"),
    "`torch.serialization.save`": lambda path: torch.save(1, "file"),
    "`torch.random.manual_seed`": lambda path: torch.manual_seed(1),
    "`numpy.random": lambda path: np.random.seed(1),
    "`Rotation`": lambda path: Rotation.random(),
    "`rvs`": lambda path: scipy.stats.beta(8, 2).rvs(),
    "`NormalDist`": lambda path: statistics.NormalDist().samples(1),
    "`logm`": lambda path: scipy.linalg.logm(np.eye(4) + np.tri(4)),
    "`scipy.sparse._construct.random`": lambda path: scipy.sparse.random(4, 4, 0.5),
    "`bootstrap`": lambda path: scipy.stats.bootstrap(([1, 2, 3],), np.mean),
    "`torch.set_default_dtype`": lambda path: torch.set_default_dtype(torch.float16),
    "`threading.Thread`": lambda path: threading.Thread(target=print).start(),
    "`queue.Queue`": lambda path: queue.Queue().get(),
    "`time.sleep`": lambda path: time.sleep(1),
    "`ctypes": lambda path: ctypes.memmove(0, 0, 0),
    "`count`": lambda path, count=itertools.count(): next(count),  # noqa: B008
    "`generator`": lambda path, numbers=(n for n in range(9)): next(numbers),
}


@pytest.mark.parametrize("named", EFFECTS)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_copy_is_stopped_before_an_effect_even_if_it_catches_that(named, where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    effect, path = EFFECTS[named], tmp_path / "file"

    def attempt(now, value):
        try:
            if now == where:
                effect(path)
        except Exception:
            return value
        return value

    before = process_state()
    judgement = unasked(function_with(lambda x: attempt("forward", 1 * x), lambda x, g: attempt("backward", g)).apply)
    assert judgement.impure, judgement.reason
    assert named.strip("`").rpartition(".")[2] in judgement.reason or "Path" in judgement.reason
    assert (list(tmp_path.iterdir()), process_state()) == ([], before)


def test_an_effect_that_is_not_reached_does_not_count():
    layer = Apply(lambda x, file: x.sin() if len(x) else file.write(input()), sys.stderr)
    layer.worker, layer.rows = threading.Thread(), [0] * 1_000_000
    assert unasked(layer).verdict == "passed"


def test_copying_runs_no_code_of_the_users_on_the_real_objects():
    class Registering(type):
        def __init__(cls, *args):
            HISTORY.append("metaclass")

    class Touchy(dict, metaclass=Registering):
        def __init_subclass__(cls):
            HISTORY.append("subclass")

        def __getattribute__(self, name):
            HISTORY.append(name)
            return super().__getattribute__(name)

        def __iter__(self):
            HISTORY.append("iter")

        def __del__(self):
            HISTORY.append("del")

    class Derived(Touchy):
        pass

    layer = Apply(lambda x, table: x * table["scale"], Derived(scale=2))
    HISTORY.clear()
    assert (unasked(layer).verdict, HISTORY) == ("passed", [])
    del layer, Touchy.__del__
    HISTORY.clear()


def note(*args):
    HISTORY.append(1)
    return 1


class Called(enum.Enum):
    ONE = 1
    __call__ = note


class Bank(enum.Enum):
    ROWS = []  # noqa: RUF012


def count_on_linear(x):
    nn.Linear.uses += 1
    return x


@pytest.mark.parametrize(
    ("patch", "forward"),
    [
        ((torch.Tensor, "warm", note), lambda x: x * x.warm()),
        ((torch.Tensor, "warm", property(note)), lambda x: x * x.warm),
        ((torch.Tensor, "__invert__", note), lambda x: x * ~x),
        ((nn.Tanh, "forward", note), lambda x: x * nn.Tanh()(x)),
        ((nn.Linear, "uses", 0), count_on_linear),
        ((nn.Module, "seen", HISTORY), lambda x: nn.Tanh().seen.append(1) or x),
        (None, lambda x: x * Called.ONE()),
        (None, lambda x: Bank.ROWS.value.append(1) or x),
    ],
)
def test_a_copy_is_stopped_before_the_users_part_of_a_shared_class(patch, forward, monkeypatch):
    if patch:
        monkeypatch.setattr(*patch, raising=False)
    judgement = unasked(Apply(forward))
    assert judgement.impure, judgement.reason
    assert (HISTORY, Bank.ROWS.value, getattr(nn.Linear, "uses", 0)) == ([], [], 0)


def test_an_addition_to_torch_that_is_not_used_does_not_count(monkeypatch):
    assert added_to_torch().keys() <= {"smart_apply"}  # which transformers adds, once a model of it is built
    monkeypatch.setattr(torch.Tensor, "warm", note, raising=False)
    assert unasked(nn.Sequential(nn.Linear(4, 4), Apply(plain_sine))).verdict == "passed"


@pytest.mark.parametrize("native", [int, float, str])
def test_a_subclass_of_a_constant_is_copied_with_its_methods(native):
    value = type("Schedule", (native,), {"now": note})(2)
    judgement = unasked(Apply(lambda x, value: x * value.now() * float(value), value))
    assert (judgement.verdict, HISTORY) == ("passed", [])


def test_the_modes_and_hooks_around_a_probe_see_nothing_of_it_and_stay():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    layer, x, seen, saved = nn.Linear(4, 4), torch.ones(6, 4), [], []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(1) or tensor, lambda tensor: tensor)
    with FlopCounterMode(display=False) as flops, hooks, Noting():
        assert unasked(layer, x).verdict == "passed"
        assert (flops.get_total_flops(), seen, saved) == (0, [], [])
        layer(x)
        assert all([flops.get_total_flops(), seen, saved])


def test_a_global_hook_on_modules_sees_no_copy():
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        assert unasked(nn.Sequential(nn.Linear(4, 4), Apply(torch.sin))).verdict == "passed"
    assert calls == []


def process_state():
    return (
        random.getstate(),
        repr(np.random.get_state(legacy=False)),
        torch.get_rng_state().tolist(),
        list(warnings.filters),
        torch.backends.cudnn.enabled,
        torch.get_default_dtype(),
        torch._dynamo.eval_frame._stance,
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
    )


def noisy(x):
    noise = torch.rand(4) + torch.randn_like(x) + torch.randint(3, (4,)) + torch.randperm(4) + torch.rand_like(x)
    noise = noise + torch.multinomial(torch.ones(4), 1) + torch.distributions.Beta(1.0, 2.0).sample((4,))
    x = checkpoint(F.dropout, x + noise, use_reentrant=False) + F.rrelu(x, training=True) + F.gumbel_softmax(x)
    return x * (random.random() + np.random.rand() + np.random.default_rng(0).random())


@pytest.mark.parametrize("run", [unasked, lambda layer: probe(layer, torch.ones(6, 4))])
def test_pure_code_changes_nothing_of_the_process_even_for_a_moment(run):
    layer = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), Apply(noisy), nn.Softmax(), nn.GRU(4, 2, 2, dropout=0.5))
    run(layer)  # what torch imports late adds warning filters
    states = []

    def look(frame, event, _):
        if frame.f_code.co_name == "forward":
            with torch._C._DisableTorchDispatch():
                states.append(process_state())

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        before, tracer = process_state(), sys.gettrace()
        sys.settrace(look)
        try:
            assert run(layer).verdict == "passed"
        finally:
            sys.settrace(tracer)
        assert states
        assert all(state == before for state in [*states, process_state()])
    assert shown == []


def test_probes_of_impure_code_in_several_threads_leave_the_process_as_it_was():
    def slow(x):
        time.sleep(0.002)
        torch.manual_seed(random.randrange(9))
        return x * np.random.rand() * torch.rand(())

    verdicts, x = [], torch.ones(3)
    probe(slow, x)
    before = process_state()
    threads = [
        threading.Thread(target=lambda target=target: verdicts.extend(probe(target, x).verdict for _ in range(3)))
        for target in (slow, slow, torch.sin, nn.Dropout(0.1))
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert (verdicts, process_state()) == (["passed"] * 12, before)


def test_a_signals_handler_runs_after_the_probe():
    def signalling(x):
        signal.raise_signal(signal.SIGUSR1)
        return Cube.apply(x, 1)

    seen = set()
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.add((torch.ones(1).dtype, torch.initial_seed())))
    try:
        assert probe(signalling, torch.ones(3)).verdict == "passed"
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == {(torch.float32, torch.initial_seed())}


@pytest.mark.parametrize(
    "huge",
    [
        lambda x: x.sum() * torch.ones(10**7, 10**7),
        lambda x: x.repeat(10**7, 10**6),
        lambda x: x[0, :1].expand(10**7, 1) - x[0, :1].expand(1, 10**7),
        lambda x: x[:1].expand(10**7, 4) @ x[:1].expand(10**7, 4).T,
    ],
)
def test_an_operator_is_refused_before_it_takes_too_much_memory(huge):
    assert "more memory" in unasked(huge, max_elements=1000).reason


def test_tensors_in_globals_count_before_they_are_copied(monkeypatch):
    monkeypatch.setitem(TABLE, "images", [torch.zeros(()).expand(10**6, 10**6)])
    assert "`max_elements=1000`" in unasked(Apply(lambda x: x * len(TABLE)), max_elements=1000).reason


def test_a_shared_tensor_is_saved_once_however_often_it_is_written():
    class Banked(nn.Module):
        bank = torch.zeros(2000, dtype=torch.float64)

        def forward(self, x):
            time.sleep(0)
            for row in range(100):
                self.bank[row] = 1
            return x.sin()

    judgement = investigate(Call(Banked(), (torch.ones(3, requires_grad=True),), {}), Budget(max_elements=3000))
    assert (judgement.verdict, Banked.bank.any()) == ("passed", False)
