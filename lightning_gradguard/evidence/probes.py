"""Backward passes compared with finite differences: which calls are captured, and what their probes say."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function
from torchmetrics import Metric

from lightning_gradguard.common import names, settings
from lightning_gradguard.evidence.model import is_compiled, modules_of
from lightning_gradguard.evidence.rounds import RoundReader, Turn
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.api import investigate, result_of
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture, watchable
from lightning_gradguard.probing.functions import Uses
from lightning_gradguard.probing.graph import functions_in
from lightning_gradguard.probing.internals import belongs_to_torch
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.verdicts import Judgement
from lightning_gradguard.probing.watching import watching_functions
from lightning_gradguard.source.frames import is_users_class, origin_of
from lightning_gradguard.tracing.eager import eager
from lightning_gradguard.tracing.operations import tensors_of_batch

# A round's graphs are read for two batches and its calls awaited for a few more, since losses may alternate.
_SURVEYED, _AWAITED = 2, 6
_FOR_A_FUNCTION = "`probe()`, or call it from a submodule that is named in `GradCheck(modules=...)`"
_SHARDED = "its weights are sharded across ranks"


@dataclass(frozen=True)
class ProbeSettings:
    """The arguments of ``GradCheck``."""

    modules: Sequence[str]
    every_n_steps: int
    exhaustive: bool
    max_seconds: float
    max_elements: int
    max_routine_elements: int


@dataclass(frozen=True)
class Probe:
    """One comparison.

    Attributes:
        result: What the user is shown.
        judgement: All that is known.
        culprit: The name to blame if it failed.
    """

    result: ProbeResult
    judgement: Judgement
    culprit: str


@dataclass(frozen=True)
class Probes:
    """The probes of one batch.

    Attributes:
        named: The user has chosen their modules.
        obstacle: Why there are none, or not all that there could be.
    """

    probes: Sequence[Probe] = ()
    named: bool = False
    obstacle: str = ""


@dataclass(frozen=True)
class _Target:
    """``module`` is empty for a Function that no submodule calls; ``call`` is None if there is an ``obstacle``."""

    subject: str
    module: str
    call: Call | None
    max_elements: int
    obstacle: str = ""


class _ProbeReader(RoundReader):
    def __init__(self, module: nn.Module, sharded: bool, options: ProbeSettings) -> None:
        super().__init__(module, sharded)
        self._options = options
        self._batch_size: int | None = None

    def _note_batch_size(self, data: Any) -> None:
        self._batch_size = next((tensor.size(0) for tensor in tensors_of_batch(data) if tensor.ndim), None)

    def _probe(self, target: _Target) -> Probe:
        budget = Budget(self._options.max_seconds, target.max_elements)
        if target.call is None:
            judgement = Judgement("inconclusive", target.obstacle)
        else:
            exhaustive, asked = self._options.exhaustive, bool(self._options.modules)
            judgement = investigate(target.call, budget, self._batch_size, exhaustive=exhaustive, asked=asked)
        if judgement.impure:
            way = f'`GradCheck(modules="{target.module}")`' if target.module else _FOR_A_FUNCTION
            reason = f"not probed, since {judgement.reason}; to probe it all the same, use {way}"
            judgement = replace(judgement, reason=reason)
        in_torch = judgement.location is not None and origin_of(judgement.location.file) == "framework"
        if judgement.verdict == "failed" and in_torch and not judgement.function:
            reason = "finite differences disagree with torch's own layer, which is too steep here for them to hold"
            judgement = Judgement("inconclusive", reason)
        if judgement.module:
            judgement = replace(judgement, module=f"{target.module}.{judgement.module}")
        if target.max_elements != self._options.max_elements:
            judgement = replace(judgement, reason=judgement.reason.replace("`max_elements=", "`max_routine_elements="))
        result = result_of(target.subject, judgement, budget.seconds)
        return Probe(result, judgement, judgement.module or target.module or target.subject)


class NamedProbeReader(_ProbeReader):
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
        modules = modules_of(self._module)
        self._captures = {
            name: cleanup.enter_context(Capture(modules[name], self._options.max_elements, self._batch_size))
            for name in self._pending
            if name in modules
        }

    def take(self, step: int) -> Probes:
        probes = [self._probe(target) for target in self._targets(step)]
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
                yield _Target(name, name, capture.call, limit, capture.obstacle)


class DefaultProbeReader(_ProbeReader):
    """In each round, the custom Functions in the graph with the modules that call them, and one other submodule.

    A reduced round probes only Functions that are new.
    """

    def __init__(self, module: nn.Module, sharded: bool, options: ProbeSettings) -> None:
        super().__init__(module, sharded, options)
        self._routine_limit = min(options.max_elements, options.max_routine_elements)
        self._obstacle = ""
        self._age = _AWAITED
        self._turn = 0
        self._done: set[str] = set()
        self._impure: set[str] = set()
        self._culprits: dict[str, str] = {}
        self._met: list[type[Function]] = []
        self._seen: set[type[Function]] = set()
        self._ever_seen: set[str] = set()
        self._awaited: list[type[Function]] = []
        self._uses: Uses | None = None
        self._in_turn: tuple[str, Capture] | None = None
        self._skipped: list[_Target] = []
        self._crowded = self._full = self._wants_module = False

    def begin_round(self, turn: Turn) -> None:
        if self._age < _SURVEYED:
            return
        self._obstacle, self.watching = self._why_not_watchable(), True
        self._age = _AWAITED if is_compiled(self._module) else 0
        self._seen, self._awaited = set(), []
        self._full = self._wants_module = turn is Turn.FULL
        if self._full:
            self._done, self._crowded = self._done if self._crowded else set(), False

    def begin_batch(self, data: Any, cleanup: ExitStack) -> None:
        self._uses = self._in_turn = None
        if self._age >= _AWAITED:
            return
        self._note_batch_size(data)
        if self._awaited:
            limits = self._options.max_elements, self._routine_limit
            self._uses = Uses(modules_of(self._module), self._done | self._impure, *limits, self._batch_size)
            cleanup.enter_context(watching_functions(self._awaited, self._uses.note))
        if self._age and self._wants_module and not self._sharded:
            self._take_turn(cleanup)

    def note_loss(self, loss: Tensor) -> None:
        if self._age < _SURVEYED:
            self._met += functions_in(loss)

    def take(self, step: int) -> Probes:
        self._survey()
        targets, self._skipped = self._skipped, []
        probes: dict[str, Probe] = {}
        for target in (*targets, *self._function_targets(), *self._module_targets()):
            if target.subject not in {*probes, *self._impure} and not self._surrounds_a_culprit(target):
                probe = probes[target.subject] = self._probe(target)
                if probe.judgement.impure:
                    self._impure.add(target.subject)
                elif probe.result.verdict == "failed":
                    self._culprits[target.subject] = probe.culprit
                elif probe.result.verdict == "passed":
                    self._culprits.pop(target.subject, None)
        if self._in_turn is not None and self._in_turn[0] in self._impure:  # the next one takes its place
            self._turn, self._wants_module = self._turn - 1, True
        self._in_turn = None
        self._age += 1
        self.watching = self._age < _AWAITED
        too_soon = "probes begin in the second batch" * (self._age == 1)
        return Probes(list(probes.values()), obstacle=self._obstacle or too_soon)

    def _surrounds_a_culprit(self, target: _Target) -> bool:
        """Such a module would only fail again, after comparing each of its weights."""
        others = (culprit for subject, culprit in self._culprits.items() if subject != target.subject)
        is_module = target.call is not None and target.call.function is None
        return is_module and any(names.is_within(culprit, target.module) for culprit in others)

    def _survey(self) -> None:
        met, self._met = self._met, []
        for function in met:
            if function in self._seen or belongs_to_torch(function):
                continue
            self._seen.add(function)
            known_as = f"{function.__module__}.{function.__qualname__}"
            if known_as in self._ever_seen and not self._full:
                continue
            self._ever_seen.add(known_as)
            self._awaited.append(function)

    def _take_turn(self, cleanup: ExitStack) -> None:
        modules = watchable(modules_of(self._module))
        names = [name for name in _in_order(modules, self._routine_limit) if name not in self._impure]
        if not names:
            self._wants_module = False
            return
        name = names[self._turn % len(names)]
        self._turn += 1
        if _weights(modules[name]) > self._routine_limit:
            reason = f"its weights are larger than `max_routine_elements={self._routine_limit}`"
            self._skipped.append(_Target(name, name, None, self._routine_limit, reason))
        else:
            capture = Capture(modules[name], self._routine_limit, self._batch_size)
            self._in_turn = name, cleanup.enter_context(capture)

    def _function_targets(self) -> Iterator[_Target]:
        uses, self._uses = self._uses, None
        if uses is None:
            return
        self._awaited = [function for function in self._awaited if function not in uses.called]
        self._done.update(uses.found)
        self._crowded |= uses.crowded
        for use in uses.found.values():
            yield _Target(use.subject, use.module, use.call, self._options.max_elements, use.obstacle)
            if use.caller is not None and not self._sharded:
                yield _Target(use.module, use.module, use.caller, self._routine_limit)

    def _module_targets(self) -> Iterator[_Target]:
        if self._in_turn is not None:
            name, capture = self._in_turn
            if capture.call is not None or capture.obstacle:
                self._wants_module = False
                yield _Target(name, name, capture.call, self._routine_limit, capture.obstacle)


def _in_order(modules: dict[str, nn.Module], max_elements: int) -> list[str]:
    """The user's own classes first, then one of each other class, and last those that can give no verdict."""
    ranks: dict[str, tuple[bool, bool, bool]] = {}
    kinds: set[type] = set()
    for name, module in sorted(modules.items(), key=lambda named: _reluctance(named[1])):
        if name and not isinstance(module, Metric):
            kind = type(module)
            padded = any(getattr(part, "padding_idx", None) is not None for part in module.modules())
            ranks[name] = padded or _weights(module) > max_elements, not is_users_class(kind), kind in kinds
            kinds.add(kind)
    return sorted(ranks, key=ranks.__getitem__)


def _reluctance(module: nn.Module) -> float:
    """There is little to find in torch's own layers, and a large probe slows later steps by scattering the heap."""
    return (_weights(module) or math.inf) if type(module).__module__.startswith("torch.") else 0


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))
