"""Puts a model back as it was. A copy would not do: its hooks and closures would still point at the original."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_gradguard.evidence.numerics import if_readable
from lightning_gradguard.source.frames import is_users_class


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to the model's tensors, attributes and containers."""
    with ExitStack() as undo:
        pending: list[Any] = [model]
        seen = {id(model)}
        for value in pending:
            fresh = {id(part): part for part in _save(value, undo) if id(part) not in seen}
            seen.update(fresh)
            pending += fresh.values()
        yield


def preserve_buffers(model: nn.Module, undo: ExitStack) -> None:
    """Unlike ``restoring``, this copies no weights."""
    for module in model.modules():
        # One by one, since a scripted module's table is no dict.
        for name, buffer in module._buffers.items():
            undo.callback(module._buffers.__setitem__, name, buffer)
    for buffer in model.buffers():
        if not is_lazy(buffer):
            undo.callback(restore_values, buffer.data, buffer.detach().clone())


def set_gradients_aside(tensors: Iterable[Tensor], undo: ExitStack) -> None:
    for tensor in tensors:
        undo.callback(setattr, tensor, "grad", tensor.grad)
        tensor.grad = None


def _save(value: Any, undo: ExitStack) -> list[Any]:
    """Arrange for one object to be restored, and return those that it holds."""
    if isinstance(value, Tensor):
        if value.is_leaf:
            undo.callback(_restore_tensor, value, value.data, value.detach().clone(), value.requires_grad, value.grad)
            value.grad = None
        return []
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
        return []
    if isinstance(value, dict | set):
        undo.callback(refill, value, contents_of(value))
        return list(value.values()) if isinstance(value, dict) else []
    if isinstance(value, list | deque):
        undo.callback(refill, value, list(value))
    if isinstance(value, list | deque | tuple):
        return list(value)
    has_state = isinstance(value, nn.Module | Optimizer) or is_users_class(type(value))
    return [vars(value)] if has_state and hasattr(value, "__dict__") else []


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = memory
    restore_values(memory, values)
    tensor.requires_grad, tensor.grad = requires_grad, grad


def restore_values(memory: Tensor, values: Tensor) -> None:
    # A view that repeats elements cannot be written to, and so has not changed; nor can an inference tensor.
    strides = zip(memory.stride(), memory.shape, strict=True) if memory.layout == torch.strided else ()
    if not memory.is_inference() and not any(stride == 0 and size > 1 for stride, size in strides):
        if_readable(lambda tensor: tensor.copy_(values), memory)


def refill(container: Any, contents: Any) -> None:
    """An unchanged container is left alone, since some subclasses refuse to be changed."""
    if [id(item) for item in _items(container)] == [id(item) for item in _items(contents)]:
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def contents_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _items(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)
