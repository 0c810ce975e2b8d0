"""Recognises the errors of torch that name neither the parameter nor the line at fault."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lightning_gradguard.common.names import clean
from lightning_gradguard.findings import GradGuardError
from lightning_gradguard.observe.observations import NO_GRADIENT, Floats
from lightning_gradguard.observe.parameters import Parameters

NO_GRAPH = 'the loss has no graph, which is why torch raises "element 0 of tensors does not require grad"'
_UNUSED = "DDP expects a gradient for every parameter, and raises its error about unused ones at the next step"
_MAY_MEAN_NAN = re.compile(r"\b(nans?|inf|invalid values|between 0 and 1)\b|finite", re.IGNORECASE)


def means_no_graph(exception: BaseException) -> bool:
    return "does not require grad" in _message(exception)


def may_mean_nan(exception: BaseException) -> bool:
    return bool(_MAY_MEAN_NAN.search(_message(exception)))


def coming_under_ddp(parameters: Parameters, norms: Floats, overlooked: Sequence[str]) -> str:
    """The error that missing gradients are about to cause, if DDP does not overlook them all."""
    unused = parameters.select((norms == NO_GRADIENT) & parameters.registered)
    return _UNUSED if unused and set(unused) - set(map(clean, overlooked)) else ""


def _message(exception: BaseException) -> str:
    ours = isinstance(exception, GradGuardError)
    return str(exception) if isinstance(exception, RuntimeError | ValueError | AssertionError) and not ours else ""
