"""Runs a function on two gloo ranks, in fresh processes and under a time-out."""

import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from kit import QUIET, StopAfter
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

_TIME_OUT = 120
# Forks of a server that has done the slow imports start at once, and inherit nothing from earlier tests.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "lightning.pytorch",
        "lightning_gradguard.guard",
        "pytest",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch.utils.tensorboard",
        "tensorboard.backend.event_processing.event_accumulator",
    ]
)


@dataclass
class Outcome:
    """What one rank returned or raised, and what it printed."""

    value: object
    error: str
    printed: str


def launch(function, *arguments, ranks=2, joined=True):
    """Each rank's outcome. With `joined=False` the processes form no group, and may launch one themselves."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    job = (function.__module__, function.__code__.co_filename, pickle.dumps((function, arguments)), folder)
    processes = [_CONTEXT.Process(target=_run, args=(*job, rank, ranks if joined else 0)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + _TIME_OUT
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
    finally:
        for process in processes:
            process.kill()
    printed = [(folder / f"{rank}.txt").read_text() for rank in range(ranks)]
    assert not hung, f"ranks {hung} hang\n" + "\n".join(printed)
    results = [folder / f"{rank}.pickle" for rank in range(ranks)]
    results = [pickle.loads(path.read_bytes()) if path.exists() else (None, "it died") for path in results]
    return [Outcome(*result, text) for result, text in zip(results, printed, strict=True)]


def succeed(function, *arguments, **options):
    outcomes = launch(function, *arguments, **options)
    assert not any(outcome.error for outcome in outcomes), "\n".join(o.error + o.printed for o in outcomes)
    return outcomes


def train(kind, *callbacks, strategy="ddp", steps=30, checkpoint=None, **arguments):
    """Fit a fresh `kind()`. Two ranks see 8 rows each of the 16 that a single process sees."""
    L.seed_everything(0, verbose=False)
    ranks = distributed.get_world_size() if distributed.is_initialized() else 1
    x = torch.randn(480, 8)
    data = DataLoader(TensorDataset(x, (x @ torch.randn(8, 3)).argmax(1)), batch_size=16 // ranks)
    if ranks > 1:
        sampler = torch.utils.data.DistributedSampler(data.dataset, shuffle=False)
        data = DataLoader(data.dataset, batch_size=data.batch_size, sampler=sampler)
        arguments |= {"strategy": strategy, "devices": ranks}
    trainer = L.Trainer(**{**QUIET, "max_epochs": -1, **arguments}, callbacks=[*callbacks, StopAfter(steps)])
    trainer.fit(kind(), data, ckpt_path=checkpoint)
    return trainer


def _run(module_name, file, payload, folder, rank, ranks):
    gc.freeze()  # or a collection would copy every page that the server shares
    os.chdir(folder.parent)
    with open(folder / f"{rank}.txt", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(_TIME_OUT - 5)
    torch.set_num_threads(1)
    try:
        # Pytest imports test files under names that `import` cannot find.
        parts = module_name.split(".")
        spec = importlib.util.spec_from_file_location(module_name, file)
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(parts[0], module)
        spec.loader.exec_module(module)
        function, arguments = pickle.loads(payload)
        if ranks:
            os.environ["LOCAL_RANK"] = str(rank)
            distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
        result = function(*arguments), ""
    except BaseException:
        result = None, traceback.format_exc()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
