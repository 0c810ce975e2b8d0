"""Central differences along random directions, against the gradient that autograd gives."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor

from lightning_gradguard.common.records import record
from lightning_gradguard.probing.experiment import Experiment, Offsets, Variable
from lightning_gradguard.probing.limits import Inconclusive
from lightning_gradguard.probing.precision import fits_float32, wide_copy

# Relative to each tensor's RMS. The second steps between kinks; the last two rise above rounding.
STEPS = (1e-6, 1e-8, 1e-4, 1e-3)

# With all of a deep network moving at once, only the last passes between its kinks.
_JOINT_STEPS = (*STEPS[:2], 1e-10)
_NARROW_STEPS = (1e-3, 3e-3, 1e-2)
_JOINT_TOLERANCE = 1e-5
_SINGLE_TOLERANCE = 1e-3
_VISIBLE = 0.1  # rounding below this share of a slope does not hide it
_CONSISTENT = 0.03  # two steps agree if they differ by less than this share of their distance from autograd
_DIRECTIONS = 2
_ROUNDING_MARGIN = 8.0
_MAX_EMPHASIS = 100.0
_JITTER = 0.01
_SMALL = 0.1
_MASKED = -1e8
# A few directions settle an error that is far from the bound. Close to it, this many know its size to about 15%.
_FEW_DIRECTIONS, _MANY_DIRECTIONS, _FAR = 4, 24, 4.0
_SMOOTH = 0.01


class NotFinite(Inconclusive):
    """Autograd gives NaN or infinity, where the forward gives no cause for it."""


class Agreement(enum.Enum):
    """How finite differences compare with autograd for one variable."""

    AGREES = enum.auto()
    DISAGREES = enum.auto()  # two step sizes agree with each other, and none with autograd
    UNSTABLE = enum.auto()  # no two step sizes agree
    UNRESOLVED = enum.auto()  # both slopes are zero, or lost in the rounding of the output


@record
class Slope:
    """One directional derivative, measured both ways.

    Attributes:
        analytic: By autograd.
        numeric: By finite differences.
        scale: The size to expect of it, whichever way the direction happens to point.
        noise: How much of ``numeric`` may be rounding.
    """

    analytic: float
    numeric: float
    scale: float
    noise: float

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) / self.scale

    def agrees(self, tolerance: float) -> bool:
        return abs(self.analytic - self.numeric) <= tolerance * self.scale + self.noise

    def resolves(self, tolerance: float) -> bool:
        return self.noise < tolerance * self.scale


class Comparison:
    """Finite differences around one point of an experiment.

    Args:
        experiment: What to evaluate.
        generator: The source of directions.
        origin: How far the point lies from the values in the call.
    """

    def __init__(self, experiment: Experiment, generator: torch.Generator, origin: Offsets | None = None) -> None:
        self.experiment = experiment
        self._generator = generator
        self._steps = _NARROW_STEPS if experiment.call.narrow else STEPS
        self._rms = {variable: _rms(variable.original) for variable in experiment.variables}
        self.origin: Offsets = origin or {}
        self.derivative = experiment.derivative(self.origin, self._random_cotangent)
        if not self.derivative.cotangent.any():
            raise Inconclusive("its output has no finite value")
        self._scales = dict.fromkeys(experiment.variables, 0.0)
        for variable, gradient in self.derivative.gradients.items():
            self._scales[variable] = self._rms[variable] * float(torch.linalg.vector_norm(gradient))
            if not math.isfinite(self._scales[variable]):
                reason = f"the gradient of {variable.description} is not finite"
                if self._is_smooth_along(variable, ~gradient.isfinite()):
                    raise NotFinite(f"{reason}, although the forward is smooth there")
                raise Inconclusive(f"{reason} at these values")

    def direction(self, variable: Variable) -> Tensor:
        return self._rms[variable] * self._random_like(wide_copy(variable.original))

    def jitter(self) -> Offsets:
        """A point nearby, off any kink or tie that the given values sit on."""
        return {variable: _JITTER * self.direction(variable) for variable in self.experiment.variables}

    def enlargement(self) -> Offsets:
        """The point at which the small variables have an RMS of 1."""
        small = {variable: rms for variable, rms in self._rms.items() if rms < _SMALL}
        return {variable: (1 / rms - 1) * wide_copy(variable.original) for variable, rms in small.items()}

    def agrees_jointly(self) -> bool:
        """Move all variables at once, which settles a healthy call in four forwards."""
        if self.experiment.call.narrow:  # too coarse to show one tensor's error among the others
            return False
        largest = max(self._scales.values())
        # Variables with little effect move further, or an error in one would be lost among the others.
        emphasis = {
            variable: min(largest / scale, _MAX_EMPHASIS) if scale else 1.0 for variable, scale in self._scales.items()
        }
        for _ in range(_DIRECTIONS):
            direction = {variable: weight * self.direction(variable) for variable, weight in emphasis.items()}
            scale = math.hypot(*(weight * self._scales[variable] for variable, weight in emphasis.items()))
            slopes = (self._slope(direction, scale, step) for step in _JOINT_STEPS)
            if not any(slope.resolves(_JOINT_TOLERANCE) and slope.agrees(_JOINT_TOLERANCE) for slope in slopes):
                return False
        return True

    def compare(self, variable: Variable) -> Agreement:
        """Move one variable. One direction can miss an error, or hit two kinks alike, so a verdict takes two."""
        seen: list[Agreement] = []
        for _ in range(_DIRECTIONS + 1):
            agreement, _ = self.measure(variable)
            contradicted = agreement is not Agreement.DISAGREES and Agreement.DISAGREES in seen
            if agreement in seen and not contradicted:
                return agreement
            seen.append(agreement)
        return Agreement.UNSTABLE

    def is_flat_in(self, variable: Variable) -> bool:
        """Whether the output stands still over a step that would show autograd's slope."""
        for _ in range(_DIRECTIONS + 1):  # a staircase may have an edge within the step
            direction = {variable: self.direction(variable)}
            slopes = (self._slope(direction, self._scales[variable], step) for step in sorted(self._steps))
            finest = next((slope for slope in slopes if slope.resolves(_VISIBLE)), None)
            if finest is not None and finest.numeric == 0:
                return True
        return False

    def measure(self, variable: Variable) -> tuple[Agreement, Slope]:
        """Compare along one new direction, and give the slope that decided."""
        direction = {variable: self.direction(variable)}
        slopes = []
        for step in self._steps:
            slope = self._slope(direction, self._scales[variable], step)
            if slope.resolves(_SINGLE_TOLERANCE) and slope.agrees(_SINGLE_TOLERANCE):
                return Agreement.AGREES, slope
            slopes.append(slope)
        if all(slope.agrees(_SINGLE_TOLERANCE) for slope in slopes):
            return Agreement.UNRESOLVED, slopes[0]
        if not any(slope.agrees(_SINGLE_TOLERANCE) for slope in slopes if slope.resolves(_VISIBLE)):
            for first, second in combinations(slopes, 2):
                gap = abs(first.numeric - second.numeric) + first.noise + second.noise
                if gap < _CONSISTENT * abs(first.numeric - first.analytic):
                    return Agreement.DISAGREES, min(first, second, key=lambda slope: slope.noise)
        return Agreement.UNSTABLE, slopes[0]

    def is_within(self, variable: Variable, bound: float) -> bool:
        """Whether the gradient is off by less than this share of its length."""
        scale, squares = self._scales[variable], 0.0
        for count in range(1, _MANY_DIRECTIONS + 1):
            direction = {variable: self.direction(variable)}
            for step in (step for step in self._steps if step >= self._steps[0]):
                if (slope := self._slope(direction, scale, step)).resolves(_SINGLE_TOLERANCE):
                    break
            squares += max(abs(slope.analytic - slope.numeric) - slope.noise, 0.0) ** 2
            error = math.sqrt(squares / count)
            if not error <= _FAR * bound * scale or (count >= _FEW_DIRECTIONS and _FAR * error <= bound * scale):
                break
        return error <= bound * scale

    def output_at(self, direction: Offsets, step: float) -> Tensor:
        moved = {variable: step * offset + self.origin.get(variable, 0.0) for variable, offset in direction.items()}
        return self.experiment.output({**self.origin, **moved})

    def _is_smooth_along(self, variable: Variable, entries: Tensor) -> bool:
        """Whether the output is finite, and has the same slope on both sides and at two step sizes."""
        direction, centre = {variable: self.direction(variable) * entries}, self.derivative.output
        steps = [sign * share * self._steps[0] for share in (1, 0.1) for sign in (1, -1)]
        outputs = [self.output_at(direction, step) for step in steps]
        if any(output.shape != centre.shape for output in outputs):
            return False
        first, *others = ((output - centre) / step for output, step in zip(outputs, steps, strict=True))
        # The second term is for a slope of zero, where only curvature and rounding are left.
        bound = _SMOOTH * first.norm() + 1e-4 * centre[first != 0].norm()
        return all(bool((other - first).norm() <= bound) for other in others)

    def _slope(self, direction: Offsets, scale: float, step: float) -> Slope:
        analytic = _inner(self.derivative.gradients, direction)
        cotangent = self.derivative.cotangent
        ahead, behind = self.output_at(direction, step), self.output_at(direction, -step)
        if not ahead.shape == behind.shape == cotangent.shape:
            return Slope(analytic, math.nan, scale, 0.0)
        counted = cotangent != 0
        ahead, behind, cotangent = ahead[counted], behind[counted], cotangent[counted]
        numeric = float(cotangent @ (ahead - behind)) / (2 * step)
        # An output that has not moved may fit float32 merely because the input does.
        moved = ahead != behind
        narrow = fits_float32(ahead) and fits_float32(behind) and bool(moved.any())
        rounding = torch.finfo(torch.float32 if narrow else torch.float64).eps
        noise = (1.0 if narrow else _ROUNDING_MARGIN) * rounding * float((cotangent * ahead).norm()) / step
        if self.experiment.call.narrow:  # its inputs are rounded too
            noise = torch.finfo(torch.float32).eps * (float((cotangent * ahead).norm()) + scale) / step
        return Slope(analytic, numeric, max(scale, abs(numeric)), noise)

    def _random_cotangent(self, output: Tensor) -> Tensor:
        return self._random_like(output) * unmasked(output)

    def _random_like(self, tensor: Tensor) -> Tensor:
        # Drawing in float32 is several times faster, and a direction needs no precision.
        kind = torch.complex64 if tensor.is_complex() else torch.float32
        values = torch.randn(tensor.shape, dtype=kind, device="cpu", generator=self._generator)
        return values.to(tensor.dtype)


def unmasked(output: Tensor) -> Tensor:
    """Which entries take part. The rounding of a mask of -1e9 or -inf would drown the others."""
    finite = output.isfinite()
    ordinary = finite & (output > _MASKED)
    return ordinary if ordinary.any() else finite


def _rms(tensor: Tensor) -> float:
    values = wide_copy(tensor)
    sizes = (values if values.is_complex() else values.where(unmasked(values), 0.0)).abs().nan_to_num(0.0, 0.0)
    return float(sizes.square().mean().sqrt()) or 1.0


def _inner(gradients: Mapping[Variable, Tensor], direction: Offsets) -> float:
    pairs = ((gradients[variable], offset) for variable, offset in direction.items() if variable in gradients)
    return sum(float(torch.vdot(gradient.reshape(-1), offset.reshape(-1)).real) for gradient, offset in pairs)
