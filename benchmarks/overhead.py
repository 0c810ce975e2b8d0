"""Measures what GradGuard and other monitors cost, as CPU time over that of a bare run.

Each run is a process of its own, so that its writer thread and its garbage count against it. The runs take turns step
by step, so that any drift of the machine hits all alike.

    python benchmarks/overhead.py [WORKLOAD ...] [--monitors NAME ...]
"""

import argparse
import logging
import multiprocessing
import os
import random
import resource
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm
from workloads import WORKLOADS

from lightning_gradguard import GradGuard


class GradNorms(L.Callback):
    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, optimizer: Any) -> None:
        module.log_dict(grad_norm(module, 2))


class Histograms(L.Callback):
    def on_before_optimizer_step(self, trainer: Any, module: L.LightningModule, optimizer: Any) -> None:
        if trainer.global_step % 50 == 0:
            for name, parameter in module.named_parameters():
                trainer.logger.experiment.add_histogram(name, parameter.grad, trainer.global_step)


MONITORS = {
    "bare": dict,
    "bare-again": dict,
    "empty-callback": lambda: {"callbacks": [L.Callback()]},
    "gradguard": lambda: {"callbacks": [GradGuard()]},
    "gradguard-50": lambda: {"callbacks": [GradGuard(every_n_steps=50)]},
    "grad_norm": lambda: {"callbacks": [GradNorms()]},
    "add_histogram": lambda: {"callbacks": [Histograms()]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
}


class Turns:
    """Yields a batch whenever it is this run's turn, and reports the CPU time and event file size so far."""

    def __init__(self, batches: list[Any], steps: int, pipe: Connection, folder: str) -> None:
        self.batches, self.steps, self.pipe, self.folder = batches, steps, pipe, folder

    def __len__(self) -> int:
        return self.steps + 1

    def __iter__(self) -> Any:
        for step in range(len(self)):
            self.pipe.send(time.process_time())
            if self.pipe.recv() == "measure":
                written = sum(file.stat().st_size for file in Path(self.folder).rglob("events.*"))
                self.pipe.send((written, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
            yield self.batches[step % len(self.batches)]


def train(name: str, monitor: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    module, batches = workload.build()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        logger = TensorBoardLogger(folder, flush_secs=1)
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=logger, **quiet, **MONITORS[monitor]())
        trainer.fit(module, Turns(batches, workload.opening + workload.cycle, pipe, folder))


def compare(name: str, monitors: list[str]) -> None:
    workload, context = WORKLOADS[name], multiprocessing.get_context("fork")
    pipes, clocks, sizes, processes = {}, {}, {monitor: [] for monitor in monitors}, []
    for monitor in monitors:
        pipes[monitor], theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(name, monitor, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        clocks[monitor] = [pipes[monitor].recv()]
    last = workload.opening + workload.cycle
    for step in range(last + 1):
        # Whoever follows another finds the caches as that one left them, so the order is shuffled.
        for monitor in random.Random(step).sample(monitors, len(monitors)):
            measuring = step in (workload.opening, last)
            pipes[monitor].send("measure" if measuring else "step")
            sizes[monitor] += [pipes[monitor].recv()] if measuring else []
            clocks[monitor] += [pipes[monitor].recv()] if step < last else []
    for process in processes:
        process.join()

    opening = {monitor: clock[workload.opening] - clock[0] for monitor, clock in clocks.items()}
    cycle = {monitor: clock[-1] - clock[workload.opening] for monitor, clock in clocks.items()}
    print(f"\n{name}: {1000 * cycle['bare'] / workload.cycle:.2f} ms a step, steps {workload.opening} to {last}")
    print(f"{'':<16}{'time':>7}{'extra in opening':>19}{'peak memory':>14}{'events per 1000 steps':>24}")
    for monitor in monitors:
        (before, _), (after, memory) = sizes[monitor]
        print(
            f"{monitor:<16}{cycle[monitor] / cycle['bare']:>7.3f}{opening[monitor] - opening['bare']:>17.2f} s"
            f"{memory / sizes['bare'][1][1]:>14.3f}{(after - before) / workload.cycle:>21.0f} kB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--monitors", nargs="+", choices=list(MONITORS), default=list(MONITORS))
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in arguments.workloads:
        compare(name, list(dict.fromkeys(["bare", *arguments.monitors])))


if __name__ == "__main__":
    main()
