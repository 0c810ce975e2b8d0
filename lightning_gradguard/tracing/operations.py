"""What the names of torch's operations say about them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_gradguard.tracing.record import Value

ESCAPES = frozenset({"item", "tolist", "numpy", "array", "float()", "int()", "bool()", "index()", "complex()"})
"""Give a Python or numpy object."""
DETACHES = frozenset(
    {"detach", "detach_", "data", "data=", "tensor", "new_tensor", "deepcopy", "Parameter", "Variable"}
)
RESHAPES = frozenset({
    "view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "type", "type_as", "float",
    "double", "half", "bfloat16", "cpu", "cuda", "expand", "expand_as", "view_as", "reshape_as", "permute",
    "transpose", "t", "T", "mT", "redistribute",
})  # fmt: skip
REARRANGEMENTS = frozenset({"view", "reshape", "flatten", "permute", "transpose", "contiguous"})
"""Give the very same numbers."""
SHAPE_OF_FIRST = frozenset({
    "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like", "new_zeros",
    "new_ones", "new_empty", "new_full", "new_tensor", "new", "grad", "zero_", "data=",
})  # fmt: skip
"""Take nothing from their first argument's values."""
SHAPE_OF_REST = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_"})
KEEP_VALUES = frozenset({"detach_", "requires_grad_", "requires_grad=", "data=", "squeeze_", "unsqueeze_", "t_"})
"""Change a tensor in place, but not its memory."""
GRAPHLESS_GRAD = "autograd.grad"
"""Without ``create_graph``. Its result depends on all that the differentiated value does."""
TRANSFORMED = "torch.func"
"""Any operation under ``vmap`` or another transform, where axes and gradients are not what they seem."""
COMPILED = "torch.compile"
SCRIPTED = "TorchScript"

_CONVERSIONS = frozenset({"__float__", "__int__", "__bool__", "__index__", "__complex__"})
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "matmul", "and", "or", "xor", "mod", "floordiv")
_OPERATORS = {f"__{side}{name}__": name for name in _ARITHMETIC for side in ("", "r")}
_OPERATORS |= {f"__i{name}__": f"{name}_" for name in _ARITHMETIC} | {"__setitem__": "setitem_"}
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "bernoulli", "normal", "poisson"})
_MAX_ITEMS = 4096


def name_of(function: Any) -> str:
    """``add`` for ``+``, ``add_`` for ``+=``, ``data`` for reading ``.data`` and ``data=`` for setting it."""
    name: str = getattr(function, "__name__", "operation")
    if not name.startswith("__"):
        return name.partition(".")[0]
    if name in ("__get__", "__set__"):
        return str(getattr(function.__self__, "__name__", "attribute")) + "=" * (name == "__set__")
    if name in _CONVERSIONS:
        return name.strip("_") + "()"
    return _OPERATORS.get(name) or name.strip("_")


def is_flat(value: Value) -> bool:
    """Whether its operation stays in the graph but always passes on zeros. A Function has a backward of its own."""
    name = value.name.rstrip("_")
    rounds = name == "div" and "rounding_mode" in (value.options or ())
    return (name in _FLAT or rounds) and bool(value.real) and not value.site.function


def tensors_of_batch(data: Any) -> list[Tensor]:
    """Those that Lightning itself would move to the device."""
    items = data.values() if type(data) is dict else data if type(data) in (list, tuple) else [data]
    if all(type(item) is Tensor for item in items):  # as most are
        return list(items)
    tensors: list[Tensor] = []
    apply_to_collection(data, Tensor, tensors.append, allow_frozen=True)
    return tensors


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    return [operand for operand in operands(arguments) if isinstance(operand, Tensor)]


def operands(arguments: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """The arguments, with lists, tuples and dicts followed by their contents."""
    for argument in arguments:
        yield argument
        if depth and isinstance(argument, list | tuple):
            yield from operands(argument[:_MAX_ITEMS], depth - 1)
        elif depth and isinstance(argument, dict):
            yield from operands(argument.values(), depth - 1)
