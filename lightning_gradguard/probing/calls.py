"""A module or function together with the arguments to probe it at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import BuiltinMethodType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from lightning_gradguard.common.devices import to_cpu
from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import DataCopier, Path, tensors_in
from lightning_gradguard.source.arguments import parameters_of


@record
class Call:
    """``target(*args, **kwargs)``, not yet made.

    Attributes:
        may_attach_inputs: Its plain floating-point inputs may be ones that get a gradient elsewhere.
        attached: The descriptions of the plain inputs that are checked.
        unused: The outputs that are left out, since no loss depends on them.
        second_order: Its gradient takes the place of its output.
        narrow: It runs in float32.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    may_attach_inputs: bool = False
    attached: frozenset[str] = frozenset()
    unused: frozenset[Path] = frozenset()
    second_order: bool = False
    narrow: bool = False

    @property
    def function(self) -> type[Function] | None:
        """The custom Function, if the target is its ``apply``."""
        owner = self.target.__self__ if type(self.target) in (MethodType, BuiltinMethodType) else None  # type: ignore[attr-defined]
        return owner if isinstance(owner, type) and issubclass(owner, Function) else None

    @property
    def name(self) -> str:
        """The name of the target's class or function."""
        named = self.function or internals.unwrapped(self.target)
        kind = type(named).__name__
        return internals.written_name(kind if isinstance(named, nn.Module) else getattr(named, "__name__", kind))

    def argument_names(self) -> list[str]:
        """What the target calls each positional argument, or else its position."""
        written: Any = self.function or internals.unwrapped(self.target)
        if self.function or isinstance(written, nn.Module):
            written = written.forward
        try:
            parameters = parameters_of(written)
        except (TypeError, ValueError):
            return [str(index) for index in range(len(self.args))]
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        if self.function and self.function.setup_context is Function.setup_context:
            names = names[1:]  # `ctx`
        return [names[index] if index < len(names) else str(index) for index in range(len(self.args))]

    def with_arguments(self, convert: Callable[[Any], Any]) -> Call:
        """The same target, with each argument converted."""
        kwargs = {name: convert(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(convert, self.args)), kwargs=kwargs)

    def with_tensors(self, convert: Callable[[Tensor, Path], Tensor], max_array_elements: int = 0) -> Call:
        """The same target, with every tensor in the arguments converted."""
        args, kwargs = DataCopier(convert, max_array_elements).copy((self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def snapshot(self, max_array_elements: int) -> Call:
        """The same call on the CPU, safe from later changes to its arguments and free of their graph."""
        # A solver is given a module, and its weights beside it. Modules are not copied here, and the tie must hold.
        modules = (each for each in (*self.args, *self.kwargs.values()) if issubclass(type(each), nn.Module))
        tied = {id(weight) for module in modules for weight in nn.Module.parameters(module)}
        tensors = [each for each in tensors_in((self.args, self.kwargs)) if id(each) not in tied]
        values = dict(zip(map(id, tensors), to_cpu(tensors), strict=True))

        def kept(tensor: Tensor, path: Path) -> Tensor:
            return tensor if id(tensor) in tied else values[id(tensor)].clone().requires_grad_(tensor.requires_grad)

        return self.with_tensors(kept, max_array_elements)
