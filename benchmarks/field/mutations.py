"""Plants one seeded fault at a time in a transformers model, and scores the code and the line that GradGuard gives.

python benchmarks/field/mutations.py [--first 0] [--count 207]
"""

import argparse
import random
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import cache

import lightning as L
from architectures import ARCHITECTURES, Task, train
from expected import EXPECTED
from faults import CODES, Fault, Planted, leave_out, plant
from places import Place, places_in
from running import quiet_and_seeded

from lightning_gradguard import Finding, GradGuard

COLUMNS = ("faults", "right code", "right line", "wrong line")


def gradients(name: str) -> dict[str, bytes]:
    """Those of one fixed batch, before training."""
    L.seed_everything(0)
    task = Task(name)
    loss = task.training_step(next(iter(task.train_dataloader())), 0)
    if loss.requires_grad:
        loss.backward()
    return {key: weight.grad.numpy().tobytes() for key, weight in task.named_parameters() if weight.grad is not None}


def is_no_silent_fault(name: str, before: dict[str, bytes]) -> bool:
    """Whether a cut leaves every bit of every gradient as it was, or torch refuses to run the forward pass."""
    try:
        return gradients(name) == before
    except RuntimeError as error:
        if "view was created in no_grad mode" not in str(error):
            raise
        return True


@cache
@quiet_and_seeded()
def healthy(name: str) -> tuple[list[Place], dict[str, bytes]]:
    return places_in(Task(name)), gradients(name)


@quiet_and_seeded()
def attempt(name: str, kind: str, seed: str) -> tuple[Fault, list[Finding]] | None:
    """Train until the first alert. None if the fault must be drawn again."""
    chance = random.Random(seed)
    (places, before), planted = healthy(name), Planted(chance)
    in_source = kind != "left out"
    with (
        plant(kind, chance.choice(places), planted)
        if in_source
        else nullcontext(leave_out(list(before), chance)) as fault
    ):
        if CODES[kind] == "no-gradient" and is_no_silent_fault(name, before):
            return None
        known = [f"{truth.code}:{truth.subjects}" for truth in EXPECTED.get(name, [])]
        guard = GradGuard(action="stop", action_on="warning", ignore=known)
        L.seed_everything(0)
        try:
            train(name, [planted, guard], fault.left_out)
        except RuntimeError as error:
            # A cut behind the last layer leaves the loss without a graph.
            if "does not require grad" not in str(error):
                raise
    return fault, [finding for finding in guard.findings if finding.severity != "info"]


def score(kind: str, fault: Fault, findings: list[Finding]) -> Counter[str]:
    """A line counts as stated for certain unless its label says "probably", whatever the finding's code."""

    def on_the_line(finding: Finding) -> bool:
        return finding.location is not None and (finding.location.file, finding.location.line) == fault[:2]

    right = [finding for finding in findings if finding.code == CODES[kind]]
    certain = [finding for finding in findings if finding.location and "probably" not in finding.label]
    outcomes = True, bool(right), any(map(on_the_line, right)), not all(map(on_the_line, certain))
    return Counter(dict(zip(COLUMNS, map(int, outcomes), strict=True)))


def mutate(seed: int) -> tuple[str, Counter[str]]:
    name, kind = list(ARCHITECTURES)[seed % len(ARCHITECTURES)], list(CODES)[seed % len(CODES)]
    redrawn = 0
    while (result := attempt(name, kind, f"{seed}/{redrawn}")) is None:
        redrawn += 1
    fault, findings = result
    counts = score(kind, fault, findings)
    counts["redrawn"] = redrawn
    good = counts["right line"] and not counts["wrong line"]
    print(f"{seed:4} {'ok' if good else 'MISS':4} {name}: {kind} at {fault.description}", flush=True)
    for finding in () if good else findings:
        print(finding)
    return kind, counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first fault")
    parser.add_argument("--count", type=int, default=207)
    arguments = parser.parse_args()
    table: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, counts in map(mutate, range(arguments.first, arguments.first + arguments.count)):
        table[kind].update(counts)
    table["all"] = sum(table.values(), Counter())
    for kind, counts in table.items():
        print(f"{kind:10}", *(f"{column}: {counts[column]:3}" for column in (*COLUMNS, "redrawn")), sep="  ")


if __name__ == "__main__":
    main()
