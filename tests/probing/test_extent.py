"""What `probe` covers besides the first derivatives of tensors that require a gradient, in float64."""

import pytest
import torch
from kit import marked_line
from probing.subjects import Adjoint, Apply, Cube, FrozenSlope, float32_only, function_with
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradCheck, probe
from lightning_gradguard.probing.api import investigate
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.limits import Budget

SECOND_ORDER = GradCheck(second_order=True)


def test_a_plain_input_is_checked_beside_the_weights_and_only_a_pass_is_true():
    right, wrong = (nn.Sequential(Apply(Cube.apply, factor), nn.Linear(4, 2)) for factor in (1, -1))
    x = torch.randn(3, 4)
    results = [probe(right, x), probe(wrong, x), probe(torch.round, x)]
    assert [result.verdict for result in results] == ["passed", "failed", "inconclusive"]
    assert (list(map(bool, results)), x.requires_grad) == ([True, False, False], False)


class Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target):
        ctx.save_for_backward(x - target)
        return (x - target) ** 2

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0], None


def test_a_gradient_of_none_is_named_and_fails_where_one_is_required():
    x, target = torch.randn(2, 5)
    result = probe(Distance, x, target)
    assert (result.verdict, "input `target` gets no gradient" in result.reason) == ("passed", True)
    assert "`target` is missing" in probe(Distance, x, target.clone().requires_grad_()).reason
    assert probe(function_with(torch.sin, lambda x, grad: None), x).verdict == "failed"


def test_masks_and_class_weights_do_not_keep_the_rest_from_passing():
    x, causal = torch.randn(4, 4), torch.ones(4, 4).triu(1)
    for mask in (torch.finfo(torch.float32).min * causal, causal.neg().add(1).log()):
        assert probe(lambda x, mask: (x + mask).softmax(1), x, mask)
    assert probe(lambda x, mask: x.masked_fill(mask == 0, 0.0), x, causal)
    result = probe(F.cross_entropy, x, torch.arange(4), weight=torch.rand(4))
    assert (result.verdict, "input `weight` could not be checked" in result.reason) == ("passed", True)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "passed"), (2, "failed")])
def test_masked_scores_do_not_drown_the_others(factor, verdict):
    def scores(x):
        return Cube.apply(x, factor).masked_fill(torch.eye(4).bool(), -torch.finfo(x.dtype).max)

    assert probe(scores, torch.randn(4, 4)).verdict == verdict


def test_a_nan_fails_where_the_forward_is_smooth_and_only_there():
    root = function_with(lambda x: x.abs().sqrt(), lambda x, grad: grad / 2 / x.sqrt())
    x = torch.randn(20)
    assert "not finite, although the forward is smooth" in probe(root, x).reason
    assert "`Custom`, called by `1`" in probe(nn.Sequential(nn.Tanh(), Apply(root.apply)), x).reason
    assert probe(lambda x: torch.where(x > 0, x.sqrt(), x), x).verdict == "failed"
    edges = [probe(root, x.relu()), probe(torch.sqrt, x), probe(lambda x: x.square().sum().sqrt(), 0 * x)]
    assert {result.verdict for result in edges} == {"inconclusive"}


@pytest.mark.parametrize("target", [nn.Linear(2, 2), torch.tanh, F.softplus, FrozenSlope, lambda x: x])
def test_a_mistyped_keyword_raises(target):
    with pytest.raises(TypeError, match="passes its keywords on"):
        probe(target, inptu=torch.randn(3, 2))


def test_another_type_error_is_inconclusive():
    assert probe(lambda x, scale: x * len(scale), torch.randn(3), scale=2).verdict == "inconclusive"


def test_a_check_probes_within_its_own_limits():
    assert "`max_elements=3`" in GradCheck(max_elements=3).probe(torch.sin, torch.randn(4)).reason


@pytest.mark.parametrize(
    "target",
    [
        torch.relu,
        lambda x: Cube.apply(x, 1),
        function_with(torch.relu, lambda x, grad: grad * (x > 0)),
        function_with(lambda x: 2 * x, lambda x, grad: 2 * grad),
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.GELU()),
    ],
)
def test_right_second_derivatives_pass(target):
    result = SECOND_ORDER.probe(target, torch.randn(3, 4))
    assert (result.verdict, "second derivatives agree" in result.reason) == ("passed", True)


@pytest.mark.parametrize(
    "target",
    [
        FrozenSlope,
        function_with(lambda x: 2 * x, lambda x, grad: 2 * grad.detach()),
        function_with(torch.sin, lambda x, grad: torch.from_numpy((grad * x.cos()).detach().numpy())),
    ],
)
def test_a_backward_that_autograd_cannot_follow_fails_only_in_second_order(target):
    x = torch.randn(3, 4)
    assert (probe(target, x).verdict, SECOND_ORDER.probe(target, x).verdict) == ("passed", "failed")


def test_a_lost_second_derivative_is_blamed_on_its_function():
    result = SECOND_ORDER.probe(nn.Sequential(nn.Linear(4, 4), Apply(FrozenSlope.apply)), torch.randn(3, 4))
    assert result.reason.endswith(f"subjects.py:{marked_line(FrozenSlope)})")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "passed"), (1.1, "failed")])
def test_a_function_that_insists_on_float32_is_judged_in_it(factor, verdict):
    result = probe(function_with(float32_only(torch.sin), lambda x, grad: factor * grad * x.cos()), torch.randn(8, 8))
    assert (result.verdict, "in float32" in result.reason) == (verdict, True)


@pytest.mark.parametrize("seed", range(5))
def test_kinks_and_rounding_in_float32_are_no_failure(seed):
    torch.manual_seed(seed)
    kinked = function_with(float32_only(torch.relu), lambda x, grad: grad * (x > 0))
    swamped = function_with(float32_only(lambda x: x.sin().sum() + 1e5), lambda x, grad: grad * x.cos())
    assert "failed" not in {probe(each, torch.randn(32, 32)).verdict for each in (kinked, swamped)}


def test_a_branch_that_only_float32_takes_is_checked():
    branching = function_with(torch.sin, lambda x, grad: grad * (x if x.dtype is torch.float32 else x.cos()))
    result = probe(branching, torch.randn(8))
    assert (result.verdict, "in float64 it is right" in result.reason) == ("failed", True)


def summed_in_chunks(x):
    total = 0
    for chunk in x:
        total = total + chunk.sin()
    return total


@pytest.mark.parametrize(
    ("forward", "factor", "approximate"),
    [(torch.sin, 1.003, True), (torch.sin, 1.02, False), (summed_in_chunks, 1.02, False)],
)
def test_only_an_error_of_the_size_of_rounding_is_approximate(forward, factor, approximate):
    function = function_with(forward, lambda x, grad: factor * grad * x.cos())
    judgement = investigate(Call(function.apply, (torch.randn(8, 8, requires_grad=True),), {}), Budget())
    assert (judgement.verdict, judgement.approximate) == ("failed", approximate)


@pytest.mark.parametrize(("factor", "approximate"), [(1, True), (1.5, False)])
def test_a_solver_may_be_off_by_a_few_percent(factor, approximate):
    judgement = investigate(Call(Adjoint.apply, (torch.randn(8, 8, requires_grad=True), factor), {}), Budget())
    assert (judgement.verdict, judgement.approximate) == ("failed", approximate)
