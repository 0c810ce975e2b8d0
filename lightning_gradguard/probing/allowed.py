"""The allow-list: code that a confined copy may run as it is, because it acts on its arguments alone."""

from __future__ import annotations

import re
import sys
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

NUMERICS = ("torch", "numpy", "scipy")

# What in SciPy draws from NumPy's global generator, if only to estimate a norm, or changes a setting.
_SCIPY_EFFECTS = (
    r"random|rng|rvs|qmc|_sketches|interpolative|logm|fractional_matrix_power|[Bb]arycentric|spatial\.transform"
    r"|testutils|\.(set_|seterr|register_)"
)
# Patterns over dotted names, such as `torch.nn.functional.relu`.
_ALLOWED = (
    r"builtins\.(?!(open|input|exec|eval|compile|breakpoint|__import__|PyCapsule)$).*",
    r"_?(abc|bisect|cmath|collections|copy|dataclasses|enum|fractions|functools|heapq|inspect|itertools)\..*",
    r"_?(math|numbers|operator|re|string|struct|types|typing|weakref)\..*|statistics\.(?!NormalDist|kde).*",
    r"contextlib\.(?!redirect|_Redirect|chdir).*|argparse\.(Namespace|_AttributeHolder).*",
    r"os\.getenv|importlib\.(util\.find_spec|metadata\..*)|time\.(time|monotonic|perf_counter)",
    # New generators. The functions of `random` and `numpy.random` are methods of a generator, which is replaced.
    r"_?random\.Random.*|numpy\.random\.(.*\.)?(default_rng|Generator|RandomState|SeedSequence)(\..*)?",
    r"numpy\.(?!random|matlib|lib\._?(npyio|format)|ctypeslib|f2py|(.*\.)?(save|load|memmap|fromfile|set(err|_|buf))).*",
    rf"(?!.*({_SCIPY_EFFECTS}))scipy\.(_lib|special|linalg|fft|signal|ndimage|spatial|integrate|interpolate)\..*",
    r"scipy\.(optimize\._lsap|stats\._(continuous_distns|distn_infrastructure))\..*",
    r"scipy\.sparse\._(base|bsr|compressed|coo|csc|csr|data|dia|index|matrix)\..*",
    # Torch's operators, and what is made of them.
    r"torch\.(_VariableFunctionsClass|_C\._(nn|linalg|fft|special|sparse|nested)|_tensor)\..*",
    r"torch\.(functional|_lowrank|_lobpcg|_jit_internal|distributions|signal|sparse|masked|_functorch|func)\..*",
    r"torch\.nn\.(functional|init|parameter|grad|utils|attention\.bias|modules(?!\.module\.register_))\..*",
    r"torch\.(autograd\.(function|functional|grad_mode|variable)|_library\.autograd)\..*",
    r"torch\.((cuda\.|cpu\.)?amp\.autocast_mode|utils\._(contextlib|pytree)|return_types)\..*",
    r"torch\.(_C\.)?(\w*Tensor|TensorBase|_TensorMeta|Size|dtype|device|layout|memory_format|[fi]info)(\..*)?",
    r"torch\.(_C\.)?(Generator|_FunctionBase|_LegacyVariableBase|_SDPBackend|DispatchKeySet|\w+Error)(\..*)?",
    r"torch\.(autograd\.(grad|backward)|_check\w*|_assert|typename|sym_\w+|jit\.annotate)",
    r"torch\._dynamo\.decorators\.((maybe_)?mark_\w+|graph_break)",
    r"pybind11_builtins\..*|torch\.nn\.attention\._?SDPBackend",
    # Questions about its state.
    r"torch\.([\w.]+\.)?_?(is|has|are)_\w+|torch\.(_C\.)?_?get_(default|autocast|tracing|float32|num)\w+",
    r"torch\.distributed\.distributed_c10d\.get_(rank|world_size)",
)
_PATTERN = re.compile("|".join(_ALLOWED))

UNSAFE_METHODS = frozenset({"dump", "pin_memory", "rvs", "share_memory", "share_memory_", "tofile"})
"""The few methods of tensors, arrays and SciPy's distributions that act on more than those."""


def is_allowed(value: Any) -> bool:
    """For a native function or a class. A class counts with all its bases."""
    if issubclass(type(value), type):
        return all(is_allowed_name(dotted_name(base)) for base in type.__getattribute__(value, "__mro__"))
    if type(value) is np.ufunc:
        return not all(kinds.endswith("O") for kinds in value.types)  # `frompyfunc` hides Python code
    return is_allowed_name(dotted_name(value))


@cache
def is_allowed_name(name: str) -> bool:
    return _PATTERN.fullmatch(name) is not None


def is_machinery(name: str) -> bool:
    """Whether the code is Python's or torch's. What of it is not allowed is there for its effects."""
    package = name.partition(".")[0]
    return package in NUMERICS or package in sys.stdlib_module_names


def dotted_name(value: Any) -> str:
    """Where a native function or a class is defined."""
    if issubclass(type(value), type):
        return ".".join(str(type.__getattribute__(value, name)) for name in ("__module__", "__qualname__"))
    if owner := getattr(value, "__objclass__", None):
        return f"{dotted_name(owner)}.{value.__name__}"
    owner = getattr(value, "__self__", None)
    module = getattr(value, "__module__", None) or (owner.__name__ if type(owner) is ModuleType else "")
    name = str(getattr(value, "__qualname__", ""))
    # pybind11 puts the name of its own record before a function's.
    return f"{module}.{name.rpartition('.')[2] if name.startswith(('pybind11', 'PyCapsule')) else name}"
