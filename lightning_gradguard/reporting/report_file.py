"""Keeps the JSON report in the run's log folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_gradguard.reporting.document import FILE_NAME, as_json
from lightning_gradguard.reporting.loggers import AnyLogger, local_path
from lightning_gradguard.reporting.report import Report, Writer


class ReportFile(Writer):
    """Uses the folder of the first logger that has one; ``trainer.log_dir`` would wait for the other ranks."""

    def __init__(self, loggers: Sequence[AnyLogger], file_system_of: Callable[[str], Any]) -> None:
        self._loggers, self._file_system_of = loggers, file_system_of

    def publish(self, report: Report) -> None:
        folder = next(filter(None, (logger.folder() for logger in self._loggers)), None)
        if folder is None:
            return
        content = as_json(report).encode()
        if local := local_path(folder):
            _replace(local / FILE_NAME, content)
        else:
            # An object store shows a file only once it is whole.
            self._file_system_of(folder).pipe_file(f"{folder}/{FILE_NAME}", content)


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
