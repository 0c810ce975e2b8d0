"""The six kinds of fault, and the code and line that a right answer to each has."""

import inspect
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from architectures import Task
from places import Place, rewritten
from torch import Tensor

CODES = {
    "detach": "no-gradient",
    "no_grad": "no-gradient",
    "numpy": "no-gradient",
    "left out": "stale-weights",
    "nan": "non-finite",
    "backward": "wrong-gradient",
}
_ADDED_LINES = {
    "detach": "{x} = {x}.detach()",
    "numpy": "{x} = torch.from_numpy({x}.detach().numpy().clip(-100, 100))",
    "nan": "{x} = {x} + torch.sqrt(0 * {x} + planted.radicand) - 1",
    "backward": "{x} = Squash.apply({x}, planted.slope)",
}
_WRONG_SLOPES: list[Callable[[Tensor], Tensor]] = [
    lambda y: y * y - 1,
    lambda y: 2 * (1 - y * y),
    lambda y: 1 - y,
    lambda y: 1 + y * y,
]


class Squash(torch.autograd.Function):
    """A tanh whose slope should be `1 - y * y`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
        y, ctx.slope = x.tanh(), slope
        ctx.save_for_backward(y)
        return y.clone()  # some models go on in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.slope(*ctx.saved_tensors), None


class Planted(L.Callback):
    """What the added lines read. From a random step on, a root is NaN (of -1) or has no derivative (of 0)."""

    def __init__(self, chance: random.Random) -> None:
        self.radicand, self.slope = 1, chance.choice(_WRONG_SLOPES)
        self._onset, self._bad_radicand = chance.randrange(20), chance.choice([-1, 0])

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == self._onset:
            self.radicand = self._bad_radicand


class Fault(NamedTuple):
    file: str
    line: int
    description: str
    left_out: tuple[str, ...] = ()


def leave_out(learning: list[str], chance: random.Random) -> Fault:
    layer = chance.choice(list(dict.fromkeys(name.rpartition(".")[0] for name in learning)))
    left_out = tuple(name for name in learning if name.rpartition(".")[0] == layer)
    return Fault(*_line_of(Task.configure_optimizers, "AdamW("), layer, left_out)


@contextmanager
def plant(kind: str, place: Place, planted: Planted) -> Iterator[Fault]:
    def edit(statement: list[str], indent: str) -> list[str]:
        if kind == "no_grad":
            return [f"{indent}with torch.no_grad():", *(f"    {line}" for line in statement)]
        return [*statement, indent + _ADDED_LINES[kind].format(x=place.variable)]

    place.function.__globals__.update(planted=planted, Squash=Squash)
    description = f"`{place.variable}` of {place.kind.__name__}.{place.method}, line {place.first}"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(place.function.__code__.co_filename).name)
        with rewritten(place, edit, copy):
            if kind == "backward":
                yield Fault(*_line_of(Squash.backward, "def backward"), description)
            else:
                yield Fault(str(copy), place.first if kind == "no_grad" else place.last + 1, description)


def _line_of(function: Callable[..., Any], text: str) -> tuple[str, int]:
    lines, first = inspect.getsourcelines(function)
    return inspect.getfile(function), next(first + offset for offset, line in enumerate(lines) if text in line)
