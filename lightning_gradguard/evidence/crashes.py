"""The errors of torch that name neither the parameter nor the line at fault."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lightning_gradguard.common.names import clean
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.numerics import NO_GRADIENT
from lightning_gradguard.evidence.parameters import Floats, Parameters
from lightning_gradguard.findings import GradGuardError
from lightning_gradguard.tracing.record import Trace

NO_GRAPH = 'the loss has no graph, which is why torch raises "element 0 of tensors does not require grad"'
UNUSED = "DDP expects a gradient for every parameter, and raises its error about unused ones at the next step"
_MAY_MEAN_NAN = re.compile(r"\b(nans?|inf|invalid values|between 0 and 1)\b|finite", re.IGNORECASE)


@record
class Crash:
    """Missing gradients are about to end the run.

    Attributes:
        reason: ``NO_GRAPH`` or ``UNUSED``.
        missing: The parameters that require a gradient and have none.
        trace: That of the step, unless it could not be replayed.
    """

    reason: str
    missing: Sequence[str]
    trace: Trace | None = None


def means_no_graph(exception: BaseException) -> bool:
    return "does not require grad" in _message(exception)


def may_mean_nan(exception: BaseException) -> bool:
    return bool(_MAY_MEAN_NAN.search(_message(exception)))


def are_unused(parameters: Parameters, norms: Floats, overlooked: Sequence[str]) -> bool:
    """Whether gradients are missing that DDP does not overlook."""
    unused = parameters.select((norms == NO_GRADIENT) & parameters.registered)
    return bool(unused and set(unused) - set(map(clean, overlooked)))


def _message(exception: BaseException) -> str:
    ours = isinstance(exception, GradGuardError)
    return str(exception) if isinstance(exception, RuntimeError | ValueError | AssertionError) and not ours else ""
