"""From Python 3.14 on annotations are functions, which run when asked and may name what was never imported."""

import enum
import gc
import sys
from typing import TYPE_CHECKING

import pytest
import torch
from probing.subjects import Apply
from torch import nn

from lightning_gradguard.probing.api import investigate, probe
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.source.search import assignments

if TYPE_CHECKING:
    from torch import Tensor


def unasked(layer):
    return investigate(Call(layer, (torch.randn(5, requires_grad=True),), {}), Budget(), asked=False)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_forward_may_name_a_type_that_only_a_checker_imports():
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden: Tensor) -> Tensor:
            return 2 * hidden

        @staticmethod
        def backward(ctx, grad: Tensor) -> Tensor:
            return grad

    result = probe(Wrong.apply, torch.randn(5, requires_grad=True))
    assert result.verdict == "failed", result
    assert "`hidden`" in result.reason


def test_an_annotated_enum_is_plain():
    class Slope(enum.Enum):
        factor: int
        STEEP = 2

    assert unasked(Apply(lambda x, slope: x.sin() * slope.value, Slope.STEEP)).verdict == "passed"


def test_the_copy_of_an_annotated_class_lets_go_of_its_tensors_at_once():
    class Banked(nn.Module):
        bank: torch.Tensor = torch.ones(1237)

        def forward(self, x):
            return x.sin() * self.bank[0]

    gc.disable()
    try:
        assert unasked(Banked()).verdict == "passed"
        banks = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.numel() == 1237]
    finally:
        gc.enable()
    assert len(banks) == 1


def test_the_annotations_of_a_class_are_no_method_of_it():
    class Bare(nn.Module):
        width: int

    class Other(nn.Module):
        def __init__(self):
            self.head = nn.Linear(2, 2)

    assert (len(assignments(Bare, "head")), len(assignments(Other, "head"))) == (0, 1)
