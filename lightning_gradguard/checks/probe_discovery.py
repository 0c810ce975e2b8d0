"""What ``GradCheck`` probes when nothing is named."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.autograd import Function
from torchmetrics import Metric

from lightning_gradguard.checks.probe_plans import Target
from lightning_gradguard.checks.rounds import Rounds
from lightning_gradguard.observe.observations import Batch, Run
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture, hookable
from lightning_gradguard.probing.functions import Uses, watching
from lightning_gradguard.probing.graph import functions_in
from lightning_gradguard.probing.opaque import belongs_to_torch, is_opaque
from lightning_gradguard.source.frames import is_users_class

# A round's graphs are read for two batches and its calls awaited for a few more, since losses may alternate.
_SURVEYED, _AWAITED = 2, 6
_OPAQUE = "it runs a native or Triton kernel; name its module in `modules` to probe it all the same"


class Discovery:
    """In each round, the custom Functions in the graph with the modules that call them, and one other submodule.

    A round that is not affordable probes only Functions that are new.
    """

    def __init__(self, run: Run, rounds: Rounds, max_elements: int, max_routine_elements: int) -> None:
        self._rounds = rounds
        self._max_elements, self._max_routine_elements = max_elements, min(max_elements, max_routine_elements)
        self._obstacle = self._rounds.obstacle(run)
        self._age = _AWAITED
        self._turn = 0
        self._done: set[str] = set()
        self._crowded = False
        self._met: list[type[Function]] = []
        self._seen: set[type[Function]] = set()
        self._ever_seen: set[str] = set()
        self._awaited: list[type[Function]] = []
        self._uses: Uses | None = None
        self._in_turn: tuple[str, Capture] | None = None
        self._skipped: list[Target] = []
        self._wants_module = self.watching = False

    def before_batch(self, batch: Batch) -> None:
        self._uses = self._in_turn = None
        if self._rounds.due(batch.step) and self._age >= _SURVEYED:
            self._begin_round(batch.run)
        self.watching = self._age < _AWAITED and not self._rounds.recompiled
        if not self.watching:
            return
        if self._age < _SURVEYED:
            batch.on_loss.append(lambda loss: self._met.extend(functions_in(loss)))
        if self._awaited:
            limits = self._max_elements, self._max_routine_elements
            self._uses = Uses(batch.run.modules(), self._done, *limits, batch.size)
            batch.cleanup.enter_context(watching(self._awaited, self._uses.note))
        if self._age and self._wants_module and not batch.run.sharded:
            self._take_turn(batch)
        if self._uses is not None or self._in_turn is not None:
            self._rounds.note_hooks(batch)
        self._age += 1

    def targets(self, batch: Batch) -> Iterator[Target]:
        with self._rounds.charging():
            self._survey()
            skipped, self._skipped = self._skipped, []
            yield from skipped
            probed: set[str] = set()
            for target in (*self._function_targets(batch.run), *self._module_targets()):
                if target.subject not in probed:
                    probed.add(target.subject)
                    yield target

    def sleeps_until(self) -> int:
        return 0 if self.watching else self._rounds.sleeps_until()

    def obstacle(self) -> str:
        if self._obstacle or self._rounds.batches > 1:
            return self._obstacle
        return "probes begin in the second batch"

    def memory(self) -> dict[str, Any]:
        return {"turn": self._turn}

    def recall(self, memory: dict[str, Any]) -> None:
        self._turn = memory.get("turn", 0)

    def _begin_round(self, run: Run) -> None:
        self._obstacle = self._rounds.obstacle(run)
        self._age = _AWAITED if run.compiled else 0
        self._seen, self._awaited, self._wants_module = set(), [], self._rounds.affordable
        if self._rounds.affordable:
            self._done, self._crowded = self._done if self._crowded else set(), False

    def _survey(self) -> None:
        met, self._met = self._met, []
        for function in met:
            if function in self._seen or belongs_to_torch(function):
                continue
            self._seen.add(function)
            known_as = f"{function.__module__}.{function.__qualname__}"
            if known_as in self._ever_seen and not self._rounds.affordable:
                continue
            self._ever_seen.add(known_as)
            if is_opaque(function):
                name = Call(function.apply, (), {}).name
                self._skipped.append(Target(name, "", None, self._max_elements, _OPAQUE))
            else:
                self._awaited.append(function)

    def _take_turn(self, batch: Batch) -> None:
        modules = hookable(batch.run.modules())
        names = _in_order(modules, self._max_routine_elements)
        if not names:
            self._wants_module = False
            return
        name = names[self._turn % len(names)]
        self._turn += 1
        if _weights(modules[name]) > self._max_routine_elements:
            reason = f"its weights are larger than `max_routine_elements={self._max_routine_elements}`"
            self._skipped.append(Target(name, name, None, self._max_routine_elements, reason))
        elif is_opaque(modules[name]):
            self._skipped.append(Target(name, name, None, self._max_routine_elements, _OPAQUE))
        else:
            capture = Capture(modules[name], self._max_routine_elements, batch.size)
            self._in_turn = name, batch.cleanup.enter_context(capture)

    def _function_targets(self, run: Run) -> Iterator[Target]:
        uses, self._uses = self._uses, None
        if uses is None:
            return
        self._awaited = [function for function in self._awaited if function not in uses.called]
        self._done.update(uses.found)
        self._crowded |= uses.crowded
        for use in uses.found.values():
            yield Target(use.subject, use.module, use.call, self._max_elements, use.obstacle)
            module = use.caller.target if use.caller else None
            if isinstance(module, nn.Module) and not run.sharded and not is_opaque(module):
                yield Target(use.module, use.module, use.caller, self._max_routine_elements)

    def _module_targets(self) -> Iterator[Target]:
        in_turn, self._in_turn = self._in_turn, None
        if in_turn is not None:
            name, capture = in_turn
            if capture.call is not None or capture.obstacle:
                self._wants_module = False
                yield Target(name, name, capture.call, self._max_routine_elements, capture.obstacle)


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
