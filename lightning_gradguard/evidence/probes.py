"""Backward passes compared with finite differences: which calls are captured, and what their probes say."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from lightning_gradguard.common import names, settings
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.function_survey import FunctionSurvey
from lightning_gradguard.evidence.model import is_compiled, modules_of
from lightning_gradguard.evidence.probe_order import in_probing_order
from lightning_gradguard.evidence.rounds import RoundReader, Turn
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.api import investigate, result_of
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture, watchable
from lightning_gradguard.probing.copying import tensors_in
from lightning_gradguard.probing.functions import Uses
from lightning_gradguard.probing.limits import MAX_SECONDS, TOO_SLOW, Budget
from lightning_gradguard.probing.reach import Reach, Returned
from lightning_gradguard.probing.shrinking import count_weights
from lightning_gradguard.probing.verdicts import Judgement
from lightning_gradguard.probing.watching import obstacle as why_calls_are_unseen
from lightning_gradguard.probing.watching import watching_functions
from lightning_gradguard.source.frames import origin_of
from lightning_gradguard.tracing.eager import eager
from lightning_gradguard.tracing.operations import tensors_of_batch

# A round has this many batches to find a submodule that is called and has a gradient.
_ROUND = 6
# A probe with default settings may take the longer of these.
_UNASKED_SECONDS, _UNASKED_BATCHES = 2.0, 30
_FOR_A_FUNCTION = "`probe()`, or call it from a submodule that is named in `GradCheck(modules=...)`"
_SHARDED = "its weights are sharded across ranks"


@record
class ProbeSettings:
    """The arguments of ``GradCheck``."""

    modules: Sequence[str]
    every_n_steps: int | None
    second_order: bool | None
    exhaustive: bool
    max_seconds: float
    max_elements: int
    max_routine_elements: int


@record
class Probe:
    """One comparison.

    Attributes:
        result: What the user is shown.
        judgement: All that is known.
        culprit: The name to blame if it failed.
        required: The check cannot pass without a verdict on it.
    """

    result: ProbeResult
    judgement: Judgement
    culprit: str
    required: bool = False


@record
class Probes:
    """The probes of one batch.

    Attributes:
        named: The user has chosen their modules.
        obstacle: Why there are none, or not all that there could be.
        awaited: What is known to need a probe and has had none yet.
        functions: The names of the Functions that training goes through, if it is known.
    """

    probes: Sequence[Probe] = ()
    named: bool = False
    obstacle: str = ""
    awaited: str = ""
    functions: Collection[str] | None = None


@record
class _Target:
    """``module`` is empty for a Function that no submodule calls; ``call`` is None if there is an ``obstacle``."""

    subject: str
    module: str
    call: Call | None
    max_elements: int
    obstacle: str = ""
    required: bool = False
    twice: bool = False


class ProbeReader(RoundReader):
    def __init__(self, module: nn.Module, sharded: bool, options: ProbeSettings) -> None:
        super().__init__(module, sharded)
        self._options = options
        self._batch_size: int | None = None
        self._unasked_seconds = math.inf
        self._survey = FunctionSurvey(self._note_reach)

    def next_batch(self) -> None:
        """Called for every batch that is read, also between rounds."""

    def note_loss(self, loss: Tensor) -> None:
        """Called with the loss of each backward pass, also between rounds. It may start ``watching``."""
        raise NotImplementedError

    def _running(self) -> Iterable[Returned | None]:
        """The outputs of the module calls that were captured in this batch."""
        raise NotImplementedError

    def _note_reach(self, reach: Reach) -> None:
        for returned in filter(None, self._running()):
            returned.note(reach)

    def _note_batch_size(self, data: Any) -> None:
        self._batch_size = next((tensor.size(0) for tensor in tensors_of_batch(data) if tensor.ndim), None)

    def _probe(self, target: _Target) -> Probe:
        options = self._options
        budget = Budget(options.max_seconds, target.max_elements)
        budget.unasked_seconds = self._unasked_seconds
        if target.call is None:
            judgement = Judgement("inconclusive", target.obstacle)
        else:
            judgement = investigate(
                target.call,
                budget,
                self._batch_size,
                exhaustive=options.exhaustive,
                second_order=target.twice if options.second_order is None else options.second_order,
                asked=bool(options.modules),
            )
        judgement = _for_training(judgement, target.module)
        if target.max_elements != options.max_elements:
            judgement = replace(judgement, reason=judgement.reason.replace("`max_elements=", "`max_routine_elements="))
        result = result_of(target.subject, judgement, budget.seconds)
        return Probe(result, judgement, judgement.module or target.module or target.subject, target.required)


class NamedProbeReader(ProbeReader):
    """Each module that the user has named, in the first batch of a round that calls it.

    Raises:
        SettingError: If a pattern matches no submodule.
    """

    def __init__(self, module: nn.Module, sharded: bool, options: ProbeSettings) -> None:
        super().__init__(module, sharded, options)
        self._named: dict[str, None] = {}
        self._pending: list[str] = []
        self._captures: dict[str, Capture] = {}
        self._probed: set[str] = set()
        self._retrying = False
        known = [name for name in modules_of(module) if name]
        for pattern in options.modules:
            matches = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
            if not matches:
                nearest = settings.suggestion(pattern, known)
                raise settings.SettingError(f"`{pattern}` in `modules` matches no submodule{nearest}")
            self._named.update(dict.fromkeys(matches))

    def begin_round(self, turn: Turn) -> None:
        self.watching, self._retrying = True, turn is Turn.RETRY
        self._pending = self._pending if self._retrying else list(self._named)

    def begin_batch(self, data: Any, cleanup: ExitStack) -> None:
        # A module that was not seen may be called by a compiled function.
        if self._retrying or is_compiled(self._module):
            cleanup.enter_context(eager())
        self._note_batch_size(data)
        self._survey.watch(cleanup)
        modules = modules_of(self._module)
        self._captures = {
            name: cleanup.enter_context(Capture(modules[name], self._options.max_elements, self._batch_size))
            for name in self._pending
            if name in modules
        }

    def note_loss(self, loss: Tensor) -> None:
        if self.watching:
            self._survey.note_loss(loss)

    def _running(self) -> Iterable[Returned | None]:
        return (capture.returned for capture in self._captures.values())

    def take(self, step: int) -> Probes:
        twice = bool(self._survey.twice)
        probes = [self._probe(replace(target, required=True, twice=twice)) for target in self._targets(step)]
        self.watching, self.wants_retry = False, bool(self._pending)
        return Probes(probes, named=True)

    def _targets(self, step: int) -> Iterator[_Target]:
        captures, self._captures, limit = self._captures, {}, self._options.max_elements
        for name, capture in captures.items():
            if capture.call is None and not capture.obstacle:
                if name not in self._probed:  # an earlier verdict says more than this one
                    yield _Target(
                        name, name, None, limit, f"it was not called at step {step}, and is tried again later"
                    )
                continue
            self._pending.remove(name)
            self._probed.add(name)
            if self._sharded and any(True for _ in modules_of(self._module)[name].parameters()):
                yield _Target(name, name, None, limit, _SHARDED)
            else:
                yield _Target(name, name, _as_used(capture.call, capture.returned), limit, capture.obstacle)


class DefaultProbeReader(ProbeReader):
    """In each round, the custom Functions in the graph with the modules that call them, and one other submodule.

    A reduced round probes only Functions that are new. So do the batches after a step in which one first shows.
    """

    def __init__(self, module: nn.Module, sharded: bool, options: ProbeSettings) -> None:
        super().__init__(module, sharded, options)
        self._routine_limit = min(options.max_elements, options.max_routine_elements)
        self._obstacle = ""
        self._age = _ROUND  # the batches that the present round has had
        self._next_module, self._batch_began = 0, 0.0
        self._slow: set[str] = set()
        self._done: set[str] = set()
        self._impure: set[str] = set()
        self._culprits: dict[str, str] = {}
        self._uses: Uses | None = None
        self._routine: tuple[str, Capture] | None = None
        self._skipped: list[_Target] = []
        self._crowded = self._compiled = self._wants_module = self._begins = self._began_last_batch = False

    def next_batch(self) -> None:
        self._survey.next_batch()

    def begin_round(self, turn: Turn) -> None:
        self._obstacle, self.watching, self._compiled = self._why_not_watchable(), True, is_compiled(self._module)
        # A round's first batch is only read, unless the one before has just done that.
        self._age = _ROUND if self._compiled else int(self._began_last_batch)
        self._begins, self._wants_module = True, turn is Turn.FULL
        self._survey.begin_round(turn is Turn.FULL)
        if turn is Turn.FULL:
            if not self._crowded:  # a crowded round left callers out, and this one goes on with them
                self._done = set()
            self._crowded = False

    def begin_batch(self, data: Any, cleanup: ExitStack) -> None:
        self._uses = self._routine = None
        self._batch_began = time.process_time()
        if self._compiled:
            return
        self._note_batch_size(data)
        if functions := self._survey.awaited():
            limits = self._options.max_elements, self._routine_limit
            self._uses = Uses(modules_of(self._module), self._done | self._impure, *limits, self._batch_size)
            cleanup.enter_context(watching_functions(functions, self._uses.note))
        if 0 < self._age < _ROUND and self._wants_module and not self._sharded:
            self._capture_next_module(cleanup)
        if self._age == 1 or self._routine or self._survey.is_waiting:
            self._survey.watch(cleanup)

    def note_loss(self, loss: Tensor) -> None:
        if not self._compiled:
            self._survey.note_loss(loss)
            self.watching |= self._survey.is_waiting

    def _running(self) -> Iterable[Returned | None]:
        yield from (use.returned for use in (self._uses.found.values() if self._uses else ()))
        yield self._routine[1].returned if self._routine else None

    def take(self, step: int) -> Probes:
        asks_more = self._survey.end_batch(self._uses.called if self._uses else ())
        if self._options.max_seconds == MAX_SECONDS and not (self._options.exhaustive or self._options.every_n_steps):
            self._unasked_seconds = max(_UNASKED_SECONDS, _UNASKED_BATCHES * (time.process_time() - self._batch_began))
        targets, self._skipped = self._skipped, []
        probes: dict[str, Probe] = {}
        for target in (*targets, *self._function_targets(), *self._module_targets()):
            if target.subject not in probes and not self._is_left_out(target):
                probes[target.subject] = self._probe(target)
                self._remember(target, probes[target.subject])
        if self._routine is not None and self._routine[0] in self._impure:  # the next one takes its place
            self._next_module, self._wants_module = self._next_module - 1, True
        if asks_more:
            self._done.clear()
        self._routine = None
        self._age += 1
        self._began_last_batch, self._begins = self._begins, False
        self.watching = self._age < _ROUND or (self._survey.is_waiting and not self._compiled)
        too_soon = "probes begin in the second batch" if self._age == 1 else ""
        awaited = "" if too_soon else why_calls_are_unseen() or self._survey.unprobed
        in_use = None if self._compiled else self._survey.in_use
        return Probes(list(probes.values()), obstacle=self._obstacle or too_soon, awaited=awaited, functions=in_use)

    def _remember(self, target: _Target, probe: Probe) -> None:
        if probe.judgement.impure:
            self._impure.add(target.subject)
        elif TOO_SLOW in probe.result.reason:
            self._slow |= {target.subject, target.module} - {""}
        elif probe.result.verdict == "failed":
            self._culprits[target.subject] = probe.culprit
        elif probe.result.verdict == "passed":
            self._culprits.pop(target.subject, None)

    def _is_left_out(self, target: _Target) -> bool:
        if target.subject in self._impure or target.subject in self._slow:
            return True
        if target.call is None or target.call.function is not None:
            return False
        # A module around a slow part is slower still, and one around a culprit would only fail again.
        culprits = (culprit for subject, culprit in self._culprits.items() if subject != target.subject)
        return any(names.is_within(part, target.module) for part in (*self._slow, *culprits))

    def _capture_next_module(self, cleanup: ExitStack) -> None:
        modules = watchable(modules_of(self._module))
        candidates = [name for name in in_probing_order(modules, self._routine_limit) if name not in self._impure]
        if not candidates:
            self._wants_module = False
            return
        name = candidates[self._next_module % len(candidates)]
        self._next_module += 1
        if count_weights(modules[name]) > self._routine_limit:
            reason = f"its weights are larger than `max_routine_elements={self._routine_limit}`"
            self._skipped.append(_Target(name, name, None, self._routine_limit, reason))
        else:
            capture = Capture(modules[name], self._routine_limit, self._batch_size)
            self._routine = name, cleanup.enter_context(capture)

    def _function_targets(self) -> Iterator[_Target]:
        uses, self._uses = self._uses, None
        if uses is None:
            return
        self._done.update(uses.found)
        self._crowded |= uses.crowded
        for use in uses.found.values():
            call = use.call and replace(use.call, unused=self._survey.unused.get(use.key, frozenset()))
            limit, twice = self._options.max_elements, use.key in self._survey.twice
            yield _Target(use.subject, use.module, call, limit, use.obstacle, required=True, twice=twice)
            if use.caller is not None and not self._sharded:
                yield _Target(use.module, use.module, _as_used(use.caller, use.returned), self._routine_limit)

    def _module_targets(self) -> Iterator[_Target]:
        if self._routine is not None:
            name, capture = self._routine
            call = _as_used(capture.call, capture.returned)
            if capture.obstacle or (call is not None and _has_gradient(call)):
                self._wants_module = False
                yield _Target(name, name, call, self._routine_limit, capture.obstacle)


def _for_training(judgement: Judgement, module: str) -> Judgement:
    """Excuse the failures that are no finding in a run, and name the culprit from the model's root."""
    # A NaN that reaches a weight is found, with its line, where it happens.
    if judgement.approximate or judgement.not_finite:
        judgement = replace(judgement, verdict="inconclusive", deliberate=judgement.approximate)
    if judgement.impure:
        way = f'`GradCheck(modules="{module}")`' if module else _FOR_A_FUNCTION
        reason = f"not probed, since {judgement.reason}; to probe it all the same, use {way}"
        judgement = replace(judgement, reason=reason)
    in_torch = judgement.location is not None and origin_of(judgement.location.file) == "framework"
    if judgement.verdict == "failed" and in_torch and not judgement.function:
        reason = "finite differences disagree with torch's own layer, which is too steep here for them to hold"
        return Judgement("inconclusive", reason)
    return replace(judgement, module=f"{module}.{judgement.module}") if judgement.module else judgement


def _as_used(call: Call | None, returned: Returned | None) -> Call | None:
    return call if call is None or returned is None else replace(call, unused=returned.unused)


def _has_gradient(call: Call) -> bool:
    weights = call.target.parameters() if isinstance(call.target, nn.Module) else ()
    return any(tensor.requires_grad for tensor in (*weights, *tensors_in((call.args, call.kwargs))))
