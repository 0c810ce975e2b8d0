"""Probing without a Trainer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.autograd import Function

from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.exhaustive import confirmed
from lightning_gradguard.probing.limits import Budget, Inconclusive, NotPure, reason_for
from lightning_gradguard.probing.sandbox import plain_autograd, unconfined
from lightning_gradguard.probing.shrinking import is_expensive, smaller_calls
from lightning_gradguard.probing.single_precision import why_float32_fails
from lightning_gradguard.probing.verdicts import Judgement, judge


def probe(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ProbeResult:
    """Compare the backward of ``target(*args, **kwargs)`` with finite differences, on a float64 copy.

    Every input and parameter that requires a gradient is checked. If none does, the floating-point inputs are.
    The target, the arguments, their ``.grad`` and the random generators are left as they were.

    Args:
        target: A module, a function, a subclass of ``torch.autograd.Function`` or its ``apply``.
        *args: The positional arguments to call it with, of any type and precision.
        **kwargs: Its keyword arguments.

    Returns:
        The verdict and its reason. It is ``"inconclusive"`` if the target raises, or is too large or too slow.
        If it passes but would fail ``torch.autograd.gradcheck`` in float32, the reason says why.

    Raises:
        TypeError: If ``target`` cannot be called.

    Example::

        >>> import torch
        >>> probe(torch.nn.Linear(4, 2), torch.randn(8, 4)).verdict
        'passed'
    """
    if isinstance(target, type) and issubclass(target, Function):
        target = target.apply
    elif isinstance(target, Function):
        target = type(target).apply
    if isinstance(target, type) or not callable(target):
        given = f"the class `{target.__name__}`" if isinstance(target, type) else f"a `{type(target).__name__}`"
        raise TypeError(f"`probe` takes a module, a function or an `autograd.Function`, not {given}")
    call = Call(target, args, kwargs, may_attach_inputs=True)
    budget = Budget()
    return result_of(call.name, _investigate(call, budget, None, _with_float32_remark, asked=True), budget.seconds)


def investigate(
    call: Call, budget: Budget, batch_size: int | None = None, *, exhaustive: bool = False, asked: bool = True
) -> Judgement:
    """Probe a call, on a few samples if it is expensive and accepts them. Never raises for the target's sake.

    Code that is not plainly pure is run only if the user has ``asked`` for it.
    """
    return _investigate(call, budget, batch_size, _exhaustively if exhaustive else judge, asked=asked)


def _exhaustively(call: Call, budget: Budget) -> Judgement:
    return confirmed(judge(call, budget), call, budget)


def _with_float32_remark(call: Call, budget: Budget) -> Judgement:
    judgement = judge(call, budget)
    with suppress(Exception):  # the verdict stands without the remark
        if judgement.verdict == "passed" and (remark := why_float32_fails(call, budget)):
            return replace(judgement, reason=f"{judgement.reason}; {remark}")
    return judgement


def _investigate(
    call: Call, budget: Budget, batch_size: int | None, decide: Callable[[Call, Budget], Judgement], *, asked: bool
) -> Judgement:
    with plain_autograd():
        try:
            try:
                return _on_few_samples(call, budget, batch_size, decide)
            except Exception as error:
                # Any other exception may come from a stand-in, such as a function that it was passed to.
                if not asked or (isinstance(error, Inconclusive) and not isinstance(error, NotPure)):
                    raise
            budget.confined = False
            with unconfined():
                return _on_few_samples(call, budget, batch_size, decide)
        except Exception as error:
            return Judgement("inconclusive", reason_for(error), impure=isinstance(error, NotPure))


def _on_few_samples(
    call: Call, budget: Budget, batch_size: int | None, decide: Callable[[Call, Budget], Judgement]
) -> Judgement:
    for smaller in smaller_calls(call, batch_size) if is_expensive(call) else ():
        try:
            return decide(smaller, budget)
        except Inconclusive:
            raise
        except Exception:  # the guess at the batch axis was wrong
            continue
    return decide(call, budget)


def result_of(subject: str, judgement: Judgement, seconds: float) -> ProbeResult:
    """Put a judgement into one sentence."""
    places = []
    if judgement.function:
        places.append(f"in the backward of `{judgement.function}`")
    if judgement.module:
        places.append(f"{'called by' if judgement.function else 'in'} `{judgement.module}`")
    if judgement.location:
        places.append(f"at {judgement.location}")
    reason = f"{judgement.reason} ({', '.join(places)})" if places else judgement.reason
    return ProbeResult(subject=subject, verdict=judgement.verdict, reason=reason, seconds=seconds)
