"""Measures what GradGuard and other monitors cost, as CPU time over that of a bare run.

Each run is a process of its own, so that its writer thread and its garbage count against it. The runs take turns step
by step, so that any drift of the machine hits all alike.

    python benchmarks/overhead.py [WORKLOAD ...] [--monitors NAME ...] [--turn STEPS] [--accelerator cuda]

All rows are relative to the bare Trainer, so the cost of `watch` is the difference between the two loops.
On a GPU, read the column of wall time. Each turn ends with a wait for the device, so make it 20 steps or more.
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
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm
from workloads import ON_A_CPU, WORKLOADS, Learner, Workload

from lightning_gradguard import GradGuard


class NormsOnly(L.Callback):
    """The least that any monitor must do to see a NaN before the optimizer does."""

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.parameters = list(module.parameters())

    def on_after_backward(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        torch.stack(torch._foreach_norm([parameter.grad for parameter in self.parameters])).tolist()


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
    "norms-only": lambda: {"callbacks": [NormsOnly()]},
    "gradguard": lambda: {"callbacks": [GradGuard()]},
    "gradguard-50": lambda: {"callbacks": [GradGuard(every_n_steps=50)]},
    "grad_norm": lambda: {"callbacks": [GradNorms()]},
    "add_histogram": lambda: {"callbacks": [Histograms()]},
    "detect_anomaly": lambda: {"detect_anomaly": True},
}
# The same model without a Trainer, and whether `watch` is around it.
LOOPS = {"loop": False, "loop-watch": True}


@dataclass
class Account:
    """What one run measured.

    Attributes:
        cpu: The CPU time of each step, in seconds.
        wall: The time on the clock that each step took, which includes waiting for a disk.
        written: How much the event files grew after the opening.
        probed: How many further modules were probed after the opening.
        memory: The peak resident size.
    """

    cpu: np.ndarray
    wall: np.ndarray
    written: int
    probed: int
    memory: int


class Turns:
    """Yields batches while it is this run's turn, and times the steps. The first includes all that came before it."""

    def __init__(self, trainer: Any, batches: list[Any], workload: Workload, turn: int, pipe: Connection) -> None:
        self.trainer, self.batches, self.workload, self.turn, self.pipe = trainer, batches, workload, turn, pipe
        self.began = self.clocks()

    def __len__(self) -> int:
        return self.workload.steps + 1

    def __iter__(self) -> Iterator[Any]:
        readings, waiting = [self.began], np.zeros(2)
        for step in range(self.workload.steps):
            # Other threads go on working meanwhile, and their time still counts.
            paused = np.array([time.thread_time(), time.perf_counter()])
            if step == self.workload.opening:
                before = self.output()
            if step % self.turn == 0:
                self.pipe.send("ready")
                self.pipe.recv()
            waiting += np.array([time.thread_time(), time.perf_counter()]) - paused
            yield self.batches[step % len(self.batches)]
            if (step + 1) % self.turn == 0 and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            readings.append(self.clocks() - waiting)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.pipe.send(Account(*np.diff(readings, axis=0).T, *(self.output() - before), memory))
        self.pipe.recv()
        yield self.batches[0]

    def clocks(self) -> np.ndarray:
        return np.array([time.process_time(), time.perf_counter()])

    def output(self) -> np.ndarray:
        written = sum(file.stat().st_size for file in Path(self.trainer.default_root_dir).rglob("events.*"))
        return np.array([written, sum(len(getattr(callback, "probes", ())) for callback in self.trainer.callbacks)])


def plain_loop(module: Learner, turns: Turns) -> None:
    optimizer = module.configure_optimizers()
    for batch in turns:
        optimizer.zero_grad()
        module.loss([each.to(module.device) for each in batch]).backward()
        optimizer.step()


def train(workload: Workload, monitor: str, turn: int, accelerator: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module, batches = workload.build()
    with tempfile.TemporaryDirectory() as folder:
        if monitor in LOOPS:
            guard = GradGuard()
            with guard.watch(module, folder) if LOOPS[monitor] else nullcontext():
                run = SimpleNamespace(default_root_dir=folder, callbacks=[guard])
                plain_loop(module.to(accelerator), Turns(run, batches, workload, turn, pipe))
            return
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        output = {"logger": TensorBoardLogger(folder), "default_root_dir": folder, **quiet}
        trainer = L.Trainer(accelerator=accelerator, devices=1, max_epochs=1, **output, **MONITORS[monitor]())
        trainer.fit(module, Turns(trainer, batches, workload, turn, pipe))


def measure(workload: Workload, monitors: list[str], turn: int, accelerator: str) -> dict[str, Account]:
    context = multiprocessing.get_context("fork")
    pipes, latest, processes = {}, {}, []
    for monitor in monitors:
        pipes[monitor], theirs = context.Pipe()
        processes.append(
            context.Process(target=train, args=(workload, monitor, turn, accelerator, theirs), daemon=True)
        )
        processes[-1].start()
        theirs.close()
        pipes[monitor].recv()
    for step in range(0, workload.steps, turn):
        # Whoever follows another finds the caches as that one left them, so the order is shuffled.
        for monitor in random.Random(step).sample(monitors, len(monitors)):
            pipes[monitor].send("go")
            latest[monitor] = pipes[monitor].recv()
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send("end")
        process.join()
    return {monitor: latest[monitor] for monitor in monitors}


def report(name: str, workload: Workload, accounts: dict[str, Account]) -> None:
    bare, opening, cycle = accounts["bare"], slice(workload.opening), slice(workload.opening, None)
    print(f"\n{name}: {1000 * bare.cpu[cycle].mean():.2f} ms a step, steps {workload.opening} to {workload.steps}")
    print(" " * 16, "CPU time  median step  wall time    opening   memory     events  probed")
    for monitor, run in accounts.items():
        print(
            f"{monitor:<16}{run.cpu[cycle].sum() / bare.cpu[cycle].sum():>9.3f}"
            f"{np.median(run.cpu[cycle] / bare.cpu[cycle]):>13.3f}"
            f"{run.wall[cycle].sum() / bare.wall[cycle].sum():>11.3f}"
            f"{run.cpu[opening].sum() - bare.cpu[opening].sum():>+9.2f} s"
            f"{run.memory / bare.memory:>9.3f}{run.written / 1000:>8.0f} kB{run.probed:>8}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS), default=ON_A_CPU)
    parser.add_argument("--monitors", nargs="+", choices=[*MONITORS, *LOOPS], default=[*MONITORS, *LOOPS])
    parser.add_argument("--turn", type=int, default=1, help="steps in a turn; longer turns keep the caches warm")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if arguments.accelerator == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in arguments.workloads:
        monitors = list(dict.fromkeys(["bare", *arguments.monitors]))
        report(name, WORKLOADS[name], measure(WORKLOADS[name], monitors, arguments.turn, arguments.accelerator))


if __name__ == "__main__":
    main()
