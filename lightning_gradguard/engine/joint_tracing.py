"""Has all ranks of a sharded model trace the same steps. They agree in the exchange that ends a window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_gradguard.common.records import record
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.evidence.non_finite import NonFiniteStep
from lightning_gradguard.evidence.traces import Suspicion
from lightning_gradguard.tracing.nonfinite import Birth, find_birth, is_independent

_OTHERS, _NAN = "other ranks", "non-finite step"
_BATCHES_AFTER_NAN = 4


@record
class Wishes:
    """What one rank tells the others.

    Attributes:
        suspicions: Those that wait for a trace.
        spoilt: The step whose NaN it has looked for, and its number.
        found: It knows where that was born.
    """

    can_trace: bool
    suspicions: Sequence[Suspicion]
    spoilt: tuple[NonFiniteStep, int] | None
    found: bool


class JointTracing:
    """A replay would have to gather the weights, so the birth of a NaN is looked for in the batches that follow."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._spoilt: tuple[NonFiniteStep, int] | None = None
        self._birth: tuple[Birth, int] | None = None
        self._searched: int | None = None

    def wishes(self) -> Wishes:
        spoilt = self._spoilt and (replace(self._spoilt[0], optimizers=None), self._spoilt[1])
        return Wishes(self._planner.can_trace, self._planner.outstanding(but=_OTHERS), spoilt, self._birth is not None)

    def agree(self, wishes: Sequence[Wishes]) -> None:
        # A traced step runs compiled code eagerly, and its collectives may then come in another order.
        self._planner.can_trace = all(each.can_trace for each in wishes)
        asked = [suspicion for each in wishes for suspicion in each.suspicions]
        self._planner.suspect(_OTHERS, ())
        self._planner.suspect(_OTHERS, asked)
        # A NaN may reach only one rank's shards, and have been born on another.
        spoilt = [each.spoilt for each in wishes if each.spoilt is not None]
        if 0 < len(spoilt) < len(wishes) and not any(each.found for each in wishes):
            self._search(*(self._spoilt or spoilt[0]))

    def follow_up(self, step: NonFiniteStep, compiled: bool) -> NonFiniteStep:
        """The step with what is known of its birth. If that is nothing, the next batches are traced."""
        if step.birth is not None or step.bad_fields:
            return step
        if self._birth is not None:
            return replace(step, birth=self._birth[0], traced_at=self._birth[1])
        self._search(step, self._planner.step)
        return replace(step, followed=self._planner.can_trace and not compiled)

    def explained(self) -> tuple[NonFiniteStep, int] | None:
        """The spoilt step and its number, on the batch that has shown its birth."""
        if self._searched is None or self._spoilt is None:
            return None
        (step, number), traces = self._spoilt, self._planner.traces_so_far(_NAN)
        fresh, self._searched = traces[self._searched :], len(traces)
        for trace in fresh:
            birth = find_birth(trace)
            # Another batch says nothing of this one, and once the weights are lost, most NaNs come from them.
            if birth and birth.place != "batch" and (step.fate != "applied" or is_independent(birth)):
                self._birth, self._searched = (birth, trace.step), None
                return replace(step, birth=birth, traced_at=trace.step), number
        return None

    def _search(self, step: NonFiniteStep, number: int) -> None:
        self._spoilt, self._searched = (step, number), 0
        self._planner.suspect(_NAN, ())
        self._planner.suspect(_NAN, [Suspicion(deep=True, batches=1 if step.fate == "applied" else _BATCHES_AFTER_NAN)])
