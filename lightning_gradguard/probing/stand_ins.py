"""What a confined copy gets in the place of things that it must not touch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NoReturn

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.limits import Budget, NotPure

ORIGINAL = "_gradguard_original"
"""The attribute that leads from a stand-in, or from the copy of a class, back to the real one."""


class Barred:
    """Stops the copy at any use. Merely holding it, or testing for its type, is no use."""

    def __init__(self, description: str, budget: Budget) -> None:
        self.__description, self.__budget = description, budget

    def __call__(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        self.__budget.refuse(NotPure(f"it uses {self.__description}"))

    __getattr__ = __getitem__ = __setitem__ = __contains__ = __iter__ = __next__ = __len__ = __bool__ = __call__
    __enter__ = __exit__ = __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __call__

    def __instancecheck__(self, _: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__


class Silent:
    """A logger, ``print`` or ``warn`` that says nothing: the real step has said it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Silent:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


class Globals(dict[str, Any]):
    """Serves as a function's builtins, where Python looks for each name that its globals lack."""

    def __init__(self, real: dict[str, Any], find: Callable[[str], Any]) -> None:
        self.real, self._find = real, find

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._find(name))


class Namespace:
    """A Python module. What is assigned to it stays here."""

    def __init__(self, module: ModuleType, find: Callable[[str], Any]) -> None:
        setattr(self, ORIGINAL, module)
        self.__find = find

    def __getattr__(self, name: str) -> Any:
        return self.__find(name)


class Operator:
    """A ``torch.library.custom_op`` that runs copies of its functions, where the dispatcher would run the real ones."""

    def __init__(self, definition: Any, copy: Callable[[Any], Any]) -> None:
        setattr(self, ORIGINAL, definition)
        self.__overload, self.__copy = definition._opoverload, copy
        self._backward_fn, self._setup_context_fn = copy(definition._backward_fn), copy(definition._setup_context_fn)
        self.default = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__overload, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return internals.call_with_autograd(self, args, kwargs)

    def redispatch(self, _: object, /, *args: Any, **kwargs: Any) -> Any:
        return self.__copy(getattr(self, ORIGINAL)._init_fn)(*args, **kwargs)


def no_context(*args: Any, **kwargs: Any) -> nullcontext[None]:
    return nullcontext()


def uncheckpointed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    options = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
    return function(*args, **{name: value for name, value in kwargs.items() if name not in options})
