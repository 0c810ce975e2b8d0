"""Two calls that differ in one sample, and how far the difference gets."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.confinement import Confined
from lightning_gradguard.probing.copying import DataCopier, Path, tensors_in
from lightning_gradguard.probing.experiment import Surroundings
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.probing.sandbox import sandbox

_LEAK = 1e-4  # of the largest change
_ROUNDING_MARGIN = 16
# In elements. Beyond these, a copy on the CPU reads the original's tensors, and is stopped if it would write to one.
_SMALL, _MAX_COPIED = 65_536, 8_000_000


class Spread(enum.Enum):
    """Where a tensor differs between the two calls."""

    NOWHERE = enum.auto()
    OWN_SAMPLE = enum.auto()
    OTHER_SAMPLES = enum.auto()
    UNKNOWN = enum.auto()  # it differs, and has no axis of samples


@record
class Axis:
    """A guess at where the samples lie in a call's inputs."""

    position: int
    size: int


@record
class Trial:
    """A call of ``samples`` samples, and the same call with the sample at ``row`` replaced."""

    before: Call
    after: Call
    samples: int
    row: int

    def spread(self, before: Tensor, after: Tensor) -> Spread:
        if before.shape != after.shape:
            return Spread.UNKNOWN
        moved = changes(before, after)
        if not moved.any():
            return Spread.NOWHERE
        axes = [axis for axis, size in enumerate(moved.shape) if size == self.samples]
        for axis in axes:
            if not any(part.any() for row, part in enumerate(moved.unbind(axis)) if row != self.row):
                return Spread.OWN_SAMPLE
        return Spread.OTHER_SAMPLES if axes else Spread.UNKNOWN


def changes(before: Tensor, after: Tensor) -> Tensor:
    """Which elements differ by more than rounding."""
    if not before.numel() or not (before.is_floating_point() or before.is_complex()):
        return before != after
    distance = (before - after).abs().nan_to_num_(0.0, 0.0)
    floor = _LEAK * distance.max()
    rounding = before.abs().nan_to_num_(0.0, 0.0).mul_(_ROUNDING_MARGIN * torch.finfo(torch.float32).eps)
    return distance > rounding.clamp_(min=floor)


def axes_of(call: Call, counts: Sequence[int]) -> list[Axis]:
    """Where the samples may lie, if a batch has one of ``counts`` of them."""
    if _is_packed(call):  # its tensors only make sense together, and none has an axis of samples
        return []
    for tensor in tensors_in((call.args, call.kwargs)):
        axes = [Axis(position, size) for position, size in enumerate(tensor.shape[:2]) if size in counts]
        if axes:
            rows = len(tensor)
            stacked = rows not in counts and rows > 0 and any(rows % count == 0 for count in counts)
            return [Axis(0, rows)] * stacked + axes  # several views of each sample, one after the other
    return []


def resized(call: Call, axis: Axis, samples: int) -> Trial:
    """A trial on another number of samples, which also tells their axis from others of the same length."""
    # Order is kept, and a sample gives way to the one before it, so that sorted lengths stay sorted.
    picks = [index * axis.size // samples for index in range(samples)]
    row = next(index for index, pick in enumerate(picks) if pick)
    swapped = [picks[0] if index == row else pick for index, pick in enumerate(picks)]
    return Trial(_select(call, axis, picks), _select(call, axis, swapped), samples, row)


def whole(call: Call, axis: Axis) -> Trial:
    """A trial for a module that insists on its batch size."""
    first = next(each for each in tensors_in((call.args, call.kwargs)) if axis.size in each.shape[:2])
    swapped = first.to("cpu", copy=True)
    swapped.select(axis.position, 1).copy_(swapped.select(axis.position, 0))
    return Trial(call, call.with_tensors(lambda tensor, _: swapped if tensor is first else tensor), axis.size, 1)


def evaluate(call: Call, budget: Budget, surroundings: Surroundings = nullcontext) -> list[Tensor]:
    """The dense outputs of a copy in eval mode. The copy reads the original's weights, so it takes little memory."""
    return evaluate_in_turn([call], budget, surroundings)[0]


def evaluate_in_turn(
    calls: Sequence[Call], budget: Budget, surroundings: Surroundings = nullcontext
) -> list[list[Tensor]]:
    """The same for several calls of one module, on one copy of it."""
    call = calls[0]
    assert isinstance(call.target, nn.Module)
    # What autocast made narrow has to meet the weights without it.
    single = any(weight.dtype is torch.float32 for weight in nn.Module.parameters(call.target))
    inputs = {id(tensor) for tensor in tensors_in([(each.args, each.kwargs) for each in calls])}
    room = _MAX_COPIED
    budget.fetch(_state_of(call.target))

    def convert(tensor: Tensor, path: Path) -> Tensor:
        nonlocal room
        if nn.parameter.is_lazy(tensor) or internals.is_wrapper_tensor(tensor):
            raise Inconclusive(f"`{'.'.join(path)}` is a `{type(tensor).__name__}`, which cannot be copied")
        twin, is_weight, size = budget.on_cpu(tensor), isinstance(tensor, nn.Parameter), tensor.numel()
        if single and id(tensor) in inputs and tensor.dtype in (torch.float16, torch.bfloat16):
            return twin.float()
        # BatchNorm writes to its vectors without declaring it, so those get more room.
        is_vector = tensor.ndim <= 1 and size <= min(_SMALL, room + _MAX_COPIED)
        if is_vector or size <= (min(room, _SMALL) if is_weight else room):
            twin, room = twin.clone(), room - size
        with internals.unobserved():
            return nn.Parameter(twin, requires_grad=False) if is_weight else twin

    outputs, supervisor = [], None
    with closing(Confined(convert, budget, _MAX_COPIED)) as copier:
        for each in calls:
            with sandbox(budget, widen=False, like=supervisor) as supervisor, torch.no_grad():
                target, args, kwargs = copier.copy((each.target, each.args, each.kwargs))
                for module in target.modules():
                    module.training = False
                with surroundings(target):
                    result = target(*args, **kwargs)
                outputs.append([tensor for tensor in tensors_in(result) if is_dense(tensor)])
    return outputs


def fetched(calls: Mapping[str, Call], budget: Budget) -> dict[str, Call]:
    """The same calls, after bringing to the CPU at once what their trials are sure to need and is not large."""
    inputs = [tensor for call in calls.values() for tensor in tensors_in((call.args, call.kwargs))]
    inputs = _fitting(inputs, _MAX_COPIED // 2)
    weights = [_state_of(call.target) for call in calls.values() if isinstance(call.target, nn.Module)]
    weights = [each for each in weights if sum(tensor.numel() for tensor in each) <= _MAX_COPIED]
    budget.fetch([*inputs, *_fitting([tensor for each in weights for tensor in each], _MAX_COPIED)])
    values = {id(tensor): budget.on_cpu(tensor) for tensor in inputs}
    return {name: call.with_tensors(lambda each, _: values.get(id(each), each)) for name, call in calls.items()}


def _fitting(tensors: Sequence[Tensor], elements: int) -> list[Tensor]:
    totals = accumulate(tensor.numel() for tensor in tensors)
    return [tensor for tensor, total in zip(tensors, totals, strict=True) if total <= elements]


def _state_of(module: nn.Module) -> list[Tensor]:
    tensors: list[Tensor] = [*nn.Module.parameters(module), *nn.Module.buffers(module)]
    return [each for each in tensors if not (nn.parameter.is_lazy(each) or internals.is_wrapper_tensor(each))]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_packed(call: Call) -> bool:
    kinds: list[type] = []

    class Noting(DataCopier):
        def _class(self, kind: type) -> type:
            kinds.append(kind)
            return kind

    Noting(lambda tensor, _: tensor).copy((call.args, call.kwargs))
    return any(issubclass(kind, PackedSequence) for kind in kinds)


def _select(call: Call, axis: Axis, picks: list[int]) -> Call:
    def select_tensor(tensor: Tensor, path: Path) -> Tensor:
        positions = [position for position, size in enumerate(tensor.shape[:2]) if size == axis.size]
        if not positions:
            return tensor
        position = axis.position if axis.position in positions else positions[0]
        # Only real samples are read on the device: one bad index there would end the run.
        return torch.stack([tensor.select(position, pick) for pick in picks], position).cpu()

    copier = DataCopier(select_tensor)

    def select(value: Any) -> Any:
        if isinstance(value, list) and len(value) == axis.size and not tensors_in(value):  # such as lengths
            return [value[pick] for pick in picks]
        return copier.copy(value)

    return call.with_arguments(select)
