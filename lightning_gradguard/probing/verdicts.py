"""Decides what a comparison means. A mismatch is a failure only when no innocent cause is left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lightning_gradguard.common.records import record
from lightning_gradguard.findings import Location, Verdict
from lightning_gradguard.probing import internals, patterns
from lightning_gradguard.probing.approximation import is_iterative, why_approximate
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.differences import Agreement, Comparison, NotFinite
from lightning_gradguard.probing.experiment import Experiment, Offsets, Variable
from lightning_gradguard.probing.limits import Budget, Inconclusive, NotPure, OverBudget, reason_for
from lightning_gradguard.probing.parts import parts_of
from lightning_gradguard.probing.randomness import private_generator
from lightning_gradguard.probing.stops import HeldStops
from lightning_gradguard.source.frames import origin_of
from lightning_gradguard.source.locate import locate_function, locate_stack

# Further wrong gradients add time, and nothing to the diagnosis.
_WRONG_GRADIENTS_NAMED = 3
# With more than these, comparing each takes hundreds of forwards, so the innocent causes are tried first, as they are
# in any routine probe.
_FEW_VARIABLES = 8


@record
class Judgement:
    """A verdict with all that is known about it.

    Attributes:
        verdict: ``"passed"``, ``"failed"`` or ``"inconclusive"``.
        reason: Why, in a sentence.
        module: The deepest submodule at fault, relative to the target; empty for the target itself.
        function: The name of the custom Function at fault, if it is one.
        location: The ``def`` line of its backward, or else of the failing forward.
        deliberate: The backward differs from the derivative, in a way that is usually meant.
        guess: It failed, but in a way that is sometimes meant.
        impure: It was not probed, since it is not plainly pure.
        approximate: It failed, but by so little that training hardly feels it.
        not_finite: It failed by giving NaN or infinity.
        second_order: It is about second derivatives.
    """

    verdict: Verdict
    reason: str
    module: str = ""
    function: str = ""
    location: Location | None = None
    deliberate: bool = False
    guess: bool = False
    impure: bool = False
    approximate: bool = False
    not_finite: bool = False
    second_order: bool = False


def judge(call: Call, budget: Budget, *, look_inside: bool = True) -> Judgement:
    """Probe one call as it is.

    Raises:
        Inconclusive: If it is too large, too slow or cannot be compared. The target's own exceptions pass too.
    """
    experiment = Experiment(call, budget)
    if _agrees_on_one_copy(experiment):
        return _passed(experiment.variables)
    generator = private_generator()
    try:
        comparison = Comparison(experiment, generator)
    except NotFinite as error:
        inherited = _judge_inside(experiment, {}) if look_inside else None
        own = replace(blame(call, str(error), guess=False), not_finite=True)
        return inherited if inherited and inherited.verdict == "failed" else own
    if comparison.agrees_jointly():
        return _passed(experiment.variables)
    if not _same(experiment.output({}), comparison.derivative.output):
        raise Inconclusive("two forwards on the same input differ, so it has randomness or state that cannot be reset")
    many = len(experiment.variables) > _FEW_VARIABLES
    if many or (budget.unasked_seconds < math.inf and call.function is None):
        stops = HeldStops()
        held = _holding(stops, comparison, generator)
        if held is not None and held.agrees_jointly() and stops.first_to_move is not None:
            return _stopped(stops)
        if many and comparison.derivative.graph.inexact:
            return _explain(comparison, experiment, [], look_inside, hooked=False)
    found = _compare_each(comparison, experiment.variables)
    if not _having(found, Agreement.DISAGREES, Agreement.UNSTABLE):
        return _fails_when_enlarged(comparison, generator) or _passed(_having(found, Agreement.AGREES))

    # Kinks and ties do not survive jitter, nor stop-gradients being held still. A wrong backward survives both.
    jittered = Comparison(experiment, generator, comparison.jitter())
    found = _compare_each(jittered, experiment.variables)
    if not _having(found, Agreement.DISAGREES, Agreement.UNSTABLE):
        return _passed(_having(found, Agreement.AGREES), " next to the given values, which sit on a kink or tie")
    stops = HeldStops()
    held = _holding(stops, jittered, generator)
    if held is not None:
        found = _compare_each(held, experiment.variables)
    if wrong := _having(found, Agreement.DISAGREES):
        judgement = _explain(held or jittered, experiment, wrong, look_inside, stops.hooked)
        slight = judgement.approximate and not is_iterative(experiment)
        return (_fails_when_enlarged(comparison, generator) if slight else None) or judgement
    if unstable := _having(found, Agreement.UNSTABLE):
        raise Inconclusive(f"finite differences for {unstable[0].description} change with the step size")
    return _stopped(stops)


def _agrees_on_one_copy(experiment: Experiment) -> bool:
    """Copying a library's module takes far longer than running it, and nearly all are right."""
    call = experiment.call
    if call.function is not None or call.narrow or call.second_order or not experiment.budget.confined:
        return False
    try:
        with experiment.on_one_copy() as quick:
            return Comparison(quick, private_generator()).agrees_jointly()
    except (OverBudget, NotPure):
        raise
    except Exception:  # fresh copies will say what it means
        return False


def _fails_when_enlarged(comparison: Comparison, generator: torch.Generator) -> Judgement | None:
    """Activations start small, where most curves are straight and a wrong derivative is only slightly off."""
    experiment, offsets = comparison.experiment, comparison.enlargement()
    if experiment.call.function is None or not offsets:
        return None
    try:
        enlarged = Comparison(experiment, generator, offsets)
        wrong = _having(_compare_each(enlarged, experiment.variables), Agreement.DISAGREES)
        judgement = _explain(enlarged, experiment, wrong, look_inside=False, hooked=False) if wrong else None
    except Exception:  # such inputs may be outside its domain
        return None
    if judgement is None or judgement.verdict != "failed" or judgement.approximate:
        return None
    remark = "that is with its inputs scaled up to about 1, and at their present size it is hardly off"
    return replace(judgement, reason=f"{judgement.reason}; {remark}", guess=True)


def _stopped(stops: HeldStops) -> Judgement:
    location = locate_stack(stops.first_to_move or ())
    where = f" at {location}" if location else ""
    return _deliberate(f"it stops a gradient on purpose{where}; the rest agrees with finite differences")


def _compare_each(comparison: Comparison, variables: Sequence[Variable]) -> dict[Variable, Agreement]:
    found: dict[Variable, Agreement] = {}
    for variable in variables:
        found[variable] = comparison.compare(variable)
        if len(_having(found, Agreement.DISAGREES)) == _WRONG_GRADIENTS_NAMED:
            break
    return found


def _having(found: dict[Variable, Agreement], *agreements: Agreement) -> list[Variable]:
    return [variable for variable, agreement in found.items() if agreement in agreements]


def _holding(stops: HeldStops, free: Comparison, generator: torch.Generator) -> Comparison | None:
    """A comparison with the stopped values held still, if there are any and holding them changes nothing else."""
    experiment = free.experiment.within(lambda _: stops)
    experiment.output(free.origin)
    if not stops.values:
        return None
    # A write through `.data` is lost when its target is replaced, and must not be excused by that.
    before = free.derivative
    after = experiment.derivative(free.origin, lambda _: before.cotangent)
    unchanged = (
        _same(before.output, after.output)
        and before.gradients.keys() == after.gradients.keys()
        and all(_same(gradient, after.gradients[variable]) for variable, gradient in before.gradients.items())
    )
    return Comparison(experiment, generator, free.origin) if unchanged else None


def _explain(
    comparison: Comparison, experiment: Experiment, wrong: list[Variable], look_inside: bool, hooked: bool
) -> Judgement:
    """Find the smallest part that has the mismatch, and take over its verdict."""
    call, derivative = experiment.call, comparison.derivative
    if look_inside and (inherited := _judge_inside(experiment, comparison.origin)):
        return inherited
    if derivative.graph.inexact:
        return _deliberate(f"it uses {derivative.graph.inexact}")
    if not derivative.graph.complete and call.function is None:
        raise Inconclusive("its graph is too long to search for the cause of a mismatch")
    if derivative.rewritten:
        return _deliberate(f"its forward rewrites {derivative.rewritten[0].description} in place")
    for variable in wrong:
        if reason := patterns.surrogate(comparison, variable):
            return _deliberate(reason)
    if hooked and call.function is None:
        return _deliberate("it changes a gradient with a hook on a tensor")
    reason = "; ".join(patterns.describe(comparison, variable) for variable in wrong)
    judgement = blame(call, reason, guess=all(patterns.may_be_meant(comparison, variable) for variable in wrong))
    in_library = judgement.location is not None and origin_of(judgement.location.file) == "library"
    if in_library and is_iterative(experiment):
        excuse = "a library's solver is only as exact as its tolerances"
    else:
        excuse = why_approximate(comparison, experiment)
    return replace(judgement, reason=f"{reason}; {excuse}", approximate=True) if excuse else judgement


def blame(call: Call, reason: str, *, guess: bool) -> Judgement:
    """A failure of the call itself. Without a backward of its own to blame, that is always a guess."""
    if call.function is None:
        target = internals.unwrapped(call.target)
        return Judgement("failed", reason, location=locate_function(getattr(target, "forward", target)), guess=True)
    location = locate_function(internals.backward_of(call.function))
    return Judgement("failed", reason, function=call.name, location=location, guess=guess)


def _judge_inside(experiment: Experiment, origin: Offsets) -> Judgement | None:
    excused: Judgement | None = None
    budget = experiment.budget
    for part in parts_of(experiment, origin) if experiment.call.function is None else ():
        if excused and part.call.function is None:  # a module around an excused part shows the same mismatch
            break
        try:
            judgement = judge(part.call, budget, look_inside=False)
        except (OverBudget, NotPure):
            raise
        except Exception as error:
            if part.call.function is None:
                continue
            judgement = _deliberate(reason_for(error))  # nothing shows that this Function is not a surrogate
        if judgement.approximate:  # another part may be worse
            excused = excused or replace(judgement, module=part.module)
        elif judgement.verdict == "failed":
            return replace(judgement, module=part.module)
        elif judgement.deliberate and excused is None:
            name = part.call.name if part.call.function else part.module
            excused = _deliberate(f"it calls `{name}`, and {judgement.reason}")
    return excused


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equal but for the order of additions, which varies with several threads."""
    if first.shape != second.shape:
        return False
    first, second = (tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in (first, second))
    return bool((first - second).abs().max() <= 1e-12 * first.abs().max())


def _passed(variables: Sequence[Variable], remark: str = "") -> Judgement:
    if not variables:
        return Judgement("inconclusive", "its gradients are zero here, or too small to measure against its output")
    if len(variables) == 1:
        return Judgement("passed", f"the gradient of {variables[0].description} agrees with finite differences{remark}")
    return Judgement("passed", f"the gradients of {len(variables)} tensors agree with finite differences{remark}")


def _deliberate(reason: str) -> Judgement:
    return Judgement("inconclusive", reason, deliberate=True)
