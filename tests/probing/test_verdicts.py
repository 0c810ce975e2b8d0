import numpy as np
import pytest
import torch
from kit import marked_line
from probing.subjects import Apply, Cube, OffsetEnergy, PackedEncoder, Reverse, function_with
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from lightning_gradguard.probing.api import probe


def attached(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()


def assert_verdict(result, verdict, *phrases):
    assert result.verdict == verdict, result
    for phrase in phrases:
        assert phrase in result.reason


def sine_in_numpy(x):
    return torch.from_numpy(np.sin(x.detach().numpy().astype(np.float32))).to(x.dtype)


CORRECT = {
    "convolution with a bias that is cancelled": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        attached(4, 2, 6, 6),
    ),
    "transformer with dropout": lambda: (nn.TransformerEncoderLayer(8, 2, 16), attached(5, 3, 8)),
    "spectral norm": lambda: (nn.utils.spectral_norm(nn.Linear(4, 4)).eval(), attached(3, 4)),
    "parametrisation": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), attached(3, 4)),
    "sparse gradient": lambda: (nn.Embedding(9, 4, sparse=True), torch.randint(9, (6,))),
    "complex": lambda: (lambda z: torch.fft.fft(z * z.conj() + z), attached(8, dtype=torch.complex64)),
    "casts to float32": lambda: (lambda x: x.float().softmax(-1, dtype=torch.float32) @ torch.eye(4), attached(3, 4)),
    "masks with -inf": lambda: (lambda x: x.masked_fill(x < 0, -torch.inf).tanh() + x.log_softmax(0), attached(9)),
    "returns -inf": lambda: (lambda x: (2 * x).masked_fill(x < 0, -torch.inf), attached(9)),
    "on a kink": lambda: (torch.relu, torch.zeros(20, requires_grad=True)),
    "on a tie": lambda: (lambda x: x.max(1).values, torch.ones(3, 4, requires_grad=True)),
    "works in place on its input": lambda: (lambda x: x.mul_(2).sin(), attached(5)),
    "returns a distribution": lambda: (lambda x: {"q": torch.distributions.Normal(x.sin(), x.exp())}, attached(5)),
    "draws from numpy": lambda: (lambda x: x * np.random.rand() * torch.rand(5), attached(5)),
    "float32 inside numpy": lambda: (function_with(sine_in_numpy, lambda x, grad: grad * x.cos()), attached(50)),
    "harmless detach": lambda: (lambda x: (x - x.max().detach()).softmax(0), attached(5)),
    "checkpointed": lambda: (lambda x: checkpoint(lambda y: F.dropout(y).sin(), x, use_reentrant=False), attached(9)),
    "half precision": lambda: (nn.Linear(4, 4).bfloat16(), attached(3, 4, dtype=torch.bfloat16)),
    "compiled module": lambda: (torch.compile(nn.Linear(4, 4)), attached(3, 4)),
    "compiled function": lambda: (torch.compile(lambda x: x.sin()), attached(3, 4)),
    "nothing requires a gradient": lambda: (F.mse_loss, torch.randn(4), torch.randn(4)),
}


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_backward_passes(case):
    assert_verdict(probe(*CORRECT[case]()), "passed")


def test_a_packed_lstm_with_dropout_passes():
    encoder, x, lengths = PackedEncoder(), attached(256, 8, 6), torch.randint(1, 9, (256,))
    assert_verdict(probe(encoder, x, lengths=lengths), "passed", "13 tensors")
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    assert_verdict(probe(encoder.lstm, packed), "passed", "13 tensors")


def test_an_embedding_and_the_linear_that_it_feeds_pass():
    embedding, linear, indices = nn.Embedding(20, 8), nn.Linear(8, 3), torch.randint(20, (4, 5))
    assert_verdict(probe(embedding, indices), "passed", "parameter `weight`")
    assert_verdict(probe(linear, embedding(indices)), "passed", "3 tensors")


def test_a_large_constant_neither_fails_a_right_function_nor_hides_a_wrong_one():
    x = attached(4, 32)
    assert OffsetEnergy.apply(x + 1e-4, 0.8, False) == OffsetEnergy.apply(x - 1e-4, 0.8, False)
    assert_verdict(probe(OffsetEnergy.apply, x, 0.8, False), "passed")
    assert_verdict(probe(OffsetEnergy.apply, x, 0.8, True), "failed", "input `x`")


@pytest.mark.parametrize(
    ("backward", "pattern"),
    [
        (lambda x, grad: -grad * x.cos(), "has its sign flipped"),
        (lambda x, grad: 1.02 * grad * x.cos(), "is 1.02 times what it should be"),
        (lambda x, grad: x.cos(), "ignores the incoming gradient"),
        (lambda x, grad: None, "is missing"),
        (lambda x, grad: 0 * grad, "is zero"),
        (lambda x, grad: grad * x.sin(), "is off by about"),
    ],
)
def test_a_failure_names_its_pattern(backward, pattern):
    result = probe(function_with(torch.sin, backward), attached(6, 5))
    assert_verdict(result, "failed", f"the gradient of input `x` {pattern}")
    assert result.subject == "Custom"


def test_a_failure_names_the_deepest_module_and_the_line_of_the_backward():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Apply(Cube.apply, 1), Apply(Cube.apply, 0.5)))
    result = probe(model, torch.randn(3, 4))
    assert_verdict(result, "failed", "0.5 times", "`Cube`", "`1.1`", f"subjects.py:{marked_line(Cube)})")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="on torch 2.6 such a probe is inconclusive")
def test_a_library_operator_is_blamed_at_its_registered_backward():
    @torch.library.custom_op("gradguard_tests::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    def backward(ctx, grad):  # here
        return grad * ctx.saved_tensors[0]

    square.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    assert_verdict(probe(square, attached(5)), "failed", "0.5 times", f"test_verdicts.py:{marked_line(backward)})")


@pytest.mark.parametrize("width", [8, 256])
def test_a_small_error_in_one_bias_is_caught(width):
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, Cube.apply(self.bias, 1.02))

    assert_verdict(probe(nn.Sequential(Layer(width, width), nn.Tanh()), attached(8, width)), "failed", "1.02 times")


def test_a_wrong_backward_of_float32_numpy_code_fails():
    wrong = function_with(sine_in_numpy, lambda x, grad: -grad * x.cos())
    assert_verdict(probe(wrong, attached(50)), "failed")


def test_a_write_through_data_is_no_stop_gradient():
    def doubled_behind_autograd(x):
        y = x.sin()
        y.data.mul_(2)
        return y

    result = probe(nn.Sequential(nn.Linear(4, 4), Apply(doubled_behind_autograd)), attached(3, 4))
    assert_verdict(result, "failed", "0.5 times", "in `1`")


@pytest.mark.parametrize("deliberate", [Reverse.apply, lambda x: x * x.detach()])
def test_a_deliberate_mismatch_does_not_excuse_a_wrong_backward_beside_it(deliberate):
    assert_verdict(probe(lambda x: Cube.apply(deliberate(x), 3), attached(6)), "failed", "`Cube`")


def scaled_under_no_grad(x):
    with torch.no_grad():
        norm = x.norm()
    return x / norm


def reversed_by_hook(x):
    x = x.clone()
    x.register_hook(torch.neg)
    return x


UNDECIDED = {
    "detach": (lambda x: x + (x.round() - x).detach(), "stops a gradient on purpose at"),
    "data": (lambda x: x * x.data, "stops a gradient on purpose at"),
    "item": (lambda x: x / x.norm().item(), "stops a gradient on purpose at"),
    "no_grad": (scaled_under_no_grad, "stops a gradient on purpose at"),
    "straight-through": (function_with(torch.sign, lambda x, grad: grad), "is flat in input `x`"),
    "reversal": (Reverse, "returns input `x` unchanged"),
    "around a reversal": (lambda x: Reverse.apply(x.sin()).exp(), "it calls `Reverse`"),
    "around a reversing hook": (nn.Sequential(Apply(reversed_by_hook), nn.Tanh()), "it calls `0`"),
    "padding": (lambda x: F.embedding(torch.arange(4), x, padding_idx=0), "`padding_idx`"),
    "gamma sample": (lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(), "right on average"),
    "beta sample": (lambda x: torch.distributions.Beta(x.exp(), 1.0).rsample(), "right on average"),
    "eigh": (lambda x: torch.linalg.eigh(x[:3]).eigenvalues, "symmetric"),
    "cholesky": (lambda x: torch.linalg.cholesky(x[:3] + 9 * torch.eye(3)), "symmetric"),
    "lazy": (nn.LazyLinear(2), "`weight` has no values yet"),
    "unseeded randomness": (lambda x: x * np.random.default_rng().random(), "randomness"),
    "zero gradient": (torch.round, "zero here"),
    "swamped": (lambda x: x.sin().sum() + 1e18, "too small to measure"),
    "no differentiable output": (torch.argmax, "returns no tensor"),
    "exception": (lambda x: x @ x, "raises `RuntimeError`"),
}


@pytest.mark.parametrize("case", UNDECIDED)
def test_what_cannot_be_decided_is_inconclusive_with_the_reason(case):
    target, reason = UNDECIDED[case]
    assert_verdict(probe(target, attached(4, 3)), "inconclusive", reason)


def test_so_is_an_infinite_gradient_at_a_pole():
    assert_verdict(probe(lambda x: x.abs().sqrt(), torch.arange(4.0)), "inconclusive", "not finite at these values")


@pytest.mark.parametrize("levels", [1, 2**8, 2**16])
def test_a_quantiser_with_a_clipped_backward_is_inconclusive(levels):
    quantise = function_with(lambda x: (levels * x).round() / levels, lambda x, grad: grad * (x.abs() < 1))
    model = nn.Sequential(nn.Linear(16, 64), Apply(quantise.apply), nn.Tanh())
    assert_verdict(probe(model, torch.randn(32, 16)), "inconclusive")


def test_the_power_iteration_of_spectral_norm_is_a_stop_gradient():
    assert_verdict(probe(nn.utils.spectral_norm(nn.Linear(5, 5)), attached(8, 5)), "inconclusive", "stops a gradient")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_inconclusive():
    assert_verdict(probe(torch.jit.script(nn.Linear(3, 3)), attached(2, 3)), "inconclusive", "TorchScript")


def test_a_forward_that_renormalises_its_weights_is_inconclusive():
    assert_verdict(probe(nn.Embedding(5, 8, max_norm=1.0), torch.arange(5)), "inconclusive", "rewrites")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_no_verdict(context):
    right, wrong = (nn.Sequential(nn.Linear(4, 4), Apply(Cube.apply, factor)) for factor in (1, 2))
    with context():
        x = torch.randn(3, 4)
        assert [probe(right, x).verdict, probe(wrong, x).verdict] == ["passed", "failed"]


@pytest.mark.parametrize(("target", "named"), [(torch.ones(2), "a `Tensor`"), (nn.Linear, "the class `Linear`")])
def test_a_target_that_cannot_be_probed_raises(target, named):
    with pytest.raises(TypeError, match=named):
        probe(target, torch.ones(2))


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient")
def test_a_right_function_that_float32_would_fail_says_why():
    x = attached(4, 5)
    assert not torch.autograd.gradcheck(OffsetEnergy.apply, (x, 0.8, False), raise_exception=False)
    assert_verdict(probe(OffsetEnergy, x, 0.8, False), "passed", "fail in float32", "an output of 1e+07 is rounded")
    assert_verdict(probe(lambda x: x - 100, x + 100), "passed", "fail in float32", "input `x` reaches 1e+02")


def test_nothing_is_said_of_float32_where_it_would_pass_or_is_not_used():
    assert "float32" not in probe(torch.neg, torch.zeros(3)).reason
    assert "float32" not in probe(OffsetEnergy, attached(4, 5, dtype=torch.float64), 0.8, False).reason


def test_a_backward_that_recomputes_a_module_is_credited_with_its_parameters():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x, layer
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                ctx.layer(x).backward(grad)
            return x.grad, None

    assert_verdict(probe(Recompute, attached(3, 4), nn.Linear(4, 2)), "passed", "3 tensors")
