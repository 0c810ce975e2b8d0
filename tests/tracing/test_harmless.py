"""A suspicion can be wrong, so a traced step must do just what any other does."""

import copy
import inspect
import io
import os
import pickle
import sys
import textwrap
import threading
import traceback
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import lightning as L
import pytest
import torch
from kit import CAN_SCRIPT, Classifier, alerts, classification, fingerprint, fit, marked_line, only
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._higher_order_ops.scan import scan
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gradguard import MissingGradients, explain
from lightning_gradguard.common.nodes import MAX_NODES, walk
from lightning_gradguard.source.locate import locate_function, locate_stack
from lightning_gradguard.tracing import fits, recorder
from lightning_gradguard.tracing.causes import find_causes
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.recorder import Recorder
from lightning_gradguard.tracing.terms import detached_terms

depths = pytest.mark.parametrize("deep", [False, True], ids=["shallow", "deep"])


def recorder_of(model, data=None, deep=True):
    return Recorder(model, dict(model.named_parameters()), data, step=0, deep=deep)


def traced(function, *args, **kwargs):
    watcher = recorder_of(nn.Module())
    with recording(watcher):
        result = function(*args, **kwargs)
    assert watcher.trace.error is None
    return result


def output_of(program, run_script):
    Path("program.py").write_text(textwrap.dedent(program))
    done = run_script("program.py")
    assert done.returncode == 0, done.stderr
    return done.stdout


# The same bits


class Reached(BaseException):
    pass


def dispatching_functions():
    owners = F, torch.functional, torch.Tensor, nn.init, torch._lowrank, torch._lobpcg
    functions = {member for owner in owners for member in vars(owner).values() if inspect.isfunction(member)}
    return sorted((f for f in functions if "handle_torch_function" in f.__code__.co_names), key=lambda f: f.__name__)


def arguments_of_each_entry(function):
    """Call it with a tensor of its own for each parameter, and stop when the mode calls it again."""
    code, entries = function.__code__, []
    parameters = inspect.getargs(code).args

    def note(frame, event, _):
        if event == "call" and frame.f_code is code:
            entries.append({name: id(frame.f_locals[name]) for name in parameters})
            if len(entries) == 2:
                raise Reached

    # torch may pass on only the truth of a flag.
    flags = {name: True for name, default in (function.__kwdefaults__ or {}).items() if default is False}
    given = {name: torch.ones(1) for name in parameters} | flags
    with recording(recorder_of(nn.Module())), suppress(Reached, Exception):
        sys.setprofile(note)
        try:
            function(**given)
        finally:
            sys.setprofile(None)
    return entries


@pytest.mark.filterwarnings("ignore")
def test_every_function_written_in_python_gets_every_argument():
    entries = {function: arguments_of_each_entry(function) for function in dispatching_functions()}
    dispatched = {function: both for function, both in entries.items() if len(both) == 2}
    assert len(dispatched) > 120
    assert F.l1_loss in dispatched
    assert [function.__name__ for function, (first, second) in dispatched.items() if first != second] == []


def test_a_weighted_l1_loss_keeps_its_weight():
    x, y, weight = torch.randn(8), torch.randn(8), torch.rand(8)
    assert traced(F.l1_loss, x, y, weight=weight) == F.l1_loss(x, y, weight=weight) != F.l1_loss(x, y)


def test_an_operator_still_defers_to_the_other_operand():
    class Other:
        __radd__ = __rpow__ = __rfloordiv__ = __rmatmul__ = __gt__ = lambda self, other: "mine"

    x, other = torch.ones(2), Other()
    assert traced(lambda: [x + other, x**other, x // other, x @ other, x < other]) == ["mine"] * 5


def test_a_row_of_a_weight_may_be_changed_without_gradients():
    layer = nn.Linear(3, 3)
    with recording(watcher := recorder_of(layer)), torch.no_grad():
        row = layer.weight[0]
        row.zero_().add_(1)
        assert row.sum() == 3
    assert watcher.trace.error is None


def test_tensors_may_be_swapped():
    def swap():
        first, second = torch.zeros(2), torch.ones(2)
        torch.utils.swap_tensors(first, second)
        return (first - second).tolist()

    assert traced(swap) == [1, 1]


def test_a_traceback_has_each_of_the_users_lines_once():
    def fail():
        F.mse_loss(torch.ones(2, 3) @ torch.ones(2, 3), torch.ones(1))

    with pytest.raises(RuntimeError, match="shapes") as caught:
        traced(fail)
    own = [frame.name for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert own[1:] == ["traced", "fail"]


def test_the_users_dispatch_mode_sees_only_the_users_operations():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[-1].append(func)
            return func(*args, **(kwargs or {}))

    seen, x, y = [], torch.randn(8, 4), torch.arange(8) % 3
    for trace in (False, True):
        seen.append([])
        layer = nn.Linear(4, 3)
        with recording(recorder_of(layer, x)) if trace else nullcontext(), Listing():
            F.cross_entropy(layer(x), y).backward()
    assert seen[0] == seen[1]


# Code that the tracer does not look into


def doubled(h):
    return h.tanh() * 2


def attention_layer():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True).requires_grad_(False)


def cond(model, h):
    return torch.cond(h.sum() > 0, doubled, torch.sin, (h,))


def cond_with_a_closure(model, h):
    return torch.cond(torch.tensor(True), lambda: model.side(h), lambda: model.side(-h), ())


def while_loop(model, h):
    with torch.no_grad():
        _, factor = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.cos()), (torch.tensor(0), h.detach()))
    return h * factor


def scanned(model, h):
    with torch.no_grad():
        _, sums = scan(lambda total, row: (total + row, total - row), torch.zeros(16), h.detach())
    return h + sums.tanh()


def flex(model, h):
    heads = h.detach()[None, None]
    return h + flex_attention(heads, heads, heads, score_mod=lambda score, *_: score * 2)[0, 0]


def vmap(model, h):
    return torch.vmap(lambda column: column.tanh() - column.mean(), in_dims=1, out_dims=1)(h)


def jacobian(model, h):
    return torch.vmap(torch.func.jacrev(lambda row: model.side(row).tanh()))(h).sum(2)


def functional_grad(model, h):
    weights = dict(model.side.named_parameters())
    slopes = torch.func.grad(lambda w: torch.func.functional_call(model.side, w, h).square().mean())(weights)
    return torch.func.functional_call(model.side, {name: weights[name] - slopes[name] / 10 for name in weights}, h)


def jvp(model, h):
    return torch.func.jvp(doubled, (h,), (torch.ones_like(h),))[1]


def scripted(model, h):
    return torch.jit.script(doubled)(h)


def scripted_layer(model, h):
    return torch.jit.script(attention_layer())(h[:, None])[:, 0]


def jit_trace(model, h):
    return torch.jit.trace(model.side, h.detach())(h)


def export(model, h):
    torch.export.export(model.side, (h.detach(),))
    return h


def strict_export(model, h):
    torch.export.export(attention_layer(), (h.detach()[:, None],), strict=True)
    return h


def onnx_export(model, h):
    pytest.importorskip("onnx")
    torch.onnx.export(model.side, (h.detach(),), io.BytesIO(), dynamo=False)
    return h


def symbolic_trace(model, h):
    torch.fx.symbolic_trace(nn.Sequential(model.side, nn.Tanh()))
    return h


def fx_graph(model, h):
    make_fx(doubled)(h.detach())
    make_fx(doubled, tracing_mode="symbolic")(h.detach())
    return h


def fake(model, h):
    with FakeTensorMode(allow_non_fake_inputs=True):
        F.mse_loss(model.side(torch.ones(4, 16)), torch.ones(4, 16))
    return h


def meta(model, h):
    with torch.device("meta"):
        F.mse_loss(nn.Linear(16, 16)(h.detach().to("meta")), torch.ones(len(h), 16)).backward()
    return h


def compiled(model, h):
    return torch.compile(doubled, backend="aot_eager", fullgraph=True)(h)


def copied(model, h):
    pickle.loads(pickle.dumps(copy.deepcopy((model.side, h.detach()))))
    return h


PARTS = [
    cond, cond_with_a_closure, while_loop, scanned, flex, vmap, jacobian, functional_grad, jvp, scripted,
    scripted_layer, jit_trace, export, strict_export, onnx_export, symbolic_trace, fx_graph, fake, meta, compiled,
    copied,
]  # fmt: skip


class Around(Classifier):
    def __init__(self, part, cut=None):
        super().__init__()
        self.part, self.cut, self.side = part, cut, nn.Linear(16, 16)

    def forward(self, x):
        h = self.encoder(x)
        h = h.detach() if self.cut == "before" else h  # before
        h = self.part(self, h)
        h = h.detach() if self.cut == "after" else h  # after
        return self.head(self.side(h))


def step(part, cut, deep):
    """The gradients and the generator after one step, and its trace unless `deep` is None."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = Around(part, cut), (torch.randn(16, 8), torch.arange(16) % 3)
    watcher = recorder_of(model, batch, bool(deep))
    with nullcontext() if deep is None else recording(watcher):
        model.loss(batch).backward()
    return [*(p.grad for p in model.parameters() if p.grad is not None), torch.get_rng_state()], watcher.trace


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", PARTS)
def test_the_tracer_steps_aside_and_blames_only_the_real_cut(part):
    for cut, deep in [("before", True), ("after", False), (None, True)]:
        results, trace = step(part, cut, deep)
        torch.testing.assert_close(results, step(part, cut, None)[0], rtol=0, atol=0)
        assert trace.error is None
        assert trace.opaque == (part is compiled)
        assert not list(detached_terms(trace, trace.mask(trace.bits)))
        causes = find_causes(trace, trace.mask(["encoder.0.weight"])) if cut else []
        # Older versions of torch do not show a compiled function's result, so only an eager trace finds this cut.
        if causes or (cut and not (trace.opaque and cut == "before" and torch.__version__ < "2.13")):
            cause = only(causes)
            assert (cause.kind, cause.certain, cause.location.line) == ("cut", True, marked_line(Around, f"# {cut}"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", [cond, cond_with_a_closure, jit_trace, vmap, copied])
def test_a_run_is_the_same_and_its_cut_gets_its_line(part):
    prints, guard = [], MissingGradients()
    for callbacks in ([guard], []):
        L.seed_everything(0, verbose=False)
        prints.append(fingerprint(fit(Around(part, "before"), *callbacks, steps=12, data=classification())))
    assert prints[0] == prints[1]
    finding = only(alerts(guard))
    assert (finding.code, finding.location.line) == ("no-gradient", marked_line(Around, "# before"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", [cond_with_a_closure, flex, functional_grad, scripted_layer])
def test_explain_finds_nothing_in_a_healthy_model(part):
    model, batch = Around(part), (torch.randn(16, 8), torch.arange(16) % 3)
    assert explain(model, lambda: model.loss(batch)) == []


def stopped(h):
    return h.detach() * 2


@pytest.mark.filterwarnings("ignore")
def test_a_cut_in_code_that_is_not_seen_is_a_guess_at_its_call():
    def part(model, h):
        return torch.jit.script(stopped)(h)  # here

    _, trace = step(part, None, deep=False)
    cause = only(find_causes(trace, trace.mask(["encoder.0.weight"])))
    assert (cause.certain, cause.location.line) == (False, marked_line(part))


@depths
def test_a_function_first_compiled_in_a_traced_step_is_compiled_once(deep):
    torch.compiler.reset()
    layer, counter, x = attention_layer(), CompileCounter(), torch.randn(4, 3, 16)
    function = torch.compile(lambda x: F.l1_loss(layer(x), x, weight=x.abs()), backend=counter, fullgraph=True)
    with recording(recorder_of(layer, x, deep)):
        first = function(x)
    assert first == function(x) == traced(function, x)
    assert counter.frame_count == 1


# Warnings


def warns():
    x = torch.ones(3, 1, requires_grad=True)
    F.mse_loss(x, torch.ones(3))
    F.softmax(x)
    nn.Softmax()(x)
    F.dropout2d(x)
    torch.tensor(x)
    (x * 2).grad  # noqa: B018
    x[:1].var()
    torch.meshgrid(x[0], x[0])
    torch.autograd.backward(x * 2, grad_variables=x)
    x.sum().backward(create_graph=True)


def warnings_of(function, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        function()
    return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]


@pytest.mark.parametrize("action", ["always", "default"])
def test_warnings_come_as_often_and_from_the_same_lines(action):
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        plain = warnings_of(lambda: (warns(), warns()), action)
        assert warnings_of(lambda: (traced(warns), warns()), action) == plain
    finally:
        torch.set_warn_always(always)
    assert len(plain) >= 8


def test_reading_source_neither_warns_nor_touches_the_filters(tmp_path, monkeypatch):
    path = tmp_path / "dubious.py"
    path.write_text(
        'def escapes(x):\n    return "\\d+\\\\d", b"\\.", r"\\w", f"{x}\\s"\n'
        "def tests(x):\n    assert (x, 'why')\n    return x is 1 or x is not ''\n"
        "def jumps(x):\n    for _ in x:\n        try: pass\n        finally:\n"
        "            if x: break\n            return x\n"
    )
    names = {}
    assert len(warnings_of(lambda: exec(compile(path.read_text(), path, "exec"), names), "always")) >= 4
    with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
        warnings.simplefilter("always")
        patch.delattr(warnings, "catch_warnings")
        sources = [locate_function(names[name]).source for name in ("escapes", "tests", "jumps")]
    assert (sources, caught) == (["def escapes(x):", "def tests(x):", "def jumps(x):"], [])


# Size


def test_a_very_deep_graph_is_walked_traced_and_freed_on_a_small_stack(run_script):
    program = """
        import threading
        import torch
        from lightning_gradguard import explain
        from lightning_gradguard.common.nodes import walk

        def solve(state, turns):
            for _ in range(turns):
                state = state * 1.000001
            return state

        def main():
            net, x = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]), torch.randn(4, 2)
            print(len(walk([solve(net[0](x), 60_000).grad_fn]).nodes))
            for finding in explain(net, lambda: solve(net[1](net[0](x).detach()), 6_000).square().mean()):
                print(finding.code, finding.location.source.endswith("mean()):"))

        threading.stack_size(2**19)  # a chain of 2,500 nodes is enough to overflow it
        thread = threading.Thread(target=main)
        thread.start()
        thread.join()
    """
    assert output_of(program, run_script).split() == [str(MAX_NODES), "no-gradient", "True"]


def test_a_short_walk_leaves_nothing_on_the_graph():
    nodes, complete = walk([nn.Linear(2, 2)(torch.ones(3, 2)).sum().grad_fn])
    assert complete
    assert [node.metadata for node in nodes] == [{}] * 5


def test_a_step_that_is_too_large_ends_the_recording_and_goes_on(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATIONS", 50)
    layer = nn.Linear(2, 2)
    with recording(watcher := recorder_of(layer)):
        sum(layer.bias.sum() for _ in range(100)).backward()
    assert isinstance(watcher.trace.error, OverflowError)
    assert len(watcher.trace.values) <= 51
    assert layer.bias.grad.tolist() == [100, 100]


def detached_at_each_turn(layer, x, turns):
    loss, state = layer(x).square().mean(), layer(x).detach()
    for _ in range(turns):
        state = state.tanh()
        loss = loss + state.square().mean()
    return loss


def overflowing(layer, x, turns):
    states = [(layer(x) + 1000).exp()]
    for _ in range(turns):
        states.append(states[-1] * 2)
    return torch.stack(states).sum()


def dead_at_the_end(layer, x, turns):
    for _ in range(turns):
        x = x + layer(x) / turns
    return (x.tanh() - 2).relu().add(1).square().mean()


@pytest.mark.parametrize("loss", [detached_at_each_turn, overflowing, dead_at_the_end])
def test_the_work_of_explaining_grows_with_the_trace_and_no_faster(loss):
    layer, x, calls = nn.Linear(2, 2), torch.randn(4, 2), []

    def count(frame, event, _):
        calls[-1] += 1

    for turns in (10, 100, 400):
        calls.append(0)
        sys.setprofile(count)
        try:
            findings = explain(layer, lambda turns=turns: loss(layer, x, turns))
        finally:
            sys.setprofile(None)
        assert only(findings).location is not None
    assert calls[2] < 4.4 * calls[1]


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="reads the peak memory from Linux")
def test_a_deep_trace_copies_no_large_tensor(run_script):
    program = """
        import torch
        from torch.nn import functional as F
        from lightning_gradguard.tracing.mode import recording
        from lightning_gradguard.tracing.recorder import Recorder

        def peak(step):
            open("/proc/self/clear_refs", "w").write("5")
            step()
            return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) // 1024

        def step():
            F.cross_entropy(layer(x), y).backward()

        def traced_step():
            with recording(recorder):
                step()

        layer = torch.nn.Linear(4, 30_000, dtype=torch.bfloat16)
        x, y = torch.randn(1024, 4, dtype=torch.bfloat16), torch.randint(30_000, (1024,))
        recorder = Recorder(layer, dict(layer.named_parameters()), (x, y), step=0, deep=True)
        print(-peak(step) + peak(traced_step), sum(value.fit is not None for value in recorder.trace.values))
    """
    megabytes, measured = map(int, output_of(program, run_script).split())
    assert measured == 1
    assert megabytes < 30  # the logits take 60


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.waits += bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)) and (
            func is not torch.ops.aten.index.Tensor or any(index.dtype == torch.bool for index in args[1])
        )
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def labelled(shape, classes, ignored=0.0):
    labels = torch.randint(classes, shape)
    scores = torch.randn(*shape, classes).scatter_add_(-1, labels[..., None], torch.ones(*shape, 1)).movedim(-1, 1)
    return scores, labels.masked_fill(torch.rand(shape) < ignored, -100)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("cross_entropy", lambda: labelled((32, 128), 2000, ignored=0.85)),
        ("cross_entropy", lambda: labelled((8, 512, 512), 3)),
        ("cross_entropy", lambda: (torch.randn(4096, 1000), torch.randn(4096, 1000).softmax(1))),
        ("binary_cross_entropy_with_logits", lambda: (torch.randn(8, 512, 512), torch.rand(8, 512, 512).round())),
        ("mse_loss", lambda: (torch.randn(2**21), torch.randn(2**21))),
        ("mse_loss", lambda: (torch.randn(2048, 1), torch.randn(2048))),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_the_fit_of_a_large_input_is_close_from_a_small_sample(name, make, monkeypatch):
    torch.manual_seed(0)
    prediction, target = make()
    monkeypatch.setattr(fits, "unobserved", nullcontext)
    with Watching() as seen:
        fit = fits.fit_of(name, prediction, target, {}).result()
    assert fit.error == pytest.approx(float(getattr(F, name)(prediction, target)), rel=0.05)
    assert (seen.waits, seen.largest <= 2**20) == (0, True)


# Copies and threads


def test_a_copy_made_in_a_traced_step_holds_nothing_of_ours():
    model, x = Classifier(), torch.randn(4, 8)
    with recording(recorder_of(model, x)):
        model(x).sum().backward()
        twin, data = copy.deepcopy(model), pickle.dumps((model, x))
    assert b"gradguard" not in data + pickle.dumps(twin)
    assert torch.equal(twin(x), pickle.loads(data)[0](x))


def attributes_of_torch():
    owners = (
        torch.overrides, type(nn.Parameter), type(torch.autograd.Variable), torch.jit.ScriptFunction,
        torch._C.ScriptMethod, torch._ops.HigherOrderOperator, torch._dynamo.eval_frame, torch.optim.Optimizer,
        torch.optim.lr_scheduler.LRScheduler, torch.utils,
    )  # fmt: skip
    return [{name: member for name, member in vars(owner).items() if callable(member)} for owner in owners]


@pytest.mark.filterwarnings("ignore")
def test_two_threads_trace_at_once_and_a_third_is_unaffected():
    before, layer, x = attributes_of_torch(), attention_layer().eval(), torch.randn(4, 3, 16)
    expected, meeting, seen = layer(x), threading.Barrier(3, timeout=60), {}
    script = torch.jit.script if CAN_SCRIPT else lambda module: module

    def trace(name, turns):
        model, origins = nn.Linear(16, 16), Origins()
        with recording(watcher := recorder_of(model, x)), origins.watching():
            for _ in range(turns):
                meeting.wait()
            nn.Parameter(model(x))
            same = torch.equal(layer(x), expected)
            line = locate_stack(origins.of(torch.optim.SGD(model.parameters())).stack).line  # here
        seen[name] = same, line, [value.name for value in watcher.trace.values].count("Parameter")
        for _ in range(3 - turns):
            meeting.wait()

    # The first to begin is the first to end.
    threads = [threading.Thread(target=trace, args=pair) for pair in enumerate((2, 3))]
    for thread in threads:
        thread.start()
    meeting.wait()
    results = layer(x), script(attention_layer().eval())(x), torch.compile(layer, backend="eager")(x)
    meeting.wait()
    meeting.wait()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, (expected,) * 3)
    assert seen == dict.fromkeys((0, 1), (True, marked_line(trace), 1))
    assert attributes_of_torch() == before
