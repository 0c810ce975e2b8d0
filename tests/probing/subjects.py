"""Modules and Functions, right and wrong, for the tests of probes and of GradCheck."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


class Cube(torch.autograd.Function):
    """Right with `factor=1`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3

    @staticmethod
    def backward(ctx, grad):  # here
        (x,) = ctx.saved_tensors
        return ctx.factor * 3 * x**2 * grad, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class OffsetEnergy(torch.autograd.Function):
    """Has a non-tensor argument, a constant that swallows float32 differences, and a float32 buffer in its backward."""

    @staticmethod
    def forward(ctx, x, weight, skip_last):
        ctx.save_for_backward(x)
        ctx.weight, ctx.skip_last = weight, skip_last
        return weight * x.sin().sum() + 1e7

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        slope = torch.zeros(x.shape, dtype=torch.float32)
        slope += x.cos()
        if ctx.skip_last:
            slope[:, -1] = 0
        return grad * ctx.weight * slope, None, None


class Apply(nn.Module):
    def __init__(self, function, *constants):
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, x):
        return self.function(x, *self.constants)


class PackedEncoder(nn.Module):
    def __init__(self, features=6, width=48):
        super().__init__()
        self.lstm = nn.LSTM(features, width, num_layers=3, dropout=0.5, batch_first=True)

    def forward(self, x, lengths):
        _, (hidden, _) = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return hidden[-1]


def function_with(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return Custom


def float32_only(forward):
    def kernel(x):
        assert x.dtype is torch.float32
        return forward(x)

    return kernel


class FrozenSlope(torch.autograd.Function):
    """Right in its first derivative only."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):  # here
        return grad * ctx.slope


class Adjoint(torch.autograd.Function):
    """Euler's method for `y' = sin y`, and for its adjoint backwards in time. With `factor=1`, a few percent off."""

    @staticmethod
    def forward(ctx, y, factor):
        for _ in range(12):
            y = y + y.sin() / 12
        ctx.save_for_backward(y)
        ctx.factor = factor
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        for _ in range(12):
            y, grad = y - y.sin() / 12, grad + grad * y.cos() / 12
        return ctx.factor * grad, None
