"""Capturing arguments leaves no mark on a step, whatever else goes on in it."""

import copy
import cProfile
import pickle
import pstats
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from probing.subjects import Apply, Cube
from torch import nn

from lightning_gradguard.probing.capture import Capture
from lightning_gradguard.probing.mixing.outermost import outermost_calls
from lightning_gradguard.probing.watching import watching_functions

ROOMY = 10_000


def test_nothing_is_put_on_a_module_or_a_class():
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    before, slots = (pickle.dumps(net), dict(vars(Cube))), (sys.getprofile(), sys.gettrace())
    with Capture(net, ROOMY) as capture, watching_functions([Cube], lambda *_: None):
        assert (pickle.dumps(net), dict(vars(Cube))) == before
        copy.deepcopy(net)(torch.ones(2))
        assert capture.call is None
        net(torch.ones(2))
    assert (capture.call.target, (sys.getprofile(), sys.gettrace())) == (net, slots)


def test_the_arguments_are_those_after_the_users_hooks():
    layer = nn.Tanh()
    layer.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    with Capture(layer, ROOMY) as capture:
        layer(torch.zeros(1))
    assert capture.call.args[0].item() == 1


def test_a_function_is_seen_without_the_defaults_that_it_was_not_given():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale=2):
            return scale * x

    calls = []
    with watching_functions([Scaled], lambda call, _: calls.append((call.function, call.args[1:]))):
        Scaled.apply(torch.ones(1))
        Scaled.apply(torch.ones(1), 3)
    assert calls == [(Scaled, ()), (Scaled, (3,))]


def test_another_thread_is_not_watched():
    layer = nn.Tanh()
    with Capture(layer, ROOMY) as capture:
        thread = threading.Thread(target=layer, args=[torch.ones(1)])
        thread.start()
        thread.join()
    assert capture.call is None


@pytest.mark.skipif(sys.gettrace() is not None, reason="it needs a free slot")
def test_a_profiler_and_a_capture_both_see_the_call():
    layer, profile = nn.Tanh(), cProfile.Profile()
    with profile, Capture(layer, ROOMY) as capture:
        layer(torch.ones(1))
    assert capture.call is not None
    assert "forward" in [name for _, _, name in pstats.Stats(profile).stats]


def test_torchs_profiler_may_start_and_stop_in_a_watched_step():
    layer = nn.Tanh()
    with Capture(layer, ROOMY), torch.profiler.profile(with_stack=True) as profile:
        layer(torch.ones(1))
    assert "aten::tanh" in [event.name for event in profile.events()]
    assert sys.getprofile() is None


def test_a_debugger_and_a_capture_both_see_the_call():
    layer, tracer, seen = nn.Tanh(), sys.gettrace(), []
    sys.settrace(lambda frame, *_: seen.append(frame.f_code.co_name))
    try:
        with Capture(layer, ROOMY) as capture:
            layer(torch.ones(1))
    finally:
        sys.settrace(tracer)
    assert (capture.call is not None, "forward" in seen, sys.getprofile()) == (True, True, None)


def test_a_slot_that_is_put_back_after_a_watch_empties_itself():
    layer, slots = nn.Tanh(), (sys.gettrace(), sys.getprofile())
    with Capture(layer, ROOMY):
        saved = sys.gettrace(), sys.getprofile()
    sys.settrace(saved[0])
    sys.setprofile(saved[1])
    layer(torch.ones(1))
    assert saved != slots == (sys.gettrace(), sys.getprofile())


def test_with_both_slots_taken_the_reason_is_given():
    tracer = sys.gettrace()
    sys.setprofile(lambda *_: None)
    sys.settrace(lambda *_: None)
    try:
        with Capture(nn.Tanh(), ROOMY) as capture:
            pass
    finally:
        sys.setprofile(None)
        sys.settrace(tracer)
    assert "profiler" in capture.obstacle


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_helper_is_compiled_as_often_as_ever(fullgraph):
    def graphs_of(watched):
        torch._dynamo.reset()
        graphs, net = [], nn.Sequential(nn.Linear(2, 2), Apply(lambda x: Cube.apply(x, 1)))

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward, fullgraph=fullgraph)
        def helper(x):
            x = net(x)
            return x if fullgraph else torch.compiler.disable(net)(x).sin()

        for step in range(4):
            with outermost_calls({"net": net} if watched and step % 2 == 0 else {}):
                helper(torch.ones(2))
        return graphs

    assert graphs_of(watched=True) == graphs_of(watched=False)


@pytest.mark.parametrize(
    "record",
    [
        lambda net, x: torch.jit.trace(net, x, check_trace=False).code.split("def")[1].count("torch."),
        lambda net, x: len(torch.export.export(net, (x,)).graph.nodes),
        lambda net, x: torch.vmap(net)(x).tolist(),
    ],
)
def test_a_call_that_is_traced_or_transformed_is_passed_over(record):
    net, x = nn.Linear(2, 2), torch.ones(3, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = record(net, x)
        with Capture(net, ROOMY) as capture:
            assert record(net, x) == expected
    assert (capture.call, capture.obstacle) == (None, "")


def test_a_transformer_layer_keeps_its_fused_path():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad(), Capture(layer, ROOMY) as whole, Capture(layer.linear1, ROOMY) as part:
        layer(torch.ones(2, 3, 4))
    assert (whole.call is None, part.call is None) == (False, True)


def test_a_large_array_among_the_arguments_is_not_read():
    layer, store = Apply(lambda x: x), np.broadcast_to(np.zeros(()), (10**6, 10**6))
    with Capture(layer, ROOMY) as capture:
        layer([torch.ones(1), store])
    assert capture.call.args[0][1] is store
