"""Whether the prediction of a token depends on that very token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gradguard.common.devices import Pending, known, to_cpu
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import Operation, behind
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.class_losses import ClassLoss, class_losses
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.source.frames import Stack

Kind = Literal["unshifted", "future", "unmasked"]
Integers = NDArray[np.int64]

_MIXING = ("Attention", "Softmax", "Rnn", "Lstm", "Convolution", "Flip", "Fft", "Pool", "Mean", "GroupNorm")
_MAX_TOKENS = 2**20
_MAX_LOOKUPS = 8
_FEWEST_TARGETS = 8
_SAMPLES = 4
_MAX_TRIES = 4
# Of the gradient at the place that is read most. An FFT spreads less than this by rounding.
_READ = 1e-5
# Batch statistics spread a little over all samples.
_ABOVE_OTHER_SAMPLES = 10


@record
class Leak:
    """A prediction that reads its own target.

    Attributes:
        kind: The target is the input at the last place that it reads; it reads places after its own; or few places
            have a target, as in a masked model, and the input still holds those.
        stack: Where the later place is mixed in, for ``"future"``; otherwise the loss.
    """

    kind: Kind
    stack: Stack


@record
class _Match:
    """A lookup whose tokens are the targets, ``shift`` places on.

    Attributes:
        time_first: The layout of its tokens.
        rows: For each sample and place, the index of the target.
        counted: Which of those are not ignored.
    """

    lookup: Operation
    time_first: bool
    shift: int
    rows: Integers
    counted: NDArray[np.bool_]

    @property
    def length(self) -> int:
        return self.lookup.shape[not self.time_first]


class LeakReader:
    """Passes the gradient of a few predictions back to the embeddings. That costs a backward pass, so it is done once.

    Layers that start at zero hide a leak at first. If a prediction reads only one place, it is tried again.
    """

    def __init__(self, has_frozen_table: Callable[[], bool]) -> None:
        self._has_frozen_table = has_frozen_table
        self._tries, self._lacks_line = _MAX_TRIES, False

    def __call__(self, live: LiveGraph) -> list[Pending[Leak]] | None:
        if not (self._tries or (self._lacks_line and live.traced)):
            return None
        self._tries, graph = max(0, self._tries - 1), live.graph
        live.note_compiled(graph.operations)
        for loss in class_losses(live):
            if loss.targets.numel() > max(graph.samples, default=1) and self._has_frozen_table():
                live.unseen = live.unseen or "no leak of the targets is looked for behind a frozen embedding"
            if matches := _matches(live, loss):
                leak, settled = _follow(live, loss, matches)
                self._tries, self._lacks_line = 0 if settled else self._tries, leak is not None and not leak.stack
                return [known(leak)] if leak else []
        return []


def _matches(live: LiveGraph, loss: ClassLoss) -> list[_Match]:
    lookups = [each for each in live.graph.operations if each.name == "Embedding" and len(each.shape) == 3]
    fitting = [each for each in lookups if _fits(each.shape, loss.targets.numel())][:_MAX_LOOKUPS]
    tokens = {each: saved for each in fitting if (saved := live.saved(each, "indices")) is not None}
    if not tokens:
        return []
    read = to_cpu([loss.targets.reshape(-1), loss.counted.reshape(-1), *tokens.values()])
    wanted, counted, *given = (each.numpy() for each in read)
    found = (next(_alignments(lookup, each, wanted, counted), None) for lookup, each in zip(tokens, given, strict=True))
    return [match for match in found if match is not None]


def _fits(shape: tuple[int, ...], targets: int) -> bool:
    layouts = (shape[:2], shape[1::-1])
    return targets <= _MAX_TOKENS and any(
        0 <= n * length - targets <= n and not targets % n for n, length in layouts if n
    )


def _alignments(lookup: Operation, tokens: Integers, wanted: Integers, counted: NDArray[np.bool_]) -> Iterator[_Match]:
    places = np.arange(len(wanted))
    for time_first, given in enumerate((tokens, tokens.T)):
        samples, length = given.shape
        if len(wanted) % samples or length - len(wanted) // samples not in (0, 1):
            continue
        for rows in (places.reshape(samples, -1), places.reshape(-1, samples).T):
            equal = []
            for shift in (0, 1):
                shared = rows[:, : length - shift]
                equal.append((wanted[shared] == given[:, shift : shift + shared.shape[1]])[counted[shared]])
            for shift in (0, 1):
                # Where neighbours are alike anyway, equal tokens say nothing.
                if len(equal[shift]) >= _FEWEST_TARGETS and equal[shift].all() and not equal[1 - shift].all():
                    yield _Match(lookup, bool(time_first), shift, rows, counted[rows])


def _follow(live: LiveGraph, loss: ClassLoss, matches: list[_Match]) -> tuple[Leak | None, bool]:
    """The leak if there is one, and whether another try could show more."""
    first, scores = matches[0], loss.scores
    places = _places(first)
    if not places:
        return None, False
    mixers = [each for each in behind([scores]) if each is not scores and any(part in each.name for part in _MIXING)]
    wanted = [*(match.lookup for match in matches), *(mixers if live.traced else [])]
    rows = [int(first.rows[sample, place]) for sample, place in places.items()]
    arrivals = live.pass_back(scores, loss.picking(rows), wanted)
    sizes = {
        operation: _sizes(operation, gradient, first.length, max(places.values())) for operation, gradient in arrivals
    }
    read = dict(zip(sizes, (each.numpy() for each in to_cpu(list(sizes.values()))), strict=True))
    kinds = {match.lookup: _kind(match, read[match.lookup], places) for match in matches if match.lookup in read}
    settled = any(((read[lookup] > 0).sum() > len(places)) for lookup in kinds)
    # With a decoder that is fed honestly, the same tokens elsewhere are the source of an autoencoder.
    if any(match.shift and kinds.get(match.lookup, "") is None for match in matches):
        return None, settled
    for lookup, kind in kinds.items():
        if kind is not None and not (kind == "future" and _is_source_too(live, lookup)):
            # All that comes after the fault passes on nothing for later places, and all before it does.
            clean = [each for each in mixers if kind == "future" and read.get(each) == 0 and lookup in behind([each])]
            return Leak(kind, live.stack(min(clean, key=live.order, default=loss.operation))), True
    return None, settled


def _is_source_too(live: LiveGraph, lookup: Operation) -> bool:
    """An autoencoder may embed its text once, encode all of it, and feed its decoder a slice."""
    takers = [each for each in live.graph.operations if lookup in each.inputs]
    return len(takers) > 1 and any(each.name == "Slice" for each in takers)


def _places(match: _Match) -> dict[int, int]:
    """For a few samples, an early place with a target. Half of the samples are left out, for comparison."""
    counted = match.counted[:, : match.length - match.shift]
    samples = np.flatnonzero(counted.any(axis=1))[: min(_SAMPLES, max(1, len(counted) // 2))]
    choices = {int(sample): np.flatnonzero(counted[sample]) for sample in samples}
    return {sample: int(places[len(places) // 3]) for sample, places in choices.items()}


def _sizes(operation: Operation, gradient: Tensor, length: int, place: int) -> Tensor:
    """For a lookup, the size of the gradient at each token; for a mixer, the largest after a place."""
    if operation.name == "Embedding":
        return gradient.abs().amax(2).float()
    axes = [axis for axis, size in enumerate(gradient.shape) if size == length > place + 1]
    later = [gradient.narrow(axis, place + 1, length - place - 1).abs().max() for axis in axes]
    return (torch.stack(later).min() if later else gradient.new_zeros(())).float()


def _kind(match: _Match, sizes: Floats, places: dict[int, int]) -> Kind | None:
    sizes = sizes.T if match.time_first else sizes
    noise = _ABOVE_OTHER_SAMPLES * np.delete(sizes, list(places), axis=0).max(initial=0)
    own, earlier, later, most = [], [], [], []
    for sample, place in places.items():
        read = sizes[sample] > max(noise, _READ * sizes[sample].max())
        own.append(read[place + match.shift])
        earlier.append(read[: place + match.shift].any())
        later.append(read[place + match.shift + 1 :].any())
        most.append(sizes[sample].argmax() == place + match.shift)
    # A model that reads one token at a time may be meant to reconstruct it.
    if not any(own) or not any(earlier + later):
        return None
    if match.shift:
        sliced = match.rows.shape[1] < match.length and all(most) and not any(later)
        return "unshifted" if sliced else "future"
    if not any(later):
        followed = any(match.counted[sample, place + 1 :].any() for sample, place in places.items())
        return "unshifted" if followed else None
    gaps = (np.diff(match.counted.astype(int), axis=1) > 0).sum(axis=1).mean()
    return "unmasked" if match.counted.mean() < 0.5 and gaps > 1 else None
