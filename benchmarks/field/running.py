"""What both benchmarks need to train one model quietly."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import lightning as L
import torch

BATCHES = 200
QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

VALIDATE_EVERY = 30


def with_checkpoints(callbacks: Sequence[Any], package: Any = L.pytorch) -> dict[str, Any]:
    """Trainer arguments for a run whose logs and checkpoints go into a folder that goes with the callback."""
    saver = package.callbacks.ModelCheckpoint((folder := tempfile.TemporaryDirectory()).name, every_n_train_steps=50)
    saver.folder = folder
    logger = package.loggers.TensorBoardLogger(folder.name)
    return {**QUIET, "logger": logger, "enable_checkpointing": True, "callbacks": [*callbacks, saver]}


@contextlib.contextmanager
def quiet_and_seeded() -> Iterator[None]:
    logging.disable()
    torch.set_num_threads(1)
    L.seed_everything(0)
    silence = io.StringIO()
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        yield
