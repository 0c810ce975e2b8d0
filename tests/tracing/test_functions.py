"""The forward of a custom Function runs without a graph. That is no cut, however the Function is written."""

import pytest
import torch
import torch.nn.functional as F
from kit import only
from torch.autograd import Function
from tracing.planted import BODY, blamed, findings_of


def passing_on(function):
    def wrapper(*args):
        return function(*args)

    return wrapper


def with_context(decorate):
    class Plain(Function):
        @staticmethod
        @decorate
        def forward(ctx, x, layer):
            return layer(x)

    return Plain


def without_context(decorate):
    class Separate(Function):
        @staticmethod
        @decorate
        def forward(x, layer):
            return layer(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    return Separate


def nested(decorate):
    inner = with_context(decorate)

    class Outer(Function):
        @staticmethod
        def forward(ctx, x, layer):
            del ctx
            return inner.apply(x, layer)

    return Outer


def inherited(decorate):
    return type("Heir", (with_context(decorate),), {})


@pytest.mark.parametrize("decorate", [lambda function: function, passing_on, torch.compiler.disable])
@pytest.mark.parametrize("make", [with_context, without_context, nested, inherited])
def test_weights_that_a_function_is_not_given_are_lost_at_its_call(make, decorate):
    function = make(decorate)
    apply = function.apply

    @passing_on
    def loss(net, x, y):
        h = apply(x, net.body)
        return F.cross_entropy(net.head(h), y)

    finding = only(findings_of(loss))
    assert (finding.subjects, finding.location.source) == (BODY, "h = apply(x, net.body)")
    assert finding.label == f"`{function.__name__}` gives no gradient for this"


class Rounded(Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class Rounding:
    def __call__(self, ctx, x):
        return x.round()


class RoundedByAnObject(Rounded):
    forward = Rounding()


@pytest.mark.parametrize("function", [Rounded, RoundedByAnObject])
def test_a_cut_behind_a_function_is_blamed_and_not_the_function(function):
    def case(net, x, y):
        h = function.apply(net.body(x))
        h = h.tanh().detach()  # here
        return F.cross_entropy(net.head(h), y)

    assert blamed(case, "no-gradient").subjects == BODY
