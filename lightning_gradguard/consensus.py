"""Merges what the ranks said, so that all of them reach the same findings on the same batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.signals import Recovery, Signal, Symptom

Said = tuple[int, Signal]
"""A signal and its step."""

_VERDICTS = ("inconclusive", "passed", "failed")


def merge(outboxes: Sequence[Sequence[Said]], first_rank: int) -> list[tuple[int, list[Signal]]]:
    """The signals of all ranks by step, each marked with the ranks that gave it."""
    said = [(step, rank, signal) for rank, outbox in enumerate(outboxes, first_rank) for step, signal in outbox]
    # Averaged gradients show a fault to all ranks, but only the one that caused it can say where.
    explained = {signal.code for _, _, signal in said if isinstance(signal, Symptom) and not signal.tentative}
    said = [
        entry
        for entry in said
        if not (isinstance(entry[2], Symptom) and entry[2].tentative and entry[2].code in explained)
    ]
    merged = []
    for step, entries in groupby(sorted(said, key=lambda entry: entry[0]), key=lambda entry: entry[0]):
        probes: dict[str, ProbeResult] = {}
        signals: list[Signal] = []
        for _, rank, signal in entries:
            if isinstance(signal, ProbeResult):
                known = probes.get(signal.subject, signal)
                probes[signal.subject] = max(known, signal, key=lambda probe: _VERDICTS.index(probe.verdict))
            elif isinstance(signal, Symptom | Recovery):
                signals.append(replace(signal, ranks=(rank,)))
        merged.append((step, [*signals, *probes.values()]))
    return merged
