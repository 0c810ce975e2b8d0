"""Decides whether a module call mixes samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from lightning_gradguard.common.records import record
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import watchable
from lightning_gradguard.probing.limits import Budget, Inconclusive
from lightning_gradguard.probing.mixing.blame import first_leak
from lightning_gradguard.probing.mixing.outermost import outermost_calls
from lightning_gradguard.probing.mixing.trials import (
    Axis,
    Spread,
    Trial,
    axes_of,
    evaluate,
    evaluate_in_turn,
    resized,
    whole,
)
from lightning_gradguard.probing.shrinking import is_expensive
from lightning_gradguard.tracing.mixing import Leak

# Two numbers of samples, since an axis of classes or colours may happen to be as long as one of them.
_SCREENED, _CONFIRMED = 3, 5


@record
class Unjudged:
    """A module takes samples and may mix them, and the trials cannot tell."""

    reason: str


def search(
    name: str, call: Call, counts: Sequence[int], budget: Budget
) -> Iterator[tuple[str, Leak | Unjudged | None]]:
    """Give each module that takes samples, with its leak if it has one.

    A module whose output has no axis of samples, such as one that returns its loss, is judged by its parts.

    Args:
        name: The dotted name of the module.
        call: A call of it.
        counts: The numbers of samples that the batch may be read as having. One clean reading clears the module.
        budget: The limits.

    Raises:
        OverBudget: If a limit is reached.
        Inconclusive: If the module cannot be copied, or is not plainly pure.
    """
    suspects: list[Trial] = []
    undecided: list[Trial] = []
    axes, ran, blind = axes_of(call, counts), False, False
    for axis in axes:
        trial, spreads = _screen(call, axis, budget)
        if trial is None:
            continue
        ran = True
        if Spread.OTHER_SAMPLES in spreads:
            if trial.before is not call:
                suspects.append(resized(call, axis, _CONFIRMED))
            elif axis.position == 0:  # a second axis of fixed length is more likely to hold features
                suspects.append(trial)
        elif Spread.OWN_SAMPLE in spreads:
            yield name, None
            return
        else:
            undecided.append(trial)
            blind |= spreads == {Spread.NOWHERE}
    # Two equal samples show nothing along their axis, and then any other axis of that length would seem to mix.
    if blind and suspects:
        yield name, Unjudged("the samples that were swapped give the same output")
        return
    leaks: list[Leak] = []
    for trial in suspects:
        with _tolerating():
            leaks += filter(None, [first_leak(trial, budget)])
    if leaks:
        mildest = max(leaks, key=lambda leak: (leak.kind == "deliberate", leak.kind == "statistic"))
        yield name, replace(mildest, module=_joined(name, mildest.module))
        return
    if axes and not ran:
        yield name, Unjudged("its copy raises in eval mode or on other samples")
    elif suspects:
        yield name, Unjudged("its samples affect each other through an operation that was not found")
    if is_expensive(call):
        if len(undecided) != 1:
            if isinstance(call.target, nn.Module) and list(call.target.children()):
                yield name, Unjudged("it is too large to run whole, and no one axis holds its samples")
            return
        call, counts = undecided[0].before, [undecided[0].samples]
    for part, inner in _parts(call, budget).items():
        yield from search(_joined(name, part), inner, counts, budget)


def _screen(call: Call, axis: Axis, budget: Budget) -> tuple[Trial | None, set[Spread]]:
    with _tolerating():
        return _run(resized(call, axis, min(_SCREENED, axis.size)), budget)
    if not is_expensive(call):
        with _tolerating():
            return _run(whole(call, axis), budget)
    return None, set()


def _run(trial: Trial, budget: Budget) -> tuple[Trial, set[Spread]]:
    """State that one call leaves on the copy shows as a spread that is not the sample's own, or as none."""
    with _tolerating():
        spreads = set(map(trial.spread, *evaluate_in_turn([trial.before, trial.after], budget)))
        if spreads & {Spread.OWN_SAMPLE, Spread.UNKNOWN} and Spread.OTHER_SAMPLES not in spreads:
            return trial, spreads
    pairs = zip(evaluate(trial.before, budget), evaluate(trial.after, budget), strict=True)
    return trial, {trial.spread(before, after) for before, after in pairs}


def _parts(call: Call, budget: Budget) -> dict[str, Call]:
    parts: dict[str, Call] = {}

    @contextmanager
    def around(target: nn.Module) -> Iterator[None]:
        with outermost_calls(watchable({name: module for name, module in target.named_modules() if name})) as calls:
            yield
        parts.update(calls)

    with _tolerating():
        evaluate(call, budget, around)
    return parts


@contextmanager
def _tolerating() -> Iterator[None]:
    """A guess at the axis may be wrong, and a copy may not run. Only a limit or a refusal ends the search."""
    try:
        yield
    except Inconclusive:
        raise
    except Exception:
        return


def _joined(outer: str, inner: str) -> str:
    return ".".join(filter(None, [outer, inner]))
