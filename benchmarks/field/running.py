"""What both benchmarks need to train one model quietly, in a process of its own."""

import contextlib
import io
import logging
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import lightning as L
import torch
import torch._dynamo  # imported here once, or else by every child

T = TypeVar("T")

BATCHES = 150
QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def forked(function: Callable[..., T], *arguments: Any) -> T:
    """The libraries take long to import, and no run may leave anything behind for the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def _quietly(function: Callable[..., T], *arguments: Any) -> T:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    L.seed_everything(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return function(*arguments)
