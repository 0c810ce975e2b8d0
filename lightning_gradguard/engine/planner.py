"""Decides what is read when. Readings and windows depend on counts alone, so all ranks agree on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from lightning_gradguard.engine.allowance import Allowance
from lightning_gradguard.engine.options import Requests
from lightning_gradguard.evidence.rounds import Turn
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.tracing.record import Trace

_FIRST_WINDOWS = (1, 2, 3, 5, 10)
_EARLY_BATCHES = 150
_EARLY_LENGTH = 10
_LENGTH = 40
# However far apart readings are, a verdict needs several of them.
_MAX_SPAN = 10
# Traces and probes that a reading calls for take this many batches after it.
_FOLLOW_UP = 6
# Weights that start at zero hide a fault at first, and have moved by now.
_SECOND_LOOK = 100
_FIRST_GAP = 10
_ROUND_INTERVAL = 1000
# Enough for two turns of a generator that steps after every fifth batch.
_PASS_BATCHES, _PASS_INTERVAL = 16, 500
# Fingerprints come in runs, since workers repeat each other's batches in turn.
_FIRST_BATCHES, _BATCH_RUN, _BATCH_INTERVAL = 64, 8, 500
# Under accumulation, all batches of a step but the first may be late.
_LATE_ATTEMPT = 0.1
_NO_TRACES = {(one, other): Traces({}, one, other) for one, other in product((False, True), repeat=2)}

Task = Literal["graph", "unregistered", "curves", "probes", "mixing", "histograms"]
_OF_A_WINDOW = ("unregistered", "curves")


class Timing:
    """When a task is due: early on, and then at every multiple of the interval.

    Args:
        interval: In steps.
        batches: The early batches, counted from 0. With none, steps 0, 10, 20, 40 and so on.
        allowance: If given, each full round but the first waits until that has room for one like the last.

    Attributes:
        seconds: The CPU time of the last full round.
    """

    def __init__(self, interval: int, batches: Sequence[int] = (), allowance: Allowance | None = None) -> None:
        self.seconds = 0.0
        self._interval, self._doubles, self._allowance = interval, not batches, allowance
        self._batches = [*batches, math.inf]
        self._step = math.inf if batches else 0
        self._retry, self._retries = math.inf, 0

    @property
    def due(self) -> tuple[float, float]:
        """The batch and the step, either of which gives it a turn."""
        return self._batches[0], min(self._step, self._retry)

    def take(self, batch: int, step: int) -> Turn | None:
        """If the task is due, give it its turn and move on to the next."""
        early = batch >= self._batches[0]
        if not early and step < self._step:
            if step < self._retry:
                return None
            self._retry = math.inf
            return Turn.RETRY
        self._batches = [later for later in self._batches if later > batch]
        self._step, self._retry, self._retries = (step // self._interval + 1) * self._interval, math.inf, 0
        if self._doubles and step < self._interval:
            self._step = min(self._step, _FIRST_GAP * 2 ** (step // _FIRST_GAP).bit_length())
        if self._allowance is not None and self.seconds and not self._allowance.affords(self.seconds, early):
            return Turn.REDUCED
        self.seconds = 0.0
        return Turn.FULL

    def retry(self, step: int) -> None:
        """Wait ever longer, since each try costs a compiled model a slow batch; odd waits meet alternating branches."""
        self._retries += 1
        self._retry = step + 2**self._retries - 1


@dataclass
class _Inquiry:
    """A suspicion's traces, and how many batches were traced for it."""

    traces: list[Trace] = field(default_factory=list)
    attempts: float = 0

    def is_over(self, suspicion: Suspicion) -> bool:
        # A batch may have no backward pass.
        return len(self.traces) >= suspicion.batches or self.attempts > suspicion.batches


class Planner:
    """Windows are short at first, so that a broken start is reported at once, and then longer and cheaper.

    Attributes:
        batches: How many batches have begun.
        step: The present batch's place on the axis of the logged scalars.
        continues_step: Whether it adds to the gradients of the batch before.
        accumulating: Whether the present batch has no optimizer step.
        step_is_read: Whether the gradients of the present step are read, after its last batch.
        reading: Whether the gradients of the present batch are read.
        resting: Whether the present batch is far from any reading, so that its loss is all that matters.
        closing: Whether the present batch ends a window.
        late: Whether it was told of only after its forward pass, which therefore cannot be watched.
        span: How many batches the present reading stands for.
        reads_graph: Whether the graphs of its losses are read.
        reads_batch: Whether its fingerprint is taken.
        follows_passes: Whether its backward passes and optimizer steps are followed one by one.
        has_due_task: Whether any task of a batch may have its turn. On most batches, none need be asked.
        timings: Those of the tasks that are not done on every step.
        allowance: For the work that nobody has asked for.
        can_trace: Whether suspicions are followed up.
        compiled: Whether compiled code is known to run, so that only a certain fault is worth an eager step.
    """

    def __init__(self, every_n_steps: int, manual: bool, requests: Requests) -> None:
        self.batches = self.step = 0
        self.resting = self.step_is_read = self.continues_step = self.accumulating = self.reading = self.closing = False
        self.reads_batch = self.reads_graph = self.follows_passes = self.can_trace = self.compiled = self.late = False
        self._graph_batch = 0
        self.span = 1
        self._every_n_steps, self._manual = every_n_steps, manual
        self.allowance = allowance = Allowance()
        self._last_reading, self._next_close = 0, 1
        self.timings: dict[Task, Timing] = {
            "graph": Timing(200, (0, 8, 48, 108)),
            "unregistered": Timing(500, [2**power - 1 for power in range(9)]),
            "curves": Timing(500),
        }
        if probes := requests.probes:
            named = bool(probes.modules)
            early, budgeted = (0,) if named else (0, _SECOND_LOOK), not (named or probes.every_n_steps)
            self.timings["probes"] = Timing(
                probes.every_n_steps or _ROUND_INTERVAL, early, allowance if budgeted else None
            )
        if requests.mixing:
            interval = requests.mixing.every_n_steps
            # The first batch builds lazy layers and compiles helper functions, which should not meet a hook.
            self.timings["mixing"] = Timing(
                interval or _ROUND_INTERVAL, (1, _SECOND_LOOK), None if interval else allowance
            )
        if requests.histograms:
            self.timings["histograms"] = Timing(requests.histograms.every_n_steps)
        self.has_due_task, self._due_batch, self._due_step = True, 0.0, 0.0
        self._inquiries: dict[str, dict[Suspicion, _Inquiry]] = {}
        self._served: list[tuple[Suspicion, _Inquiry]] = []

    def advance(self, step: int, accumulating: bool, late: bool = False) -> None:
        self.late = late
        self.step, self.continues_step, self.accumulating = step, self.accumulating, accumulating
        self.batches += 1
        self.step_is_read = step % self._every_n_steps == 0
        self.reading = self.step_is_read and not accumulating
        self.closing = self.reading and self.batches >= self._next_close
        # By hand, optimizers may step only on batches that are never read.
        self.resting = not (self.step_is_read or self._manual) and self.batches > max(
            _EARLY_BATCHES, self._last_reading + _FOLLOW_UP
        )
        if self.reading:
            self.span, self._last_reading = min(self.batches - self._last_reading, _MAX_SPAN), self.batches
        self.has_due_task = self.batches > self._due_batch or step >= self._due_step
        if self.has_due_task and not self.resting and self.take("graph"):
            self._graph_batch = self.batches
        self.reads_graph = self.batches <= self._graph_batch + 1  # two batches in a row, since losses may alternate
        self.reads_batch = self.closing or self.batches <= _FIRST_BATCHES or self.batches % _BATCH_INTERVAL < _BATCH_RUN
        self.follows_passes = self._manual and (self.batches - 1) % _PASS_INTERVAL < _PASS_BATCHES
        if self.closing:
            length = max(_EARLY_LENGTH if self.batches < _EARLY_BATCHES else _LENGTH, 2 * self._every_n_steps)
            self._next_close = next((end for end in _FIRST_WINDOWS if end > self.batches), self.batches + length)

    def take(self, task: Task, ahead: int = 0) -> Turn | None:
        """The task's turn, if it is due now or ``ahead`` steps from now."""
        timing = self.timings.get(task)
        turn = None if timing is None else timing.take(self.batches - 1, self.step + ahead)
        if turn is not None:
            self._note_due()
        return turn

    def retry(self, task: Task) -> None:
        self.timings[task].retry(self.step)
        self._note_due()

    def _note_due(self) -> None:
        dues = [timing.due for task, timing in self.timings.items() if task not in _OF_A_WINDOW]
        self._due_batch, self._due_step = map(min, zip(*dues, strict=True))

    def suspect(self, rule: str, suspicions: Sequence[Suspicion]) -> None:
        """Replace a rule's suspicions. One that it has dropped is forgotten, with its traces."""
        known = self._inquiries.pop(rule, {})
        if suspicions:
            self._inquiries[rule] = {suspicion: known.get(suspicion) or _Inquiry() for suspicion in suspicions}

    def traces_for(self, rule: str, final: bool) -> Traces:
        possible = self.can_trace and not final
        if rule not in self._inquiries:
            return _NO_TRACES[possible, self.compiled]
        inquiries = self._inquiries[rule].items()
        answers = {suspicion: inquiry.traces for suspicion, inquiry in inquiries if inquiry.is_over(suspicion)}
        return Traces(answers, possible, self.compiled)

    def traces_so_far(self, rule: str) -> list[Trace]:
        return [trace for inquiry in self._inquiries.get(rule, {}).values() for trace in inquiry.traces]

    def outstanding(self, but: str) -> list[Suspicion]:
        """What is left to trace, in a form that another rank can be sent."""
        return [
            replace(suspicion, about=None, batches=suspicion.batches - len(inquiry.traces))
            for rule, inquiries in self._inquiries.items()
            for suspicion, inquiry in inquiries.items()
            if rule != but and not inquiry.is_over(suspicion)
        ]

    def trace_request(self, is_compiled: Callable[[], bool]) -> Suspicion | None:
        """One trace for all suspicions that the present batch can settle; None on a healthy run."""
        if not self._inquiries:
            return None
        waiting = [
            (suspicion, inquiry)
            for inquiries in self._inquiries.values()
            for suspicion, inquiry in inquiries.items()
            if not inquiry.is_over(suspicion) and suspicion.after <= self.step
        ]
        for _, inquiry in waiting if self.late else ():
            inquiry.attempts += _LATE_ATTEMPT
        if not waiting or self.late:
            return None
        self.compiled = self.compiled or is_compiled()
        certain = any(suspicion.certain for suspicion, _ in waiting)
        self._served = waiting if certain or not self.compiled else []
        return Suspicion(deep=any(s.deep for s, _ in self._served), certain=certain) if self._served else None

    def traced(self, trace: Trace) -> None:
        self.compiled |= trace.opaque
        served, self._served = self._served, []
        for _, inquiry in served:
            inquiry.traces += [trace] * bool(trace.passes)
            inquiry.attempts += 1
