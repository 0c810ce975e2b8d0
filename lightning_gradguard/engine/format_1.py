"""Migrates what release 0.1.0 stored: its state in checkpoints, and its pickled guards and checks."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from lightning_gradguard.common.plain import to_plain

_RULE_OF_CODE = {
    "constant-loss": "ConstantLoss.StuckLoss",
    "no-gradient": "MissingGradients.NoGradient",
    "zero-gradient": "MissingGradients.ZeroGradient",
    "detached-loss-term": "MissingGradients.DetachedTerm",
    "stale-weights": "StaleWeights.NoUpdate",
    "wrong-gradient": "GradCheck.WrongGradient",
    "non-finite": "NonFinite.NonFiniteUpdate",
    "vanishing-gradient": "GradientScale.Vanishing",
    "exploding-gradient": "GradientScale.Exploding",
    "uncleared-gradient": "UnclearedGradients.Uncleared",
    "batch-mixing": "BatchMixing.MixingInCopy",
}
_RULE_OF_WORDS = {
    "no backward pass has run": "MissingGradients.NoBackward",
    "only from": "MissingGradients.HiddenCut",
    "lookups": "MissingGradients.HiddenCut",
    "built anew": "StaleWeights.RebuiltLayer",
    "on every batch, but no gradient": "NonFinite.NonFiniteLoss",
}
_GONE_FROM_MIXING = ("_rounds", "_calls", "_counts", "_obstacle", "_decided")


def checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    """Each check had one memory, with its per-parameter values in a "ledger"."""
    contents = to_plain(contents)
    diagnosis, checks = contents["diagnosis"], contents.pop("checks")
    for symptom in [case["symptom"] for case in diagnosis["cases"]] + [symptom for symptom, _ in diagnosis["waiting"]]:
        by_words = (rule for words, rule in _RULE_OF_WORDS.items() if words in symptom["message"])
        known = _RULE_OF_CODE.get(symptom["code"], "")
        symptom["rule"] = known and next(by_words, known)
    rules = {}
    for name in {*_RULE_OF_CODE.values(), "MissingGradients.NoBackward", "NonFinite.NonFiniteLoss"}:
        check, _, rule = name.partition(".")
        if (saved := checks.get(check)) is not None:
            memory = saved.get(rule.lower(), saved)  # `GradientScale` had one for each rule
            ledger = memory.get("ledger", {"names": [], "columns": {}})
            batches = saved.get("batches", saved.get("steps", saved.get("readings", 0)))
            rules[name] = {"batches": batches, "parameters": ledger["names"], "memory": memory | ledger["columns"]}
    return {**contents, "rules": rules}


def pickled(state: dict[str, Any]) -> dict[str, Any]:
    """A callback was pickled with all its attributes."""
    results = state.pop("_results")
    attributes = {
        name: value for name, value in state.items() if "_rounds" not in state or name not in _GONE_FROM_MIXING
    }
    if (options := attributes.pop("_options", None)) is not None:
        attributes["_settings"] = vars(options) | {"ignore": [entry.items[0] for entry in options.ignore]}
    findings, probes = to_plain([results._findings, results._probes])
    return {"attributes": attributes, "results": {"findings": findings, "probes": probes, "file": results._name}}


class _Stored:
    """Takes the place of a private class that such a pickle names."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> _Stored:
        stored = super().__new__(cls)
        if items:
            stored.items = items
        return stored


def provide_private_classes() -> None:
    """A pickle names its callback's class first, so this has run by the time it looks for these."""
    for home, name in {
        "results": "Results",
        "options": "Options",
        "ignore": "Entry",
        "checks.rounds": "Rounds",
    }.items():
        module = sys.modules[f"lightning_gradguard.{home}"] = ModuleType(f"lightning_gradguard.{home}")
        setattr(module, name, _Stored)
