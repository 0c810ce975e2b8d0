"""Turns each operation into values, following tensors, their memory, and the numbers taken out of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.common.names import clean, is_within
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.source.literals import is_literal_in
from lightning_gradguard.tracing import fits, operations
from lightning_gradguard.tracing.graph import Graph, leaves_of
from lightning_gradguard.tracing.magnitudes import is_readable, largest, unobserved
from lightning_gradguard.tracing.record import BATCH, MAX_OPERATIONS, Pass, Site, Trace, Value, too_large, union
from lightning_gradguard.tracing.sharding import PASSING, Gathered

_NOWHERE = Site()
_MAX_NUMBERS = 64
_LOSSES = fits.CLASSIFICATION | fits.BINARY | fits.REGRESSION


class Recorder:
    """Fills a trace.

    Args:
        model: The model, for the names of its modules.
        parameters: The tensors to follow, by name.
        data: The batch.
        step: The step that is traced.
        deep: Whether to measure magnitudes too.
    """

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], data: Any, step: int, deep: bool) -> None:
        self.trace = Trace(step, deep, {name: BATCH << index for index, name in enumerate(parameters, 1)})
        self.module_names = {id(module): clean(name) for name, module in model.named_modules()}
        self.trace.classes = {clean(name): type(module) for name, module in model.named_modules()}
        self._model = model
        self.gathered = Gathered(model)
        self._parameters = list(map(self.gathered.original, parameters.values()))
        self._bits = dict(zip(map(id, self._parameters), self.trace.bits.values(), strict=True))
        self._state = {id(tensor) for tensor in (*self._parameters, *model.buffers())}
        self._graph = Graph(partial(_bit_of, self._bits), self.gathered)
        # The latest value of each tensor and array, and of each storage that was written to or filled unseen.
        self._values = WeakIdKeyDictionary()
        self._writes = WeakIdKeyDictionary()
        self._unseen = WeakIdKeyDictionary()
        self._arrays_by_address: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._created = WeakIdKeyDictionary()
        # The bit of the parameter in each storage, and the parameter whose gradient is in each.
        self._parameter_storages = WeakIdKeyDictionary()
        self._gradients = WeakIdKeyDictionary()
        # Held, so that no other number takes their address.
        self._numbers: dict[int, tuple[object, Value]] = {}
        self._no_grad: Stack = ()
        self._pending: list[Pending[object]] = []
        # Without a batch, every tensor that the trace finds ready counts as data.
        self._found = BATCH if data is None else 0
        for tensor in operations.tensors_of_batch(data):
            self.safely(self._note_batch, tensor)

    def safely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Do a part of the recording inside the user's step. A failure ends the recording, and nothing else."""
        if self.trace.error is not None:
            return None
        try:
            # Subclasses and the user's own modes must not see what the recorder reads.
            with torch._C.DisableTorchFunction():
                return function(*arguments)
        except OWN_ERRORS as error:
            # A traceback holds the step's frames, and so its activations.
            self.trace.error = error.with_traceback(None) if isinstance(error, OverflowError) else error
            return None

    def read_magnitudes(self) -> None:
        """They stay on the device until this is called, so that a whole step costs one wait."""
        with unobserved():
            self.safely(results, self._pending)
        self._pending.clear()

    def maker_of(self, node: Any) -> Value | None:
        """The value whose operation made an autograd node."""
        label = self._graph.label_of(node)
        return None if label is None else label[1]

    def follows(self, operand: object) -> bool:
        return isinstance(operand, Tensor) and operand in self._values

    def inputs_of(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], site: Site) -> list[Value]:
        """The values that an operation is about to read."""
        if name in operations.SHAPE_OF_FIRST:
            args = args[1:]
        elif name in operations.SHAPE_OF_REST:
            args, kwargs = args[:1], {}
        found = (self._lookup(operand, site) for operand in operations.operands([*args, *kwargs.values()]))
        return [value for value in found if value is not None]

    def record(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Value], result: Any, site: Site
    ) -> None:
        """Note an operation that has run."""
        if isinstance(result, Tensor) and _is_placeholder(result):
            return
        self.trace.opaque |= site.compiled
        self._note_call(site)
        if name == "_set_grad_enabled":
            self._no_grad = () if args[0] else self._no_grad or site.stack
        elif name == "register_hook" and inputs:
            inputs[0].hooked_at = site.stack
        elif name in operations.ESCAPES:
            self._escape(name, inputs, result, site)
        elif name.endswith(("_", "=")) or kwargs.get("inplace") or kwargs.get("out") is not None:
            self._in_place(name, args, kwargs, inputs, site)
        else:
            for output in operations.tensors_in([result]):
                if not _is_placeholder(output) and all(output is not given for given in args):
                    value = self._produce(name, output, inputs, site)
                    self._note_operands(value, args, kwargs)
                    if name == "Parameter":
                        self._created[output] = value

    def record_unseen(self, name: str, arguments: Sequence[Any], result: Any, site: Site) -> None:
        """Note a call of which only the arguments and the result are known."""
        given = [*map(_unwrapped, operations.operands(arguments, depth=4))]
        outputs = [tensor for tensor in map(_unwrapped, operations.tensors_in([result])) if not _is_placeholder(tensor)]
        if not outputs:
            return
        self._note_call(site)
        if site.module is not None and issubclass(self.trace.classes[site.module], torch.jit.ScriptModule):
            named = zip(self.trace.bits, self._parameters, strict=True)
            given += [parameter for name, parameter in named if is_within(name, site.module)]
        inputs = [value for operand in given if (value := self._lookup(operand, site)) is not None]
        for output in outputs:
            if id(output) not in self._state:
                value = self._produce(name, output, inputs, site)
                value.unseen = True
                if (storage := _storage(output)) is not None:
                    self._unseen[storage] = value

    def record_compiled(self, variables: Mapping[str, Any], site: Site) -> None:
        """Note a call of a compiled function, from the variables of the wrapper that ran it."""
        self.trace.opaque = True
        self._new(operations.COMPILED, site, ()).unseen = True  # marks the call even if it returns no tensor
        arguments = [variables.get("args"), variables.get("kwargs")]
        self.record_unseen(operations.COMPILED, arguments, variables.get("result"), site)

    def begin_backward(self, loss: Tensor, site: Site, cleanup: ExitStack) -> None:
        if _is_placeholder(loss):
            return
        nodes = self._graph.measure(loss, self._pending, cleanup) if self.trace.deep else []
        self.trace.passes.append(Pass(self._value_of(loss, site), nodes))
        if self._created:
            names = {id(tensor): clean(name) for name, tensor in self._model.named_parameters()}
            made = ((leaf, self._created.get(leaf)) for leaf in leaves_of(loss))
            self.trace.created += [(names.get(id(leaf), ""), value) for leaf, value in made if value is not None]

    def note_loss(self, loss: Tensor) -> None:
        """Note a loss that has no graph."""
        with ExitStack() as hooks:
            self.safely(self.begin_backward, loss, _NOWHERE, hooks)

    def run_backward(self, loss: Tensor) -> None:
        """Trace a backward pass that GradGuard itself starts."""
        with ExitStack() as hooks:
            self.safely(self.begin_backward, loss, _NOWHERE, hooks)
            if loss.requires_grad:
                loss.backward()

    def rehearse_backward(self, loss: Tensor) -> None:
        """Trace a backward pass without writing any ``.grad``, which would also wake DDP."""
        with ExitStack() as hooks:
            self.safely(self.begin_backward, loss, _NOWHERE, hooks)
            if self.trace.deep and (leaves := leaves_of(loss)):
                torch.autograd.grad(loss, leaves, torch.ones_like(loss), retain_graph=True, allow_unused=True)

    def end_backward(self) -> None:
        if self.trace.deep:
            self._pending.append(Pending(self.trace.erasures.clear))
            for tensor in self._parameters:
                if tensor.is_leaf and tensor.grad is not None and (storage := _storage(tensor.grad)) is not None:
                    self._gradients[storage] = self._gradients[tensor.grad] = tensor

    def note_differentiated(self, tensors: Sequence[Any]) -> None:
        for tensor in operations.tensors_in(tensors):
            if self._created.get(tensor) is not None:
                self._created[tensor] = None
            self.trace.differentiated |= self._bits.get(id(self.gathered.original(tensor)), 0)

    def note_collective(self) -> None:
        if self.trace.communicated is None:
            self.trace.communicated = len(self.trace.values)

    def forget(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._values.pop(tensor, None)
            self._created.pop(tensor, None)
            self._gradients.pop(tensor, None)

    def _note_call(self, site: Site) -> None:
        if site.module is not None:
            self.trace.calls.setdefault(site.module, site.stack)

    def _note_batch(self, tensor: Tensor) -> None:
        value = self._values[tensor] = self._describe(self._new("", _NOWHERE, ()), tensor)
        value.flow |= BATCH

    def _lookup(self, operand: object, site: Site) -> Value | None:
        if isinstance(operand, Tensor):
            return None if _is_placeholder(operand) else self._value_of(operand, site)
        if isinstance(operand, np.ndarray):
            known: Value | None = self._values.get(operand)
            return known
        entry = self._numbers.get(id(operand))
        return None if entry is None else entry[1]

    def _value_of(self, tensor: Tensor, site: Site) -> Value:
        value: Value | None = self._values.get(tensor)
        write = _get(self._writes, _storage(tensor)) if self._writes else None
        if value is None and write is None and self._unseen and id(tensor) not in self._state:
            # A transform hands back a view of what it computed.
            write = _get(self._unseen, _storage(tensor))
        if write is not None and (value is None or write.index > value.index):
            # Another tensor wrote to this one's memory.
            value = self._produce(write.name, tensor, [write] if value is None else [value, write], write.site)
            value.no_grad, value.unseen = write.no_grad, write.unseen
            return value
        original = self.gathered.original(tensor)
        node = _node_of(original)
        if node is not None and self._graph.label_of(node) is None:
            return self._adopt(tensor, node, value, site)
        # `toggle_optimizer` changes what a parameter is within a step.
        if value is None or (value.state and not value.name and bool(value.real) != original.requires_grad):
            array = (
                self._arrays_by_address.get(tensor.data_ptr())
                if self._arrays_by_address and _is_on_host(tensor)
                else None
            )
            shared = [] if array is None else [self._values[array]]
            value = self._new("from_numpy" if shared else "", site if shared else _NOWHERE, shared)
            self._values[tensor] = self._describe(value, tensor)
            value.flow |= 0 if value.state else self._found
        return value

    def _adopt(self, tensor: Tensor, node: Any, inner: Value | None, site: Site) -> Value:
        """A node appeared unseen: from an ``autograd.Function``, compiled code or an earlier step."""
        name = type(node).__name__.removesuffix("Backward")
        self.trace.opaque |= name.startswith("CompiledFunction")
        called_at = inner.site.function_call if inner is not None and inner.site.function else None
        made_at = Site(called_at, "apply", site.module) if called_at is not None else inner.site if inner else _NOWHERE
        value = self._new("view_as" if name == PASSING else name, made_at, [] if inner is None else [inner])
        self._graph.claim(node, value, inner.real if inner is not None and "Checkpoint" in name else 0)
        self._values[tensor] = self._describe(value, tensor)
        return value

    def _new(self, name: str, site: Site, inputs: Sequence[Value]) -> Value:
        if len(self.trace.values) > MAX_OPERATIONS:
            raise too_large()
        value = Value(len(self.trace.values), name, site, tuple(inputs))
        for source in inputs:
            value.flow |= source.flow
        self.trace.values.append(value)
        return value

    def _describe(self, value: Value, tensor: Tensor) -> Value:
        original = self.gathered.original(tensor)
        if (node := _node_of(original)) is not None:
            label = self._graph.label_of(node)
            value.real = self._graph.claim(node, value) if label is None else label[0]
        else:
            value.real = _bit_of(self._bits, original)
        value.flow |= value.real
        value.smooth = tensor.is_floating_point() or tensor.is_complex()
        value.shape = () if tensor.is_nested else tuple(tensor.shape)
        value.placements = str(getattr(tensor, "placements", ""))
        value.state = id(original) in self._state
        value.frozen = value.state and not value.real and id(original) in self._bits
        if self.trace.deep:
            rearranged = value.name in operations.REARRANGEMENTS and value.inputs and value.smooth
            self._set(value, "largest", Pending(lambda: value.inputs[0].largest) if rearranged else largest(tensor))
        return value

    def _produce(self, name: str, tensor: Tensor, inputs: Sequence[Value], site: Site) -> Value:
        value = self._values[tensor] = self._describe(self._new(name, site, inputs), tensor)
        if not torch.is_grad_enabled():
            if not site.function or len(self._no_grad) > len(site.function_call):
                value.no_grad = self._no_grad
            elif value.smooth and name not in operations.DETACHES:
                # A Function's forward runs without a graph and gets its node afterwards; that is no cut.
                value.real |= union(source.real for source in inputs)
        if self.trace.deep and value.flow & BATCH and value.applies_weights:
            self._set(value, "spread", fits.spread_of(tensor))
        return value

    def _note_operands(self, value: Value, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        keyed: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        value.options = {key: option for key, option in keyed if _is_option(option)}
        given = [*args, *(kwargs[key] for key in ("margin", "other", "min") if key in kwargs)]
        numbers = [n for n in given if isinstance(n, float | int | np.floating) and id(n) not in self._numbers]
        if numbers:
            stack = value.site.stack
            value.numbers = tuple(float(number) for number in numbers)
            value.computed_operand = bool(stack) and not all(is_literal_in(stack[0].code, n) for n in numbers)
        if self.trace.deep and value.name in _LOSSES and len(value.inputs) >= 2:
            learned = [source.flow > BATCH for source in value.inputs[:2]]
            tensors = [operand for operand in (*args, *kwargs.values()) if isinstance(operand, Tensor)][:2]
            if len(tensors) == 2 and learned[0] != learned[1] and (learned[0] or value.name in fits.REGRESSION):
                self._set(value, "fit", fits.fit_of(value.name, tensors[not learned[0]], tensors[learned[0]], kwargs))

    def _in_place(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Value], site: Site
    ) -> None:
        target = kwargs.get("out") if kwargs.get("out") is not None else args[0] if args else kwargs.get("tensor")
        if self._gradients and site.stack:
            self._note_erasures(target, site)
        if name.startswith("requires_grad") or (name.endswith("=") and name != "data="):
            return
        targets = [tensor for tensor in operations.tensors_in([target]) if not _is_placeholder(tensor)]
        for tensor in targets:
            # A `_foreach_` operation pairs its lists element by element; only a single target has all the inputs.
            sources = inputs if len(targets) == 1 else [self._value_of(tensor, site)]
            before = self._values.get(tensor)
            value = self._produce(name, tensor, sources, site)
            self._note_operands(value, args, {})
            if name not in operations.KEEP_VALUES and (storage := _storage(tensor)) is not None:
                self._writes[storage] = value
            if self.trace.deep and site.stack:
                self._note_overwrite(tensor, before, site)

    def _note_overwrite(self, tensor: Tensor, before: Value | None, site: Site) -> None:
        if not self._parameter_storages:
            # FSDP keeps many parameters in one storage.
            for parameter in () if self.gathered.exists else self._parameters:
                if not is_lazy(parameter) and (storage := _storage(parameter)) is not None:
                    self._parameter_storages[storage] = self._bits[id(parameter)]
        bit = self._bits.get(id(tensor)) or _get(self._parameter_storages, _storage(tensor))
        if not bit and before is not None and before.name in ("data", "detach"):
            bit = next((source.real for source in before.inputs if source.state), 0)
        if bit:
            self.trace.overwrites.append((bit, site.stack))

    def _note_erasures(self, target: object, site: Site) -> None:
        for tensor in operations.operands([target]):
            if isinstance(tensor, Tensor):
                owner = tensor if id(tensor) in self._bits else self._gradients.get(tensor)
                owner = _get(self._gradients, _storage(tensor)) if owner is None else owner
                # An empty shard shows nothing.
                if owner is not None and getattr(owner, "_local_tensor", owner).numel():
                    note = partial(_note_if_zero, self.trace.erasures, (self._bits[id(owner)], site.stack))
                    self._pending.append(largest(owner.grad).then(note))

    def _set(self, value: Value, field: str, reading: Pending[object]) -> None:
        self._pending.append(reading.then(partial(setattr, value, field)))

    def _escape(self, name: str, inputs: Sequence[Value], result: object, site: Site) -> None:
        value = self._new(name, site, inputs)
        value.escaped, value.smooth = True, name != "bool()" and all(source.smooth for source in inputs)
        if isinstance(result, np.ndarray):
            self._values[result] = value
            self._arrays_by_address[result.ctypes.data] = result
        elif value.flow:
            # Small integers and booleans are shared objects, so their identity says nothing.
            taken = [part for part in operations.operands([result]) if isinstance(part, float | complex)]
            self._numbers.update({id(part): (part, value) for part in taken[:_MAX_NUMBERS]})


def _note_if_zero(erasures: list[tuple[int, Stack]], erasure: tuple[int, Stack], size: float | None) -> None:
    if not size:
        erasures.append(erasure)


def _bit_of(bits: Mapping[int, int], leaf: Tensor) -> int:
    return bits.get(id(leaf), 0) if leaf.requires_grad else 0


def _is_option(argument: object) -> bool:
    parts = argument if isinstance(argument, tuple | list) and len(argument) <= _MAX_NUMBERS else [argument]
    return all(isinstance(part, int | str) for part in parts)


def _storage(tensor: Tensor) -> object:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
        return None


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_readable(tensor) and _storage(tensor) is not None


def _is_placeholder(tensor: Tensor) -> bool:
    """It stands for numbers that do not exist, and so has no part in the step."""
    return is_lazy(tensor) or tensor.is_meta or isinstance(tensor, FakeTensor)


def _unwrapped(operand: Any) -> Any:
    while isinstance(operand, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(operand):
        operand = torch._C._functorch.get_unwrapped(operand)
    return operand


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was taken without gradients, and whose base has changed since
        return None


def _get(table: WeakIdKeyDictionary, key: object) -> Any:
    return None if key is None else table.get(key)
