"""Checks the floating-point inputs that require no gradient. Some are activations, others labels or masks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.differences import Agreement, Comparison, NotFinite
from lightning_gradguard.probing.experiment import Experiment
from lightning_gradguard.probing.limits import Budget, NotPure, OverBudget
from lightning_gradguard.probing.randomness import private_generator
from lightning_gradguard.probing.verdicts import Judgement

_UNMEASURABLE = "could not be checked"
_WITHOUT_GRADIENT = "gets no gradient although the output depends on it, which is right only for a label or a constant"


def with_plain_inputs(call: Call, budget: Budget, decide: Callable[[Call, Budget], Judgement]) -> Judgement:
    """Check those that get a gradient, and name those that could need one and are left out."""
    experiment = Experiment(call, budget)
    names = [variable.description for variable in experiment.plain]
    left_out = {name: why for name in names if (why := _why_left_out(call, name, budget)) is not None}
    if not experiment.variables and len(left_out) == len(names):  # no backward is written to return nothing
        left_out = {}
    judgement = decide(replace(call, attached=frozenset(names).difference(left_out)), budget)
    remarks = [f"{name} {why}" for name, why in left_out.items() if why and judgement.verdict == "passed"]
    return replace(judgement, reason="; ".join([judgement.reason, *remarks]))


def _why_left_out(call: Call, name: str, budget: Budget) -> str | None:
    """None if it is to be checked, and empty if the output does not follow it."""
    try:
        experiment = Experiment(replace(call, attached=frozenset([name])), budget)
        variable, comparison = experiment.variables[0], Comparison(experiment, private_generator())
        agreement = comparison.compare(variable)
    except (OverBudget, NotPure):
        raise
    except NotFinite:
        return None
    except Exception:  # such as torch's refusal to differentiate by class weights
        return _UNMEASURABLE
    if variable not in comparison.derivative.gradients:
        return _WITHOUT_GRADIENT if agreement is Agreement.DISAGREES else ""
    return _UNMEASURABLE if agreement is Agreement.UNSTABLE else None
