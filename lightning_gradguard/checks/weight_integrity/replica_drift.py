"""The rule for ranks whose weights part."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from lightning_gradguard.checks.lines import Lines
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.replicas import Replicas
from lightning_gradguard.findings import Location
from lightning_gradguard.signals import Undecided
from lightning_gradguard.source.calls import statements_in

_UNFREEZES = re.compile(r"\.requires_grad = (?!False$)|\.requires_grad_\((?!False\))|\.unfreeze\w*\(|add_param_group")
_AVERAGES = re.compile(r"average_parameters|(all_reduce|broadcast|\.reduce)\(.*(\bp|\bparam\w*|\.weight)\b(?!\.grad)")
_WRITES = re.compile(
    r"\.data(\[.*\])? [-+*]?= |\.(data|weight|bias)(\[.*\])?\.\w+_\(|init\.\w+_\(|reset_parameters|load_state_dict"
)
_BACKWARD = re.compile(r"\.backward\(|no_sync|block_backward_sync")


class ReplicaDrift(Rule):
    """Under DDP, the ranks' copies of a parameter are not equal to the bit. The checkpoint has only the first rank's.

    Each window compares another part of each tensor, so that every element has its turn within 640 steps. Shards,
    buffers, local SGD and what DDP is told to ignore are not compared. An example needs several ranks.

    - **Usual causes:** unfreezing a layer after DDP has wrapped the model; a schedule on each rank's own loss;
      code that writes to the weights on one rank, or from each rank's own batch.
    - **Fix:** follow the cause that the finding gives.
    - **Ignore it** for weights that each rank is meant to have for itself.
    """

    code = "replica-drift"
    needs = (Replicas | None, Optimizers, Model)
    since: int | None = unsaved(lambda: None)
    cause: dict[str, Any] = unsaved(dict)

    def judge(self, replicas: Replicas | None, optimizers: Optimizers, model: Model) -> Iterator[Verdict]:
        if replicas is None:
            if model.replicated:
                yield Undecided("the ranks' weights were not compared")
            return
        if not replicas.apart:
            self.since, self.cause = None, {}
            return
        if _line(model, _AVERAGES):
            yield Undecided("the ranks' weights differ, and the model's code seems to average them itself")
            return
        self.since = optimizers.step if self.since is None else self.since
        if not self.cause or (self.cause["severity"] == "info" and not replicas.only_frozen):
            self.cause = _cause(replicas, optimizers, model)
        others = sorted({rank for ranks in replicas.apart.values() for rank in ranks})
        who = (
            "ranks 0 and 1"
            if model.world_size == 2
            else f"rank{'s' * (len(others) > 1)} {', '.join(map(str, others))} and the others"
        )
        details = {**self.cause, "notes": [f"that was first seen at step {self.since}", *self.cause["notes"]]}
        yield self.symptom(
            details.pop("severity"), f"{{subjects}} {{differs|differ}} between {who}", replicas.apart, **details
        )


def _cause(replicas: Replicas, optimizers: Optimizers, model: Model) -> dict[str, Any]:
    rate = Lines(model, optimizers).first_rate()
    same_rate = "give all ranks the same rate; log what a scheduler monitors with `sync_dist=True`"
    if replicas.only_frozen:
        hint = "nothing, if only the first rank's copy is used, as for a moving average"
        return {"severity": "info", "notes": ["none of them learns from a gradient"], "hint": hint}
    # `configure_optimizers` runs after DDP has wrapped the model, and before any hook could see what was frozen.
    unfreezing = _line(model, _UNFREEZES)
    in_setup = unfreezing is not None and unfreezing.function.endswith("configure_optimizers")
    if replicas.unsynchronised or (in_setup and replicas.own_gradients):
        return {
            "severity": "error",
            "notes": ["DDP averages gradients only for what was there, and not frozen, when it wrapped the model"],
            "hint": "build it in `__init__` or `setup`, unfrozen; hold it still by dropping its gradients",
            "location": unfreezing or _line(model, _assignment(min(replicas.unsynchronised))),
            "label": "this probably comes after DDP has wrapped the model",
        }
    if replicas.rates:
        note = f"the ranks have had different rates, such as {min(replicas.rates):.3g} and {max(replicas.rates):.3g}"
        return {"severity": "error", "notes": [note], "hint": same_rate, **rate}
    if not replicas.own_gradients and any("Plateau" in each.scheduler for each in optimizers):
        note = "their gradients are the same; the scheduler may have lowered the rate on one rank before the other"
        return {"severity": "warning", "notes": [note], "hint": same_rate, **rate}
    if replicas.own_gradients:
        return {
            "severity": "warning",
            "notes": ["their gradients differ too, so DDP has not averaged those"],
            "hint": "use `self.manual_backward`, and let the last pass before each step synchronise"
            if model.manual
            else "look for code that writes to the gradients, and for layers that are unfrozen late",
            "location": _line(model, _BACKWARD),
            "label": "this probably goes past DDP",
        }
    return {
        "severity": "warning",
        "notes": ["the ranks have the same gradients and rates, so something else changes them, or the hardware does"],
        "hint": "what is written to weights or gradients must be the same on all ranks: reduce or broadcast it first",
        "location": _line(model, _WRITES),
        "label": "this may write other values on each rank",
    }


def _assignment(name: str) -> re.Pattern[str]:
    return re.compile(rf"^self\.{re.escape(name.partition('.')[0])}\b\S* = ")


def _line(model: Model, pattern: re.Pattern[str]) -> Location | None:
    found = (each for kind in model.all_classes for each in statements_in(kind, pattern))
    return next((each for each in found if not each.function.endswith(("__init__", "setup", "_init_weights"))), None)
