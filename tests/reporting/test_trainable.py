"""The summary says what trains."""

import pytest
import torch
from kit import Classifier, fit
from torch import nn

from lightning_gradguard import GradGuard


class Blocks(Classifier):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(40, 40), nn.LayerNorm(40)) for _ in range(14)]
        self.encoder = nn.Sequential(nn.Linear(8, 40), *blocks)
        self.head, self.teacher = nn.Linear(40, 3), nn.Linear(8, 5)


@pytest.mark.parametrize(
    ("trains", "lines"),
    [
        (lambda name: True, ["trainable: all 24.6k weights"]),
        (lambda name: "teacher" not in name, ["trainable: over 99% of 24.6k weights: all but `teacher`"]),
        (lambda name: name.startswith("head"), ["trainable: 0.5% of 24.6k weights: `head`"]),
        (
            lambda name: name.count(".") == 3 and name.split(".")[2] == "1",
            ["trainable: 4.6% of 24.6k weights: 14 of `encoder.*.*`", "the output layer `head` is frozen"],
        ),
    ],
)
def test_in_a_line_or_two(trains, lines, capsys):
    model = Blocks()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name))
    fit(model, GradGuard(), steps=2)
    assert [line.strip() for line in capsys.readouterr().err.splitlines()][-len(lines) :] == lines


def test_each_frozen_layer_that_may_be_the_output_is_named():
    model = Classifier()
    model.teacher = torch.nn.Linear(16, 3)
    model.spare = torch.nn.Parameter(torch.zeros(999_500))
    for part in (model.head, model.teacher, model.spare):
        part.requires_grad_(False)
    fit(model, guard := GradGuard(), steps=2)
    assert guard.summary().trains == [
        "trainable: 0.014% of 1M weights: `encoder`",
        "the output layer `head` or `teacher` is frozen",
    ]
