"""Reads from the call stack where an operation runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import lru_cache
from types import FrameType

import torch

from lightning_gradguard.source.files import remember
from lightning_gradguard.source.frames import TRANSPARENT, Frame, is_forwarding, is_generated, origin_of
from lightning_gradguard.tracing.custom_functions import all_functions, function_run_by, inside_custom_forward
from lightning_gradguard.tracing.record import Site

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_OPTIMIZERS = os.path.join(_TORCH, "optim", "")
_COMPILED = os.path.join(_TORCH, "_functorch", "_aot_autograd", "")
_OPERATORS = os.path.join(_TORCH, "_higher_order_ops", ""), os.path.join(_TORCH, "nn", "attention", "")
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# torch's functions that run a model only to write down its graph.
_EXPORTERS = frozenset({"trace", "trace_module", "_get_trace_graph", "script", "export"})
_DISPATCH = frozenset({"__torch_function__", "handle_torch_function"})


def site_of(frame: FrameType | None, module_names: Mapping[int, str]) -> Site | None:
    """The site of the operation that ``frame`` dispatches, or None if an optimizer, an exporter or we run it."""
    # Another mode may have passed the call on.
    while frame is not None and frame.f_code.co_name in _DISPATCH:
        frame = frame.f_back
    site = Site()
    frames: list[Frame] = []
    inside_torch = True
    function_depth = 0
    functions = all_functions() if inside_custom_forward() else {}
    # The name stays so if the forward is no plain function.
    site.function = "Function" if functions else ""
    while frame is not None:
        code = frame.f_code
        kind = "torch" if id(code) in TRANSPARENT else _kind(code.co_filename)
        if kind == "torch" and code.co_name in _EXPORTERS:
            return None
        site.compiled |= kind == "compiled"
        if inside_torch:
            if kind == "ours" or (kind == "optimizer" and code.co_name != "zero_grad"):
                return None
            inside_torch = kind == "torch"
        if is_forwarding(code) or id(code) in TRANSPARENT:
            pass
        elif kind == "foreign":
            frames.append(Frame(code, frame.f_lasti))
        elif code.co_name == "_fit_impl":
            break
        else:
            if not frames:
                site.callee = code.co_name
            if code.co_name == "_call_impl" and site.module is None:
                site.module = module_names.get(id(frame.f_locals.get("self")))
        if functions and (function := function_run_by(frame, functions)):
            site.function, function_depth = function.__name__, len(frames)
        frame = frame.f_back
    site.stack = tuple(frames)
    if site.function:
        site.function_call = site.stack[function_depth:]
    return site


def is_called_by_operator(frame: FrameType) -> bool:
    """Whether an operator called it, as ``torch.cond`` calls a compiled function."""
    return frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(_OPERATORS)


@lru_cache(maxsize=4096)
def _kind(file: str) -> str:
    if file.startswith(_COMPILED) or is_generated(file):
        return "compiled"
    if file.startswith(_TORCH):
        return "optimizer" if file.startswith(_OPTIMIZERS) else "torch"
    if file.startswith(_OURS):
        return "ours"
    if origin_of(file) == "user":
        remember(file)
    return "framework" if origin_of(file) == "framework" else "foreign"
