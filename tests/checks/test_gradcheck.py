import ctypes
import itertools
import pickle

import lightning as L
import numpy as np
import pytest
import torch
from kit import (
    QUIET,
    Classifier,
    ManualClassifier,
    classification,
    fingerprint,
    fit,
    loader,
    marked_line,
    only,
    scheduled,
    skipped,
    watch,
)
from lightning.pytorch.profilers import AdvancedProfiler
from probing.subjects import Apply, Cube, OffsetEnergy, PackedEncoder, Reverse, function_with
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_gradguard.checks.batch_mixing import BatchMixing
from lightning_gradguard.checks.gradcheck import GradCheck


class Recorded(GradCheck):
    """Keeps every result with its step, where `probes` keeps only the latest."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.results, self.seen = [], []

    def on_train_batch_end(self, trainer, *arguments):
        super().on_train_batch_end(trainer, *arguments)
        fresh = [result for result in self.probes if all(result is not other for other in self.seen)]
        self.results += [(trainer.global_step - 1, result.subject, result.verdict) for result in fresh]
        self.seen = self.probes

    def on_train_start(self, *_):
        self.seen = self.probes


def with_activation(activation):
    model = Classifier()
    model.encoder.append(activation)
    return model


def verdicts(check):
    return {result.subject: result.verdict for result in check.probes}


def test_a_wrong_backward_is_one_error_at_the_deepest_module_and_its_line():
    check = GradCheck(modules=["encoder", "encoder.2", "head"])
    fit(with_activation(Apply(Cube.apply, -1)), check, steps=3)
    finding = only(check.findings)
    assert (finding.code, finding.severity, finding.subjects) == ("wrong-gradient", "error", ("encoder.2",))
    assert finding.location.line == marked_line(Cube)
    assert "the gradient of input `x` has its sign flipped" in finding.notes
    assert verdicts(check) == {"encoder": "failed", "encoder.2": "failed", "head": "passed"}


def test_a_packed_lstm_with_dropout_passes():
    class Tagger(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = PackedEncoder(), nn.Linear(48, 3)

        def loss(self, batch):
            x, lengths, y = batch
            return F.cross_entropy(self.head(self.encoder(x, lengths)), y)

    data = loader(torch.randn(256, 8, 6), torch.randint(1, 9, (256,)), torch.randint(3, (256,)), batch_size=256)
    check = GradCheck(modules="encoder*")
    fit(Tagger(), check, steps=1, data=data)
    assert verdicts(check) == {"encoder": "passed", "encoder.lstm": "passed"}


def test_an_embedding_and_the_linear_that_it_feeds_pass():
    model = Classifier()
    model.encoder = nn.Embedding(20, 16)
    check = GradCheck(modules=["encoder", "head"])
    fit(model, check, steps=1, data=loader(torch.randint(20, (32,)), torch.randint(3, (32,))))
    assert verdicts(check) == {"encoder": "passed", "head": "passed"}


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "passed"), (True, "failed")])
def test_a_function_with_a_large_constant_is_judged_by_its_backward(wrong, verdict):
    class Penalised(Classifier):
        def loss(self, batch):
            return super().loss(batch) + 1e-3 * self.energy(self.encoder(batch[0]))

    model = Penalised()
    model.energy = Apply(OffsetEnergy.apply, 0.8, wrong)
    check = GradCheck(modules="energy")
    fit(model, check, steps=1)
    assert verdicts(check) == {"energy": verdict}
    assert len(check.findings) == wrong


def test_gradient_reversal_is_no_finding_and_no_all_clear():
    check = GradCheck(modules="encoder")
    fit(with_activation(Apply(Reverse.apply)), check, steps=1)
    assert (verdicts(check), check.findings) == ({"encoder": "inconclusive"}, [])
    assert skipped(check) == "no probe reached a verdict"


def test_a_fault_that_comes_and_goes_is_found_and_resolved_at_the_interval():
    class Drifting(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder[2].constants = (2 if 3 <= batch_idx < 7 else 1,)

    model = Drifting()
    model.encoder.append(Apply(Cube.apply, 1))
    check = Recorded(modules="encoder", every_n_steps=4)
    fit(model, check, steps=10)
    assert check.results == [(0, "encoder", "passed"), (4, "encoder", "failed"), (8, "encoder", "passed")]
    finding = only(check.findings)
    assert (finding.step, finding.resolved_step) == (4, 8)


def test_a_module_that_is_not_called_is_tried_again():
    class Late(Classifier):
        def forward(self, x):
            return super().forward(x) if self.global_step >= 2 else self.encoder(x)

    check = Recorded(modules="head")
    fit(Late(), check, steps=8)
    assert check.results == [(0, "head", "inconclusive"), (1, "head", "inconclusive"), (4, "head", "passed")]


def test_a_resumed_run_probes_at_once_and_keeps_the_interval(tmp_path):
    trainer = fit(Classifier(), Recorded(modules="head", every_n_steps=5), steps=3)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    check = Recorded(modules="head", every_n_steps=5)
    resumed = L.Trainer(**QUIET, max_steps=7, callbacks=[check])
    resumed.fit(Classifier(), classification(), ckpt_path=tmp_path / "last.ckpt")
    assert check.results == [(3, "head", "passed"), (5, "head", "passed")]


@pytest.mark.parametrize("modules", [(), ("encoder", "encoder.5")])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical_with_probes(precision, modules):
    class Logs(nn.Module):
        def __init__(self, owner):
            super().__init__()
            self.owners = [owner]

        def forward(self, x):
            self.owners[0].log("activation", x.mean())
            return x + torch.rand(())

    def run(*callbacks):
        L.seed_everything(0, verbose=False)
        model = Classifier()
        model.encoder.extend([nn.BatchNorm1d(16), nn.Dropout(), Logs(model), Apply(Cube.apply, 1)])
        return fingerprint(fit(model, *callbacks, steps=20, precision=precision))

    check = GradCheck(modules=modules, every_n_steps=2)
    assert run(check) == run()
    assert verdicts(check)["encoder"] == verdicts(check)["encoder.5"] == "passed"


def test_a_compiled_model_is_probed():
    model = with_activation(Apply(Cube.apply, 2))
    model.encoder = torch.compile(model.encoder, backend="eager")
    check = GradCheck(modules="encoder")
    fit(model, check, steps=1)
    assert only(check.findings).subjects == ("encoder.2",)


def test_a_limit_is_given_as_the_reason():
    check = GradCheck(modules="encoder", max_elements=100)
    fit(Classifier(), check, steps=1)
    assert "`max_elements=100`" in only(check.probes).reason


def test_a_single_batch_is_no_all_clear():
    check = watch(GradCheck(), Classifier(), steps=1)
    assert (check.probes, skipped(check)) == ([], "probes begin in the second batch")


def test_by_default_a_function_is_found_and_blamed_with_its_module():
    own = vars(Cube)["forward"]
    check = watch(GradCheck(), with_activation(Apply(Cube.apply, 0.5)), steps=2)
    finding = only(check.findings)
    assert (finding.severity, finding.subjects, finding.location.line) == ("error", ("encoder.2",), marked_line(Cube))
    assert verdicts(check) == {"Cube in encoder.2": "failed"}
    assert vars(Cube)["forward"] is own


@pytest.mark.parametrize("base", [Classifier, ManualClassifier])
@pytest.mark.parametrize("parity", [0, 1])
def test_a_function_that_every_other_training_step_calls_is_found(base, parity):
    class Direct(base):
        def loss(self, batch):
            loss = super().loss(batch)
            return Cube.apply(loss, -1) if self.global_step % 2 == parity else loss

    assert only(watch(GradCheck(), Direct(), steps=4).findings).subjects == ("Cube",)


def test_a_library_operator_is_found():
    @torch.library.custom_op("gradguard_tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def backward(ctx, grad):  # here
        return 2 * grad

    triple.register_autograd(backward)
    check = watch(GradCheck(), with_activation(Apply(triple)), steps=2)
    assert only(check.findings).location.line == marked_line(backward)
    assert verdicts(check)["gradguard_tests_triple in encoder.2"] == "failed"


def test_a_fault_that_a_zero_hides_at_first_is_found_in_the_second_round():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.save_for_backward(x, gate)
            return x + gate * x

        @staticmethod
        def backward(ctx, grad):
            return grad, (grad * ctx.saved_tensors[0]).sum()

    class Gated(Classifier):
        def forward(self, x):
            return self.head(Gate.apply(self.encoder(x), self.gate))

    model = scheduled(lambda step: float(step > 20), base=Gated)
    model.gate = nn.Parameter(torch.zeros(()))
    assert only(watch(GradCheck(), model, steps=102).findings).step == 101


def test_every_caller_of_a_function_gets_its_turn():
    model = Classifier()
    model.encoder.extend([Apply(Cube.apply, factor) for factor in (1, 1, 1, 1, 2)])
    finding = only(watch(GradCheck(every_n_steps=4), model, steps=6).findings)
    assert (finding.subjects, finding.step) == (("encoder.6",), 5)


def test_the_other_submodules_take_turns_the_users_own_first_and_then_the_smallest():
    check = watch(Recorded(every_n_steps=2), with_activation(Apply(torch.sin)), steps=12)
    names = ["encoder.2", "head", "encoder", "encoder.1", "encoder.0", "encoder.2"]
    assert check.results == [(2 * turn + 1, name, "passed") for turn, name in enumerate(names)]


def test_of_a_library_the_smallest_part_comes_first_unless_the_user_has_replaced_a_forward():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

    def first_probed(replaced):
        model, config = Classifier(), LlamaConfig(hidden_size=16, intermediate_size=8, num_attention_heads=2)
        model.encoder.extend([mlp := LlamaMLP(config), LlamaRMSNorm(16)])
        if replaced:
            mlp.forward = lambda x: x + LlamaMLP.forward(mlp, x)
        return type(model.get_submodule(only(watch(GradCheck(), model, steps=8).probes).subject))

    assert (first_probed(replaced=False), first_probed(replaced=True)) == (LlamaRMSNorm, LlamaMLP)


def test_a_large_submodule_is_passed_over_with_the_reason():
    check = watch(GradCheck(every_n_steps=2, max_routine_elements=100), Classifier(), steps=8)
    assert {result.subject for result in check.probes} == {"encoder", "encoder.0", "encoder.1", "head"}
    assert "`max_routine_elements=100`" in only([r for r in check.probes if r.subject == "encoder.0"]).reason


def doubled_behind_autograd(x):
    y = x.sin()
    y.data.mul_(2)
    return y


@pytest.mark.parametrize(
    "function", [function_with(lambda x: x.clamp(-0.3, 0.3), lambda x, grad: grad).apply, doubled_behind_autograd]
)
def test_what_may_be_meant_is_a_warning(function):
    assert only(watch(GradCheck(), with_activation(Apply(function)), steps=2).findings).severity == "warning"


def halved_by_hook(x):
    y = x.sin()
    y.register_hook(lambda grad: grad / 2)
    return y


@pytest.mark.parametrize(
    "function", [Reverse.apply, function_with(torch.sign, lambda x, grad: grad).apply, halved_by_hook]
)
def test_a_surrogate_and_its_parent_are_inconclusive(function):
    check = watch(GradCheck(every_n_steps=2), with_activation(Apply(function)), steps=6)
    assert (check.findings, verdicts(check)["encoder.2"], verdicts(check)["encoder"]) == ([], *["inconclusive"] * 2)


def test_a_function_that_takes_a_tensors_address_is_probed_only_when_named():
    class Native(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
            return 2 * out

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    check = watch(GradCheck(), with_activation(Apply(Native.apply)), steps=2)
    assert {result.subject for result in check.probes if "not probed" in result.reason} == {
        "Native in encoder.2",
        "encoder.2",
    }
    check = watch(GradCheck(modules="encoder.2"), with_activation(Apply(Native.apply)), steps=1)
    assert verdicts(check) == {"encoder.2": "passed"}


def test_code_with_an_effect_runs_once_a_step_and_the_summary_says_how_to_name_it(tmp_path):
    def noting(x, path=str(tmp_path / "calls")):
        with open(path, "a") as file:
            file.write(".")
        return x

    check = GradCheck(every_n_steps=2)
    fit(with_activation(Apply(noting)), check, steps=8)
    assert (tmp_path / "calls").read_text() == 8 * "."
    assert verdicts(check)["head"] == "passed"
    assert skipped(check).startswith("`encoder.2` was not probed, since it uses `")
    assert skipped(check).endswith('use `GradCheck(modules="encoder.2")`')


def test_mixing_is_found_in_the_pure_parts_of_a_model_with_an_effect():
    class Counting(Classifier):
        def forward(self, x):
            next(self.numbers)
            return super().forward(x)

    model = Counting()
    model.numbers = itertools.count()
    model.encoder.append(Apply(lambda x: x.softmax(0)))
    assert only(watch(BatchMixing(), model, steps=4).findings).subjects == ("encoder.2",)
    assert next(model.numbers) == 4


def test_a_wrong_function_is_found_although_it_counts_its_calls():
    class Counted(Cube):
        calls = 0

        @staticmethod
        def forward(ctx, x, factor):
            Counted.calls += 1
            return Cube.forward(ctx, x, factor)

    check = watch(GradCheck(), with_activation(Apply(Counted.apply, 2)), steps=3)
    assert (only(check.findings).subjects, Counted.calls) == (("encoder.2",), 3)


@pytest.mark.parametrize("modules", [(), "encoder"])
def test_a_module_pickles_in_a_watched_step_as_in_any_other(modules):
    class Saving(Classifier):
        def loss(self, batch):
            self.sizes.add(len(pickle.dumps(self.encoder[1])))
            assert torch._dynamo.eval_frame._stance.stance == "default"
            return super().loss(batch)

    model = Saving()
    model.sizes = set()
    fit(model, GradCheck(modules=modules, every_n_steps=2), BatchMixing(), steps=10)
    assert len(model.sizes) == 1


def test_probes_work_under_lightnings_profiler(tmp_path):
    check = GradCheck()
    fit(with_activation(Apply(Cube.apply, 2)), check, steps=2, profiler=AdvancedProfiler(tmp_path, "profile"))
    assert only(check.findings).code == "wrong-gradient"


@pytest.mark.parametrize("kind", [GradCheck, BatchMixing])
def test_large_tensors_and_arrays_of_a_model_are_not_copied(kind):
    class Hoarding(Classifier):
        def forward(self, x):
            return super().forward(x + self.images[3][0, 0])

    model = Hoarding()
    # Any copy of these would take terabytes.
    model.images = [torch.zeros(()).expand(10**6, 10**6) for _ in range(9)]
    model.store = np.broadcast_to(np.zeros(()), (10**6, 10**6))
    check = watch(kind(), model, steps=3)
    assert (check.findings, skipped(check)) == ([], "")


def test_torchs_own_functions_are_left_out():
    model = with_activation(Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=True)))
    assert list(verdicts(watch(GradCheck(), model, steps=2))) == ["encoder.2"]


def test_by_default_a_compiled_model_stays_compiled():
    graphs_run = []

    def backend(graph, _):
        return lambda *inputs: graphs_run.append(graph) or graph(*inputs)

    model = Classifier()
    model.encoder = torch.compile(model.encoder, backend=backend)
    check = watch(GradCheck(), model, steps=3)
    assert (len(graphs_run), len(set(graphs_run)), check.probes) == (3, 1, [])
    assert "compiled" in skipped(check)


def test_a_compiled_helper_is_not_compiled_again():
    graphs = []
    helper = torch.compile(
        lambda module, x: Cube.apply(module(x), 1), backend=lambda graph, _: graphs.append(graph) or graph.forward
    )

    class Helped(Classifier):
        def forward(self, x):
            return self.head(Cube.apply(helper(self.encoder, x), 1))

    fit(Helped(), GradCheck(every_n_steps=2), BatchMixing(every_n_steps=2), steps=8)
    assert len(graphs) == 1


@pytest.mark.parametrize(("factor", "remark"), [(1, "passes too"), (1.02, "fails too")])
def test_exhaustive_adds_the_verdict_of_torchs_gradcheck(factor, remark):
    check = GradCheck(modules="encoder.2", exhaustive=True)
    fit(with_activation(Apply(Cube.apply, factor)), check, steps=1, data=classification(batch_size=2))
    assert f"`torch.autograd.gradcheck` {remark}" in only(check.probes).reason
    assert len(check.findings) == (factor != 1)


def test_a_jacobian_that_is_too_large_leaves_the_directional_verdict():
    result = only(watch(GradCheck(modules="head", exhaustive=True, max_elements=1000), Classifier(), steps=1).probes)
    assert result.verdict == "passed"
    assert "Jacobian is larger than `max_elements=1000`" in result.reason


def test_a_name_that_matches_nothing_raises_before_the_first_step():
    model = Classifier()
    with pytest.raises(ValueError, match=r"`encodr` in `modules` matches no submodule; did you mean `encoder`"):
        fit(model, GradCheck(modules=["head", "encodr"]))
    assert model.global_step == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("modules", [0.5]),
        ("modules", ""),
        ("every_n_steps", 0),
        ("max_seconds", -1),
        ("max_elements", 0.5),
        ("exhaustive", 1),
        ("max_routine_elements", 0),
    ],
)
def test_a_bad_setting_raises_at_once(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        GradCheck(**{name: value})


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 has no gradient for what a branch closes over")
def test_a_batch_that_runs_uncompiled_leaves_torch_cond_as_it_is():
    class Branching(Classifier):
        def forward(self, x):
            hidden = self.encoder(x)
            return torch.cond(hidden.sum() > 0, lambda h: self.head(h), lambda h: self.head(-h), (hidden,))

    def run(*callbacks):
        L.seed_everything(0, verbose=False)
        model = Branching()
        model.spare = nn.Linear(2, 2)  # never called, so it is looked for in batches that run uncompiled
        return fingerprint(fit(model, *callbacks, steps=3))

    assert run(GradCheck(modules="spare")) == run()


@pytest.mark.parametrize(("depth", "at_zero", "probes"), [(1, False, 2), (20, False, 1), (20, True, 2)])
def test_a_second_round_waits_for_its_share_of_the_time_unless_it_is_cheap_or_needed(depth, at_zero, probes):
    model = Classifier()
    model.encoder.extend(torch.nn.Identity() for _ in range(depth))
    if at_zero:
        torch.nn.init.zeros_(model.head.weight)
    assert len(watch(GradCheck(), model, steps=110).probes) == probes


@pytest.mark.parametrize("named", [False, True])
def test_a_slow_probe_is_given_up_once_unless_it_was_asked_for(named, monkeypatch):
    monkeypatch.setattr("lightning_gradguard.evidence.probes._UNASKED_SECONDS", 0)
    monkeypatch.setattr("lightning_gradguard.evidence.probes._UNASKED_BATCHES", 0)
    probes = watch(GradCheck(modules=["head"] * named), Classifier(), steps=5).probes
    assert [(probe.verdict, "too long" in probe.reason) for probe in probes] == [
        ("passed", False) if named else ("inconclusive", True)
    ]
