"""Parameters that lack a gradient in correct models."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from lightning_gradguard.common import names
from lightning_gradguard.evidence.parameters import Mask, Parameters


def cancelled_biases(parameters: Parameters, zero: Mask, learning: Mask) -> Mask:
    """Biases of layers that otherwise learn. A normalisation, a softmax or a difference removes any constant."""
    biases = zero & parameters.biases
    if not biases.any():
        return biases
    layers = {names.parent(name) for name in parameters.select(learning)}
    return parameters.mask([name for name in parameters.select(biases) if names.parent(name) in layers])


def idle_experts(
    parameters: Parameters, missing: Mask, intermittent: Mask, learning: Mask, chains: Collection[str] = ()
) -> Mask:
    """Parts of a module that is wholly idle while its siblings take turns: something routes between them.

    Nothing does between the members of ``chains``, which are called one after the other.
    """
    busy = {ancestor for name in parameters.select(learning) for ancestor in names.lineage(name)}
    turns: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name in parameters.select(intermittent):
        for family, member in _families(name):
            turns[family].add(member)
    idle = np.zeros(len(parameters), dtype=bool)
    for index in np.flatnonzero(missing).tolist():
        families = [each for each in _families(parameters.names[index]) if each[0][0] not in chains]
        idle[index] = any(member not in busy and turns[family] - {member} for family, member in families)
    return idle


def _families(name: str) -> Iterator[tuple[tuple[str, str], str]]:
    """For each module around a parameter: the name with that module's own part left blank, and the module."""
    for module in names.lineage(name):
        container, _, key = module.rpartition(".")
        # Direct attributes of the model are siblings only if numbered alike, as `expert_1` and `expert_2`.
        if re.search(r"\d", key) or (container and module != name):
            yield (container or re.sub(r"\d+", "", key), name[len(module) :]), module
