"""What becomes of a NaN or Inf."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from statistics import median
from typing import Literal, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.names import clean
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import fetch, if_readable, stored_values, widened
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.tracing.nonfinite import Birth

_HISTORY = 100
_SKIPS_IN_A_ROW = 10
_COLLAPSED_SCALE = 2.0**-10

Key = TypeVar("Key")
Fate = Literal["applied", "dropped", "always dropped", "raised", "collapsed scale", "unused"]


@record
class NonFiniteStep:
    """A step that a NaN or Inf has spoilt. Once the weights are lost, no more are told of.

    Attributes:
        fate: An optimizer applies it; we drop this update, or every one; the step raised; the scaler gives up; or
            there is no optimizer.
        reached: The parameters whose gradient it reached, before any clipping spread it.
        birth: Where it arose, if a trace shows that.
        bad_fields: The parts of the step's batches that are not finite.
        growth: By how much the last finite gradient exceeded those of the start.
        optimizers: As of the last window, if there was one.
        loss_scale: The scaler's factor, if there is one.
        followed: The weights are sharded, so the next batches are traced in place of a replay.
        traced_at: The later step that showed its birth, if so.
    """

    fate: Fate
    reached: Sequence[str]
    birth: Birth | None = None
    bad_fields: Sequence[str] = ()
    growth: float = 0.0
    optimizers: Optimizers | None = None
    loss_scale: float | None = None
    followed: bool = False
    traced_at: int | None = None


@record
class DiscardedGradient:
    """The user's code has removed a NaN or Inf from these parameters' gradients before the update."""

    reached: Sequence[str]


@record
class SpoiledBuffers:
    """The buffers that hold a NaN. They are read only in a window that had one, or had a batch without gradients."""

    names: Sequence[str]


class NormHistory:
    """Follows the norm of the whole gradient.

    Attributes:
        bad_in_a_row: How many of the latest were not finite.
    """

    def __init__(self) -> None:
        self.bad_in_a_row = 0
        self._early: list[float] = []
        self._last = 0.0

    def note(self, norm: float) -> None:
        if not math.isfinite(norm):
            self.bad_in_a_row += 1
            return
        self.bad_in_a_row, self._last = 0, norm or self._last
        if len(self._early) < _HISTORY:
            self._early.append(norm)

    @property
    def growth(self) -> float:
        usual = median(self._early[: max(1, len(self._early) // 2)]) if self._early else 0
        return self._last / usual if usual > 0 else 0.0

    @property
    def turns_endless(self) -> bool:
        return self.bad_in_a_row == _SKIPS_IN_A_ROW

    def has_collapsed(self, scale: float) -> bool:
        """Whether a scaler's overflows are no longer the ordinary ones."""
        return scale < _COLLAPSED_SCALE or (scale < 1 and self.bad_in_a_row >= _SKIPS_IN_A_ROW)


def read_buffers(module: nn.Module) -> SpoiledBuffers:
    buffers = [(clean(name), buffer) for name, buffer in module.named_buffers() if not is_lazy(buffer)]
    return SpoiledBuffers(holding(Tensor.isnan, buffers))


def bad_fields(batches: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(holding(is_not_finite, [each for data in batches for each in _fields(data, "batch")])))


def is_not_finite(values: Tensor) -> Tensor:
    return ~values.isfinite()


def holding(test: Callable[[Tensor], Tensor], tensors: Iterable[tuple[Key, Tensor]]) -> list[Key]:
    """The keys of the tensors with an element that passes the test, after one wait."""

    def flag(tensor: Tensor) -> Tensor:
        return test(widened(stored_values(tensor.detach()))).any()

    smooth = [(key, tensor) for key, tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    flags = [(key, found) for key, tensor in smooth if (found := if_readable(flag, tensor)) is not None]
    return [key for (key, _), found in zip(flags, fetch([found for _, found in flags]), strict=True) if found]


def _fields(data: object, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        yield path, data
    elif isinstance(data, Mapping):
        for key, item in data.items():
            yield from _fields(item, f"{path}[{key!r}]")
    elif is_dataclass(data) or hasattr(data, "_fields"):
        for name in [part.name for part in fields(data)] if is_dataclass(data) else data._fields:
            yield from _fields(getattr(data, name), f"{path}.{name}")
    elif isinstance(data, list | tuple):
        for index, item in enumerate(data):
            yield from _fields(item, f"{path}[{index}]")
