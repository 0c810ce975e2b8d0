"""Probing without a Trainer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import BuiltinFunctionType
from typing import Any

from torch.autograd import Function

from lightning_gradguard.common.records import record
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.exhaustive import confirmed
from lightning_gradguard.probing.limits import Budget, Inconclusive, NotPure, reason_for
from lightning_gradguard.probing.plain_inputs import with_plain_inputs
from lightning_gradguard.probing.sandbox import plain_autograd, unconfined
from lightning_gradguard.probing.shrinking import is_expensive, smaller_calls
from lightning_gradguard.probing.single_precision import differs_in_float32, why_float32_fails
from lightning_gradguard.probing.verdicts import Judgement, judge

_Decide = Callable[[Call, Budget], Judgement]


@record
class Extent:
    """What a probe does besides comparing first derivatives along a few directions.

    Attributes:
        exhaustive: Compare the whole Jacobian.
        second_order: Compare second derivatives.
        float32_remark: Say why a call that passes would fail torch's own check.
    """

    exhaustive: bool = False
    second_order: bool = False
    float32_remark: bool = False


def probe(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ProbeResult:
    """Compare the backward of ``target(*args, **kwargs)`` with finite differences, on a float64 copy.

    Every floating-point input is checked, and every parameter that requires a gradient.
    ``GradCheck(...).probe`` does the same with other settings.
    The target, the arguments, their ``.grad`` and the random generators are left as they were.

    Args:
        target: A module, a function, a subclass of ``torch.autograd.Function`` or its ``apply``.
        *args: The positional arguments to call it with, of any type and precision.
        **kwargs: Its keyword arguments.

    Returns:
        The verdict and its reason, which is true only if it passed. It is ``"inconclusive"`` if the target raises, or
        is too large or too slow.
        If it passes but would fail ``torch.autograd.gradcheck`` in float32, the reason says why.

    Raises:
        TypeError: If ``target`` cannot be called, or takes no such keyword.

    Example::

        >>> import torch
        >>> probe(torch.nn.Linear(4, 2), torch.randn(8, 4)).verdict
        'passed'
    """
    return probe_with(Extent(), Budget(), target, args, kwargs)


def probe_with(
    extent: Extent, budget: Budget, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ProbeResult:
    if isinstance(target, type) and issubclass(target, Function):
        target = target.apply
    elif isinstance(target, Function):
        target = type(target).apply
    if isinstance(target, type) or not callable(target):
        given = f"the class `{target.__name__}`" if isinstance(target, type) else f"a `{type(target).__name__}`"
        raise TypeError(f"`probe` takes a module, a function or an `autograd.Function`, not {given}")
    call = Call(target, args, kwargs, may_attach_inputs=True)
    try:
        judgement = _investigate(call, budget, None, replace(extent, float32_remark=True), asked=True)
    except Exception as error:
        if _is_about_keywords(error, call):
            raise TypeError(f"`probe` passes its keywords on to `{call.name}`: {error}") from None
        judgement = _given_up(error)
    return result_of(call.name, judgement, budget.seconds)


def investigate(
    call: Call,
    budget: Budget,
    batch_size: int | None = None,
    *,
    exhaustive: bool = False,
    second_order: bool = False,
    asked: bool = True,
) -> Judgement:
    """Probe a call, on a few samples if it is expensive and accepts them. Never raises for the target's sake.

    Code that is not plainly pure is run only if the user has ``asked`` for it.
    """
    try:
        return _investigate(call, budget, batch_size, Extent(exhaustive, second_order), asked=asked)
    except Exception as error:
        return _given_up(error)


def _given_up(error: Exception) -> Judgement:
    return Judgement("inconclusive", reason_for(error), impure=isinstance(error, NotPure))


def _is_about_keywords(error: Exception, call: Call) -> bool:
    if not isinstance(error, TypeError) or not call.kwargs:
        return False
    text = str(error)
    named = "keyword" in text and any(f"'{name}'" in text for name in call.kwargs)
    # Torch's own functions speak of what is missing instead.
    return named or "takes no keyword" in text or (type(call.target) is BuiltinFunctionType and not call.function)


def _investigate(call: Call, budget: Budget, batch_size: int | None, extent: Extent, *, asked: bool) -> Judgement:
    decide: _Decide = partial(_decide, extent=extent)
    if call.may_attach_inputs:
        decide = partial(with_plain_inputs, decide=decide)
    decide = partial(_on_few_samples, batch_size=batch_size, decide=decide)
    if asked or call.function:  # a routine probe is not worth the many forwards that this takes
        decide = partial(_in_float32_if_need_be, decide=decide)
    with plain_autograd():
        try:
            return decide(call, budget)
        except Exception as error:
            # Any other exception may come from a stand-in, such as a function that it was passed to.
            if not asked or (isinstance(error, Inconclusive) and not isinstance(error, NotPure)):
                raise
        budget.confined = False
        with unconfined():
            return decide(call, budget)


def _decide(call: Call, budget: Budget, extent: Extent) -> Judgement:
    judgement = judge(call, budget)
    if extent.exhaustive:
        judgement = confirmed(judgement, call, budget)
    if judgement.verdict == "passed" and not call.narrow:
        with suppress(Exception):  # the verdict stands without these
            if call.function and differs_in_float32(call, budget):
                narrow = judge(replace(call, narrow=True), budget)
                if narrow.verdict == "failed" and not narrow.approximate:
                    return replace(narrow, reason=f"{narrow.reason}; that is in float32, and in float64 it is right")
            if extent.float32_remark and (remark := why_float32_fails(call, budget)):
                judgement = replace(judgement, reason=f"{judgement.reason}; {remark}")
    return _to_second_order(judgement, call, budget) if extent.second_order else judgement


def _to_second_order(first: Judgement, call: Call, budget: Budget) -> Judgement:
    if first.verdict != "passed":
        return first
    try:
        second = judge(replace(call, second_order=True), budget)
    except NotPure:
        raise
    except Exception as error:
        second = _given_up(error)
    if second.verdict == "passed":
        return replace(first, reason=f"{first.reason}; the second derivatives agree too")
    but = "; " if second.verdict == "failed" else ", but the second could not be checked: "
    return replace(second, reason=f"the first derivatives are right{but}{second.reason}", second_order=True)


def _in_float32_if_need_be(call: Call, budget: Budget, decide: _Decide) -> Judgement:
    try:
        return decide(call, budget)
    except Inconclusive:
        raise
    except Exception:
        with suppress(Exception):  # the first error says more
            judgement = decide(replace(call, narrow=True), budget)
            return replace(
                judgement, reason=f"{judgement.reason}; that is in float32, since it does not run in float64"
            )
        raise


def _on_few_samples(call: Call, budget: Budget, batch_size: int | None, decide: _Decide) -> Judgement:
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
