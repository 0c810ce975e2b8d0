"""Whether a checkpoint holds what training has changed, and whether a resume has put it back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.names import clean
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import spread_samples
from lightning_gradguard.evidence.parameters import Floats, ParameterTable

_ELEMENTS = 16
_NO_WEIGHTS = ("optimizer_states", "lr_schedulers", "loops")
_DEPTH = 6
# Of the size of the values: what a cast to half precision changes, and what sets apart unrelated ones.
_ROUNDING, _UNRELATED = 0.005, 0.5


@record
class Saved:
    """A checkpoint has been written, and all hooks have had their say.

    Attributes:
        absent: The parameters and buffers that training has changed, and that it holds under no name.
    """

    absent: Sequence[str]


@record
class Restored:
    """The first batch after a resume. Both have only parameters that an optimizer holds.

    Attributes:
        different: Those that the checkpoint has under their name, with other values.
        absent: Those that it does not have under their name. Neither kind has values that are anywhere in it.
    """

    different: Sequence[str]
    absent: Sequence[str]


class _Sample(NamedTuple):
    name: str
    size: int
    values: Floats

    def is_like(self, other: _Sample, share: float) -> bool:
        if self.size != other.size or self.values.shape != other.values.shape:
            return False
        return not np.linalg.norm(self.values - other.values) > share * np.linalg.norm(other.values)


class Contents(NamedTuple):
    """A few elements of each tensor of a checkpoint, and whether it restores the optimizers too."""

    samples: Sequence[_Sample]
    continues: bool


class CheckpointReader:
    """The module's own hook runs after those of the callbacks, so a checkpoint is examined at the loop's next call."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._buffers = model, {each.name: each for each in _samples(_persistent_buffers(model))}
        self._trained: set[str] = set()
        self.unexamined: Mapping[str, Any] | None = None

    def note_trained(self, names: Sequence[str]) -> None:
        self._trained.update(names)

    def examine(self, table: ParameterTable) -> Saved | None:
        checkpoint, self.unexamined = self.unexamined, None
        return None if checkpoint is None else Saved(self._lost(checkpoint, table))

    def _lost(self, checkpoint: Mapping[str, Any], table: ParameterTable) -> Sequence[str]:
        """Looks by name, then by memory, and only then by value."""
        expected, named = [*self._trained, *self._buffers], checkpoint.get("state_dict")
        if isinstance(named, Mapping) and all(isinstance(named.get(name), Tensor) for name in expected):
            return ()
        held, everything = dict(_tensors_in(checkpoint)), table.named() | _persistent_buffers(self._model)
        places = {_place(tensor) for tensor in held.values()}
        unnamed = (name for name in expected if name in everything and name not in held)
        absent = {name for name in unnamed if _place(everything[name]) not in places}
        if not absent:
            return ()
        own = {_place(tensor) for tensor in everything.values()}
        others = {name: each for name, each in held.items() if _place(each) not in own and each.is_floating_point()}
        copies, live = _samples(others), _samples(everything)
        # Tensors that the model does not have may hold the same in another form, merged or quantised.
        if not all(any(copy.is_like(each, _ROUNDING) for each in live) for copy in copies if "/" not in copy.name):
            return ()
        return [
            each.name
            for each in live
            if each.name in absent and not any(copy.is_like(each, _ROUNDING) for copy in copies)
            if each.name in self._trained or not each.is_like(self._buffers[each.name], 0)
        ]


def contents_of(checkpoint: Mapping[str, Any]) -> Contents:
    return Contents(_samples(dict(_tensors_in(checkpoint))), bool(checkpoint.get("optimizer_states")))


def compare_restored(contents: Contents, trained: Mapping[str, Tensor], exact: bool) -> Restored:
    """Unless ``exact``, an optimizer may keep other weights for training than for saving."""
    by_name = {each.name: each for each in contents.samples}
    lost = [
        live.name
        for live in _samples(trained)
        if live.name not in by_name or not live.is_like(by_name[live.name], _ROUNDING if exact else _UNRELATED)
        if not any(live.is_like(each, _ROUNDING) for each in contents.samples)
    ]
    # Whoever drops the optimizers' state means to start something new.
    absent = [name for name in lost if name not in by_name and contents.continues]
    return Restored([name for name in lost if name in by_name], absent)


def _tensors_in(checkpoint: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Those of the ``state_dict`` by their names, and all others by a path with slashes."""
    for key, value in checkpoint.items():
        if key == "state_dict" and isinstance(value, Mapping):
            yield from ((clean(str(name)), each) for name, each in value.items() if isinstance(each, Tensor))
            value = {name: each for name, each in value.items() if not isinstance(each, Tensor)}
        if key not in _NO_WEIGHTS:
            value = torch.tensor(value, device="cpu") if isinstance(value, float) else value
            yield from _nested(value, f"/{key}", _DEPTH)


def _nested(value: object, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    value = dict(value.named_parameters()) | dict(value.named_buffers()) if isinstance(value, nn.Module) else value
    if isinstance(value, Tensor):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, Tensor | nn.Module | dict | list | tuple):
                yield from _nested(each, f"{path}/{key}", depth - 1)


def _persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        clean(f"{owner}.{name}".lstrip(".")): buffer
        for owner, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    }


def _place(tensor: Tensor) -> object:
    try:
        return tensor.data_ptr(), tensor.numel()
    except (RuntimeError, ValueError):  # sparse and lazy tensors have no storage
        return id(tensor)


def _samples(tensors: Mapping[str, Tensor]) -> list[_Sample]:
    named = {name: each for name, each in tensors.items() if not is_lazy(each) and each.numel()}
    lengths, joined = spread_samples(list(named.values()), _ELEMENTS)
    parts = np.split(Pending(np.asarray, joined).result(), np.cumsum(lengths)[:-1])
    return [_Sample(name, each.numel(), part) for (name, each), part in zip(named.items(), parts, strict=False)]
