"""Which custom Functions training goes through, how, and whose calls are still to be captured."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd import Function

from lightning_gradguard.common.records import record
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.copying import Path, operands_in
from lightning_gradguard.probing.functions import key_of
from lightning_gradguard.probing.reach import Edge, Reach, reach_of
from lightning_gradguard.probing.watching import on_return, watching_backward_passes
from lightning_gradguard.tracing.custom_functions import all_functions

# A round reads the graphs of its first batches, and then those of a size that is new, up to this many.
_FIRST_BATCHES, _MAX_SIZES = 8, 20
_MANY_NODES = 2000  # such a graph is slow to read, and two kinds of step seldom share its size
# Steps of two kinds may have the same size. A prime falls on every phase of their cycle in turn.
_SAMPLED_EVERY = 37
_MAX_PASSES = 16  # of a batch; a Jacobian takes one for each row
# In batches, since watching slows Python down. A Function that was missed is awaited for as long as it stayed away.
_PATIENCE, _LONGEST_GAP = 33, 200
_MAX_SIZES_AWAITED = 3
_BATCHES_TO_MEET_ALL = 100
_UNSEEN = ""  # the key of whatever runs in a part of the graph that cannot be read


@record
class _Wait:
    function: type[Function] | None
    since: int
    until: int


class FunctionSurvey:
    """Steps of different kinds make different numbers of nodes, and counting those costs nothing.

    Args:
        listener: Is shown each graph that is read.

    Attributes:
        unused: By a Function's key, the outputs that no loss has used.
        twice: The keys of those that training differentiates twice.
    """

    def __init__(self, listener: Callable[[Reach], None]) -> None:
        self.unused: dict[str, frozenset[Path]] = {}
        self.twice: set[str] = set()
        self._listener = listener
        self._batch = self._round = self._made = self._passes = 0
        self._watched = False
        self._sizes: set[int] = set()
        self._watched_sizes: set[int] = set()
        self._awaited_sizes: dict[int, int] = {}  # until which batch
        self._known: set[str] = set()
        self._captured: set[str] = set()
        self._changed: dict[str, type[Function]] = {}
        self._sighted: dict[str, int] = {}  # the last batch in whose graph each was
        self._waits: dict[str, _Wait] = {}
        self._gradients: list[tuple[Reach, set[Edge]]] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits) or max(self._awaited_sizes.values(), default=0) > self._batch

    @property
    def unprobed(self) -> str:
        for key in sorted(self._sighted.keys() - self._captured):
            if key == _UNSEEN:
                return "a part of the graph could not be read, and has not run again while it was watched"
            return f"`{_name(key)}` was not probed, since no call of it was seen after it showed in the graph"
        return ""

    @property
    def in_use(self) -> set[str] | None:
        """The names of the Functions that training has gone through; None while one may well be missing."""
        sure = self._batch > _BATCHES_TO_MEET_ALL and _UNSEEN not in self._sighted
        return set(map(_name, self._sighted)) if sure else None

    def awaited(self) -> list[type[Function]]:
        if _UNSEEN in self._waits:
            return [kind for kinds in all_functions().values() for each in kinds if (kind := each())]
        return [wait.function for wait in self._waits.values() if wait.function]

    def next_batch(self) -> None:
        self._batch += 1
        self._made, self._passes, self._watched = internals.nodes_made(), 0, False

    def begin_round(self, full: bool) -> None:
        self._round = self._batch
        self._sizes.clear()
        if full:
            self._known.clear()

    def watch(self, cleanup: ExitStack) -> None:
        """See this batch's other backward passes too, such as that of a gradient penalty."""
        self._watched = True
        cleanup.callback(self._gradients.clear)
        cleanup.enter_context(watching_backward_passes(self._note_pass))

    def note_loss(self, loss: Tensor) -> None:
        size = internals.nodes_made() - self._made
        first_batches = _FIRST_BATCHES if size < _MANY_NODES else 2
        is_due = self._batch - self._round < first_batches or self._batch % _SAMPLED_EVERY == 0
        is_new = size not in self._sizes and len(self._sizes) < _MAX_SIZES
        if not (self._watched or is_due or is_new):
            return
        self._sizes.add(size)
        with internals.unobserved():
            keys = self._note_use(reach_of([loss]))
        has_room = len(self._awaited_sizes) < _MAX_SIZES_AWAITED
        if self._watched:
            self._watched_sizes.add(size)
            if size in self._awaited_sizes:
                self._awaited_sizes[size] = 0
        elif self._batch > 1 and keys - self.twice and size not in self._watched_sizes and has_room:
            # Such a step may take second derivatives, as a penalty does that is applied now and then.
            self._awaited_sizes.setdefault(size, self._batch + _PATIENCE)

    def end_batch(self, called: Collection[str]) -> bool:
        """``called`` has the keys whose calls were seen. True if training now asks more of one than was probed."""
        self._captured.update(called)
        for key, wait in list(self._waits.items()):
            ran_while_watched = wait.since < self._sighted[key] == self._batch
            if key in called or ran_while_watched:  # a call that was not seen now never will be
                if key == _UNSEEN:
                    self._captured.add(key)
                del self._waits[key]
            elif wait.until <= self._batch:
                del self._waits[key]
                if key not in self._captured:  # the next step of its kind tells how long to wait
                    self._known.discard(key)
                    self._sizes.clear()
        changed, self._changed = self._changed, {}
        for key, function in changed.items():
            self._captured.discard(key)
            self._waits[key] = _Wait(function, self._batch, self._batch + _PATIENCE)
        return bool(changed)

    def _note_pass(self, outputs: Any, inputs: Any, with_graph: bool, frame: FrameType) -> None:
        self._passes += 1
        if self._passes <= _MAX_PASSES:
            with internals.unobserved():
                self._note_use(reach := reach_of(list(operands_in(outputs)), list(operands_in(inputs))))
            if with_graph:
                on_return(frame, partial(self._keep_gradients, reach))

    def _keep_gradients(self, reach: Reach, gradients: Any) -> None:
        with internals.unobserved():
            edges = {(gradient.grad_fn, gradient.output_nr) for gradient in operands_in(gradients)}
        if edges and all(node is not None for node, _ in edges):
            self._gradients.append((reach, edges))
        else:  # what becomes of them cannot be followed
            self._note(reach, twice=True)

    def _note_use(self, reach: Reach) -> set[str]:
        """A gradient with a graph counts once a later pass goes through it; it may only be logged."""
        for earlier, edges in self._gradients:
            if reach.partial or not edges.isdisjoint(reach.edges):
                self._note(earlier, twice=True)
        self._listener(reach)
        return self._note(reach, twice=False)

    def _note(self, reach: Reach, twice: bool) -> set[str]:
        if reach.partial:
            self._sight(_UNSEEN, None)
        functions = {key_of(each): each for each in reach.functions if not internals.belongs_to_torch(each)}
        for key, function in functions.items():
            unused = self.unused.get(key, reach.functions[function]) & reach.functions[function]
            if key in self._captured and (unused != self.unused.get(key, unused) or (twice and key not in self.twice)):
                self._changed[key] = function
            self.unused[key] = unused
            if twice:
                self.twice.add(key)
            self._sight(key, function)
        return set(functions)

    def _sight(self, key: str, function: type[Function] | None) -> None:
        if key not in self._known:
            self._known.add(key)
            gap = 0 if key in self._captured else self._batch - self._sighted.get(key, self._batch)
            if gap <= _LONGEST_GAP:
                self._waits.setdefault(key, _Wait(function, self._batch, self._batch + _PATIENCE + gap))
        self._sighted[key] = self._batch


def _name(key: str) -> str:
    return internals.written_name(key.rpartition(".")[2])
