"""Whether the last activation can give the values that the targets ask of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lightning_gradguard.common.devices import Pending
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.graph import RESHAPES, SELECTIONS, Operation
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.evidence.looks.look import ELEMENTS
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.source.frames import Stack
from lightning_gradguard.tracing.magnitudes import sample

DISTANCE_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_RANGES = {
    "Relu": (0.0, math.inf),
    "Sigmoid": (0.0, 1.0),
    "Softmax": (0.0, 1.0),
    "Tanh": (-1.0, 1.0),
    "Exp": (0.0, math.inf),
    "Softplus": (0.0, math.inf),
    "Gelu": (-0.17, math.inf),
    "Silu": (-0.28, math.inf),
}
_CLAMPS = {
    "Hardtanh": ("min_val", "max_val"),
    "Clamp": ("min", "max"),
    "ClampMin": ("min", ""),
    "ClampMax": ("", "max"),
}
_AFFINE = RESHAPES | SELECTIONS | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div"}
_FEWEST = 4
_SAMPLES_PER_FACTOR = 8


@record
class Reach:
    """A sample of the targets, in the units of the last activation: any rescaling after it is undone.

    Attributes:
        bounds: What the activation can give.
        wanted: The lowest and the highest target.
        outside: The share of the targets that it cannot give.
        floor: The mean squared error that those leave, over the variance of the targets.
        rescaled: Whether the units are other than those of the loss.
    """

    activation: str
    bounds: tuple[float, float]
    wanted: tuple[float, float]
    outside: float
    floor: float
    rescaled: bool
    stack: Stack
    loss_stack: Stack


def read_reach(live: LiveGraph) -> Iterator[Pending[Reach | None]]:
    for term in live.graph.terms_under_roots.graded:
        if (start := compared_in(live, term)) is None:
            continue
        chain = [start]
        while chain[-1].name in _AFFINE and len(chain[-1].graded) == 1 and _is_affine(chain[-1]):
            chain.append(chain[-1].graded[0])
        last = chain[-1]
        if (last.name in _RANGES or last.name in _CLAMPS) and (term.name in DISTANCE_LOSSES or len(chain) > 1):
            yield from _read(live, term, chain)


def compared_in(live: LiveGraph, term: Operation) -> Operation | None:
    """The prediction in one of torch's distances, or the difference in one that is written out."""
    if term.name in DISTANCE_LOSSES:
        return term.inputs[0] if term.inputs[1] is None else None
    times_itself = term.name == "Mul" and len(term.graded) == 2 and term.inputs[0] is term.inputs[1]
    squares = times_itself or (term.name == "Pow" and live.option(term, "exponent") == 2)
    return term.inputs[0] if squares or term.name in ("Abs", "LinalgVectorNorm") else None


def _is_affine(operation: Operation) -> bool:
    """A broadcast would give one element several targets."""
    if operation.name in RESHAPES | SELECTIONS:
        return not operation.later_results
    divides_by_it = operation.name == "Div" and operation.inputs[0] is None
    return not divides_by_it and not operation.later_results and operation.shape == operation.graded[0].shape


def _read(live: LiveGraph, term: Operation, chain: list[Operation]) -> Iterator[Pending[Reach | None]]:
    """Passed back to the activation, the error and a tensor of ones tell what it should have given."""
    start, last = chain[0], chain[-1]
    error, (given, bounds), weight = live.saved(term, "self"), _result(live, last), live.weight_of(term)
    if term.name in DISTANCE_LOSSES and error is not None:
        target = live.saved(term, "target")
        error = None if target is None else error - target
    if error is None or given is None or weight is None or error.shape != start.shape:
        return
    counted = (weight != 0 if weight.shape == error.shape else weight.new_ones(())).to(error).expand(error.shape)
    back = [each for seed in (error * counted, counted) for _, each in live.pass_back(start, seed, [last])]
    if len(back) == 2:
        shifted = sum(each.name in ("Add", "Sub", "Rsub") for each in chain) > (term.name not in DISTANCE_LOSSES)
        finish = partial(_reach, last.name.lower(), bounds, shifted, live.stack(last), live.stack(term))
        yield Pending(finish, torch.stack([sample(each, ELEMENTS) for each in (given, *back)]))


def _result(live: LiveGraph, activation: Operation) -> tuple[Tensor | None, tuple[float, float]]:
    name = activation.name
    if name in _RANGES and live.has(activation, "result"):
        return live.saved(activation, "result"), _RANGES[name]
    given = live.saved(activation, "self")
    if name in _RANGES:
        options = [live.option(activation, "beta")] * (name == "Softplus")
        return None if given is None else getattr(functional, name.lower())(given, *options), _RANGES[name]
    if given is None or any(live.has(activation, key) for key in _CLAMPS[name]):  # its bounds are tensors
        return None, (0, 0)
    low, high = (live.option(activation, key) for key in _CLAMPS[name])
    return given.clamp(low, high), (-math.inf if low is None else low, math.inf if high is None else high)


def _reach(
    name: str, bounds: tuple[float, float], shifted: bool, stack: Stack, loss_stack: Stack, read: Floats
) -> Reach | None:
    given, errors, factors = read[:, (read[2] != 0) & np.isfinite(read).all(axis=0)]
    # A factor for each element is a mask on a signal, which is not meant to reach every target.
    if given.size < _FEWEST or len(np.unique(factors)) > max(1, given.size / _SAMPLES_PER_FACTOR):
        return None
    wanted = given - errors / factors**2
    excess = np.abs(wanted - wanted.clip(*bounds))
    if not (variance := wanted.var()) > 0:
        return None
    outside, floor = float(np.mean(excess > 0.01 * math.sqrt(variance))), float(np.mean(excess**2) / variance)
    rescaled = shifted or bool((np.abs(factors) != 1).any())
    return Reach(name, bounds, (float(wanted.min()), float(wanted.max())), outside, floor, rescaled, stack, loss_stack)
