"""A call seen as a function from a few float64 tensors to one flat vector."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.confinement import copier_for
from lightning_gradguard.probing.copying import Path, paths_in
from lightning_gradguard.probing.graph import Graph, survey
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.probing.precision import narrowed, wide_copy, widened
from lightning_gradguard.probing.randomness import private_generator
from lightning_gradguard.probing.reach import Reach, reach_of
from lightning_gradguard.probing.sandbox import Supervisor, sandbox

Offsets = Mapping["Variable", Tensor]
"""How far to move some variables from the values that they have in the call."""

Surroundings = Callable[[Any], AbstractContextManager[Any]]
"""Given the copied target, gives a context to run its forward in."""


@dataclass(frozen=True, eq=False)
class Variable:
    """An input or parameter whose gradient is checked. ``original`` has its values, on the CPU."""

    description: str
    original: Tensor


@record
class Derivative:
    """One forward and backward.

    Attributes:
        output: The flat output.
        cotangent: The gradient that was sent into it.
        gradients: What came back, for each variable that got something.
        graph: What it came through.
        rewritten: The parameters that the forward changed in place.
    """

    output: Tensor
    cotangent: Tensor
    gradients: dict[Variable, Tensor]
    graph: Graph
    rewritten: tuple[Variable, ...]


@dataclass
class _Copy:
    """The copy of a call, which lasts as long as ``closers``. ``tensors`` has each twin, its original and variable."""

    closers: ExitStack
    offsets: Offsets = field(default_factory=dict)
    supervisor: Supervisor | None = None
    call: tuple[Any, ...] = ()
    leaves: dict[Variable, Tensor] = field(default_factory=dict)
    tensors: list[tuple[Tensor, Tensor, Variable | None]] = field(default_factory=list)


class Experiment:
    """Evaluates a call on a fresh float64 copy each time, so that no evaluation sees the state left by another.

    Attributes:
        variables: What is checked.
        plain: The floating-point inputs that require no gradient.
    """

    def __init__(self, call: Call, budget: Budget, surroundings: Surroundings = nullcontext) -> None:
        self.call = call
        self.budget = budget
        self._surroundings = surroundings
        self._kept: _Copy | None = None
        self._argument_names = call.argument_names()
        self._variable_of: dict[int, tuple[Tensor, Variable]] = {}
        required, self.plain = self._find_variables()
        self.variables = [variable for variable in self.plain if variable.description in call.attached] + required

    def within(self, surroundings: Surroundings) -> Experiment:
        """The same experiment, over the same variables, with a context around every forward."""
        twin = copy.copy(self)
        twin._surroundings = surroundings
        return twin

    @contextmanager
    def on_one_copy(self) -> Iterator[Experiment]:
        """A far quicker twin, which only puts back the copy's tensors. Other state that it keeps gives a mismatch."""
        twin = copy.copy(self)
        with ExitStack() as closers:
            twin._kept = _Copy(closers)
            yield twin

    def output(self, offsets: Offsets) -> Tensor:
        """Every differentiable output, as one real vector."""
        with self._forward(offsets) as (output, _):
            return output.detach()

    def reach(self, offsets: Offsets) -> Reach:
        with self._forward(offsets) as (output, _):
            return reach_of([output])

    def derivative(self, offsets: Offsets, choose_cotangent: Callable[[Tensor], Tensor]) -> Derivative:
        with self._forward(offsets) as (output, leaves):
            graph = survey(output)
            rewritten = tuple(
                variable
                for variable, leaf in leaves.items()
                if isinstance(leaf, nn.Parameter) and not torch.equal(leaf, _moved(variable, offsets).to(leaf.dtype))
            )
            cotangent = choose_cotangent(output.detach())
            # A backward may change the gradient that it is given.
            found = torch.autograd.grad(output, list(leaves.values()), cotangent.clone(), allow_unused=True)
            gradients = {}
            for (variable, leaf), returned in zip(leaves.items(), found, strict=True):
                # A backward that recomputes its forward, as checkpointing does, writes to `.grad` itself.
                if shares := [share.detach().to_dense() for share in (returned, leaf.grad) if share is not None]:
                    gradients[variable] = wide_copy(sum(shares[1:], shares[0]))
        return Derivative(output.detach(), cotangent, gradients, graph, rewritten)

    @contextmanager
    def _forward(self, offsets: Offsets) -> Iterator[tuple[Tensor, dict[Variable, Tensor]]]:
        if not self.variables:
            raise Inconclusive("none of its inputs and parameters requires a gradient")
        with ExitStack() as closers:
            made = self._kept or _Copy(closers)
            for twin, tensor, variable in made.tensors:
                twin.detach().copy_(self._values_of(tensor, variable, offsets))
            made.offsets, narrow = offsets, self.call.narrow
            with sandbox(self.budget, widen=not narrow, like=made.supervisor) as made.supervisor:
                target, args, kwargs = made.call = made.call or self._copied(made)
                with self._surroundings(target):
                    result = target(*args, **kwargs)
                output, leaves = _flat(_outputs(result, self.call.unused)), made.leaves
                yield _gradient(output, list(leaves.values())) if self.call.second_order else output, leaves

    def _copied(self, made: _Copy) -> tuple[Any, ...]:
        checked, elements = set(self.variables), 0

        def convert(tensor: Tensor, path: Path) -> Tensor:
            nonlocal elements
            self.budget.check_size(elements := elements + tensor.numel())  # globals are met only now
            _, variable = self._variable_of.get(id(tensor), (None, None))
            variable = variable if variable in checked else None
            twin = self._values_of(tensor, variable, made.offsets)
            if self.call.narrow and tensor.dtype not in (torch.float64, torch.complex128):
                twin = narrowed(twin)
            if isinstance(tensor, nn.Parameter):
                twin = nn.Parameter(twin, requires_grad=False)
            if variable is not None:
                made.leaves[variable] = twin.requires_grad_()
                if not isinstance(twin, nn.Parameter):
                    twin = twin.clone()  # a forward may work in place on its input, but not on a leaf
            made.tensors.append((twin, tensor, variable))
            return twin

        made.closers.callback(vars(made).clear)  # `convert` leads back to it
        copier = made.closers.enter_context(closing(copier_for(convert, self.budget)))
        return tuple(copier.copy((self.call.target, self.call.args, self.call.kwargs)))

    def _values_of(self, tensor: Tensor, variable: Variable | None, offsets: Offsets) -> Tensor:
        return wide_copy(self.budget.on_cpu(tensor)) if variable is None else _moved(variable, offsets)

    def _find_variables(self) -> tuple[list[Variable], list[Variable]]:
        """Those that require a gradient, and the other floating-point inputs."""
        found: list[tuple[Tensor, str, bool]] = []
        met: list[Tensor] = []
        elements = 0
        role = "input"

        def note(tensor: Tensor, path: Path) -> Tensor:
            nonlocal elements
            name = ".".join(path)
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Inconclusive(f"`{name}` has no values yet")
            if internals.is_wrapper_tensor(tensor):
                raise Inconclusive(f"`{name}` is a `{type(tensor).__name__}`, which cannot be copied to float64")
            elements += tensor.numel()
            self.budget.check_size(elements)
            met.append(tensor)
            # An attribute that is not a leaf is an activation left over from an earlier forward.
            if tensor.requires_grad and tensor.numel() and (role == "input" or tensor.is_leaf):
                found.append((tensor, f"{role} `{name}`", True))
            elif role == "input" and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
                found.append((tensor, f"{role} `{name}`", False))
            return tensor

        with closing(copier_for(note, self.budget)) as copier:
            for name, value in [*zip(self._argument_names, self.call.args, strict=True), *self.call.kwargs.items()]:
                copier.copy(value, (name,))
            role = "parameter"
            copier.copy(self.call.target)
        self.budget.fetch(met)
        variables: dict[bool, list[Variable]] = {True: [], False: []}
        for tensor, description, attached in found:
            variables[attached].append(Variable(description, self.budget.on_cpu(tensor)))
            self._variable_of[id(tensor)] = tensor, variables[attached][-1]
        return variables[True], variables[False]


def _moved(variable: Variable, offsets: Offsets) -> Tensor:
    values = wide_copy(variable.original)
    return values.add_(offsets[variable]) if variable in offsets else values


def _outputs(result: Any, unused: frozenset[Path]) -> list[Tensor]:
    found = [tensor for path, tensor in paths_in(result) if path not in unused]
    outputs = [tensor for tensor in found if tensor.grad_fn is not None] or [t for t in found if t.requires_grad]
    if not outputs:
        raise Inconclusive("it returns no tensor that requires a gradient" + " and that the loss uses" * bool(unused))
    return outputs


def _flat(tensors: list[Tensor]) -> Tensor:
    dense = [widened(tensor.to_dense().resolve_conj()) for tensor in tensors]
    real = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in dense]
    return torch.cat([tensor.reshape(-1) for tensor in real])


def _gradient(output: Tensor, leaves: list[Tensor]) -> Tensor:
    """That of a curved loss, since a second backward also goes through the gradient that the first was given."""
    slope, curve = torch.randn(2, len(output), dtype=output.dtype, device="cpu", generator=private_generator())
    finite = output.isfinite()
    cotangent = (slope + curve * output.where(finite, 0.0).tanh()) * finite
    gradients = torch.autograd.grad(output, leaves, cotangent, create_graph=True, materialize_grads=True)
    # This zero keeps the forward in the graph, even if its backward builds none.
    return _flat(list(gradients)) + output.where(torch.zeros_like(finite), 0.0).sum()
