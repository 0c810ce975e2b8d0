"""A small network whose loss each test writes itself, with the line at fault marked `# here`."""

import torch
from kit import marked_line, only
from torch import nn

from lightning_gradguard import explain

BODY = ("body.weight", "body.bias")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)


class Cases(list):
    """A decorator that collects functions `(net, x, y) -> loss` for `parametrize`."""

    def __call__(self, function):
        self.append(function)
        return function


def findings_of(case):
    net, x, y = Net(), torch.randn(12, 6), torch.arange(12) % 3
    return explain(net, lambda: case(net, x, y))


def blamed(case, code):
    """The only finding, which must be on the marked line."""
    finding = only(findings_of(case))
    assert finding.code == code, finding
    assert finding.location is not None, finding
    assert (finding.location.file, finding.location.line) == (case.__code__.co_filename, marked_line(case)), finding
    return finding
