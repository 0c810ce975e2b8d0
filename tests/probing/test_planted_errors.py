"""Errors planted in the backward of a dense layer, against the directional test and torch's full check."""

import math
import random

import pytest
import torch

from lightning_gradguard.probing.api import investigate
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.exhaustive import jacobians_agree
from lightning_gradguard.probing.limits import Budget

# Factors on the gradients of the input, the weight and the bias.
RIGHT = (1, 1, 1)
ERRORS = {"sign": (-1, 1, 1), "two percent": (1.02, 1, 1), "bias only": (1, 1, 1.02)}
DRAWS = 20


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, factors):
        out = (x @ weight.T + bias).tanh()
        ctx.save_for_backward(x, weight, out)
        ctx.factors = factors
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, out = ctx.saved_tensors
        grad = grad * (1 - out**2)
        right = (grad @ weight, grad.T @ x, grad.sum(0))
        return *(factor * gradient for factor, gradient in zip(ctx.factors, right, strict=True)), None


def dense(width, factors, outputs=None, rows=4):
    outputs = outputs or width
    tensors = torch.randn(rows, width), torch.randn(outputs, width) / math.sqrt(width), 0.1 * torch.randn(outputs)
    return Call(Dense.apply, (*(tensor.requires_grad_() for tensor in tensors), factors), {})


def verdicts(factors, seed):
    """At widths from 8 to 1,024, on either side of the layer; the other side is kept small for speed."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    for width in [8, 1024, *(round(2 ** draw.uniform(3, 10)) for _ in range(DRAWS - 2))]:
        inputs, outputs = draw.sample([width, min(width, 16)], 2)
        yield investigate(dense(inputs, factors, outputs), Budget()).verdict


@pytest.mark.parametrize(("seed", "error"), list(enumerate(ERRORS)))
def test_at_least_95_percent_of_planted_errors_are_caught(seed, error):
    assert list(verdicts(ERRORS[error], seed)).count("failed") >= 0.95 * DRAWS


def test_the_right_backward_always_passes():
    assert set(verdicts(RIGHT, seed=7)) == {"passed"}


def test_the_subtlest_error_is_caught_at_full_size():
    torch.manual_seed(0)
    assert investigate(dense(1024, ERRORS["bias only"]), Budget()).verdict == "failed"


@pytest.mark.parametrize("factors", [RIGHT, *ERRORS.values()])
def test_the_directional_test_agrees_with_the_whole_jacobian(factors):
    torch.manual_seed(0)
    call = dense(5, factors, rows=2)
    assert (investigate(call, Budget()).verdict == "passed") == jacobians_agree(call, Budget()) == (factors == RIGHT)


def test_the_whole_jacobian_shows_a_wrong_entry_that_large_ones_hide():
    class Lopsided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * torch.tensor([1e6, 1.0])

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.tensor([1e6, 1.1])

    call = Call(Lopsided.apply, (torch.tensor([1e-3, 2e-3], requires_grad=True),), {})
    assert [investigate(call, Budget(), exhaustive=flag).verdict for flag in (False, True)] == ["passed", "failed"]


@pytest.mark.parametrize("function", [torch.relu, lambda x: x.sin().sum() + 1e7, lambda x: x + torch.eye(4)[0].log()])
def test_the_whole_jacobian_is_not_fooled_by_kinks_constants_or_masks(function):
    assert jacobians_agree(Call(function, (torch.zeros(4, requires_grad=True),), {}), Budget())
