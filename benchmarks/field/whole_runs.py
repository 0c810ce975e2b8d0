"""Measures the CPU time of each field model's whole `fit` with a default GradGuard(), over that without.

Each run is a new process, and the guarded one also pays for importing GradGuard. Of several, the quickest counts.

python benchmarks/field/whole_runs.py [GLOB ...] [--repeats N]
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import time
from fnmatch import fnmatch
from typing import Any

import lightning as L
import pytorch_lightning
from models import MODELS
from running import quiet_and_seeded


@quiet_and_seeded()
def seconds_of(name: str, guarded: bool) -> float:
    spent = [-time.process_time()]
    if guarded:
        assert "lightning_gradguard.guard" not in sys.modules
        from lightning_gradguard import GradGuard
    callbacks = [GradGuard()] if guarded else []
    spent.append(time.process_time())

    def timed(fit: Any) -> Any:
        def fit_and_time(*args: Any, **kwargs: Any) -> None:
            spent.append(-time.process_time())
            fit(*args, **kwargs)
            spent.append(time.process_time())

        return fit_and_time

    for package in (L, pytorch_lightning):
        package.Trainer.fit = timed(package.Trainer.fit)
    MODELS[name](callbacks)
    return sum(spent)


def in_new_process(name: str, guarded: bool) -> float:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(seconds_of, (name, guarded))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    ratios = {}
    for name in (name for name in MODELS if any(fnmatch(name, glob) for glob in arguments.globs)):
        # What torch and the libraries import on first use would only lengthen both runs.
        with quiet_and_seeded():
            MODELS[name]([])
        # The collector would copy every page of the parent that it looks at.
        gc.freeze()
        runs = [[in_new_process(name, guarded) for guarded in (False, True)] for _ in range(arguments.repeats)]
        bare, guarded = map(min, zip(*runs, strict=True))
        ratios[name] = guarded / bare
        print(f"{name:36}{bare:6.2f} s{guarded - bare:+7.2f} s{ratios[name]:7.2f}", flush=True)
    worst = max(ratios, key=ratios.__getitem__)
    print(f"{len(ratios)} models; median {statistics.median(ratios.values()):.2f}, worst {ratios[worst]:.2f} ({worst})")


if __name__ == "__main__":
    main()
