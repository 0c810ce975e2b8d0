"""Finds the ``autograd.Function`` whose forward a frame runs. From torch 2.14 on, ``apply`` has no frame to ask."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType

import torch
from torch.autograd import Function

from lightning_gradguard.source.arguments import arguments_of, function_behind

Functions = Mapping[int, Sequence[weakref.ref[type[Function]]]]
"""By the ``id`` of the code of their ``forward`` and their ``setup_context``."""


def inside_custom_forward() -> bool:
    """Tell the ``forward`` of a Function, which turns off both modes of differentiation, from ``no_grad``."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def all_functions() -> Functions:
    kinds = Function.__subclasses__()
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return _by_code(tuple(map(weakref.ref, kinds)))


def function_run_by(frame: FrameType, functions: Functions) -> type[Function] | None:
    """The Function, if this is the frame of its ``forward`` or its ``setup_context``."""
    if id(frame.f_code) not in functions:
        return None
    args, _ = arguments_of(frame)
    if args and (function := getattr(type(args[0]), "_forward_cls", None)):
        return function  # type: ignore[no-any-return]
    kinds = filter(None, (reference() for reference in functions[id(frame.f_code)]))
    return next((kind for kind in kinds if any(_runs(frame, entry) for entry in _entries(kind))), None)


@lru_cache(maxsize=1)
def _by_code(references: tuple[weakref.ref[type[Function]], ...]) -> Functions:
    found: dict[int, list[weakref.ref[type[Function]]]] = {}
    for reference in references:
        for entry in _entries(kind) if (kind := reference()) else ():
            found.setdefault(id(entry.__code__), []).append(reference)
    return found


def _entries(kind: type[Function]) -> Iterator[FunctionType]:
    return (entry for entry in map(function_behind, (kind.forward, kind.setup_context)) if type(entry) is FunctionType)


def _runs(frame: FrameType, function: FunctionType) -> bool:
    """Decorators and factories share one code among many functions, which differ in what they close over."""
    if frame.f_code is not function.__code__:
        return False
    for name, cell in zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            if cell.cell_contents is not frame.f_locals.get(name):
                return False
    return True
