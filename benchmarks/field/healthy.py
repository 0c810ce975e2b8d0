"""Trains other people's models with a default GradGuard() and without, and compares findings and weights.

python benchmarks/field/healthy.py [GLOB ...] [--verbose]
"""

import argparse
import hashlib
import sys
from collections import Counter
from fnmatch import fnmatch
from typing import Any

import lightning as L
import pytorch_lightning
from expected import EXPECTED, is_expected
from models import MODELS
from running import BATCHES, quiet_and_seeded

from lightning_gradguard import Finding, GradGuard


class Batches(L.Callback, pytorch_lightning.Callback):
    """Shows that a library ran its callbacks. It counts on the class, since some train a copy."""

    count = 0

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        Batches.count += 1


@quiet_and_seeded()
def run(name: str, guarded: bool) -> tuple[str, list[Finding]]:
    guard, Batches.count = GradGuard(), 0
    model = MODELS[name]([Batches(), guard] if guarded else [Batches()])
    assert Batches.count == BATCHES, f"{name} trained for {Batches.count} batches"
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest(), guard.findings


def judge(name: str, verbose: bool) -> Counter[str]:
    (plain, _), (guarded, findings) = run(name, False), run(name, True)
    alerts = [finding for finding in findings if finding.severity != "info"]
    false = [finding for finding in alerts if not is_expected(name, finding)]
    unseen = [truth for truth in EXPECTED.get(name, []) if not any(map(truth.concerns, alerts))]
    counts = Counter(
        {
            "true warnings": len(alerts) - len(false),
            "false alarms": len(false),
            "missed": len(unseen),
            "changed weights": int(plain != guarded),
        }
    )
    print(f"{name:28} {describe(counts)}", *(findings if verbose else false), *unseen, sep="\n", flush=True)
    return counts


def describe(counts: Counter[str]) -> str:
    return ", ".join(f"{what}: {count}" for what, count in counts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--verbose", action="store_true", help="print every finding")
    arguments = parser.parse_args()
    names = [name for name in MODELS if any(fnmatch(name, glob) for glob in arguments.globs)]
    total: Counter[str] = Counter()
    for name in names:
        total.update(judge(name, arguments.verbose))
    print(f"{len(names)} models; {describe(total)}")
    sys.exit(total.total() > total["true warnings"])


if __name__ == "__main__":
    main()
