"""Prints findings and the summary, and gives them to the ``lightning_gradguard`` logger."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from tqdm import tqdm

from lightning_gradguard.common.names import class_names
from lightning_gradguard.findings import Finding
from lightning_gradguard.reporting.report import Report, Writer
from lightning_gradguard.reporting.summary import printable

log = logging.getLogger("lightning_gradguard")
# Without any handler, Python itself would print warnings a second time.
log.addHandler(logging.NullHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Terminal(Writer):
    """Unless ``verbose``, the logger gets only what none of its handlers would show on the console."""

    def __init__(self, verbose: bool = True) -> None:
        self._verbose = verbose

    def announce(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            self._say(_LEVELS[finding.severity], printable(str(finding)))

    def publish(self, report: Report) -> None:
        if report.final:
            self._say(logging.INFO, str(report))

    def _say(self, level: int, text: str) -> None:
        if not log.isEnabledFor(level) or (not self._verbose and _logging_prints(level)):
            return
        # tqdm takes its bars off the screen meanwhile; Rich has replaced `sys.stderr` and does so itself.
        with tqdm.external_write_mode(file=sys.stderr) if self._verbose else nullcontext():
            if self._verbose and not _logging_prints(level):
                # In one write, or Rich redraws its bar before the last line.
                print(f"\n{text}\n", end="", file=sys.stderr, flush=True)
            log.log(level, "%s", text)


def _logging_prints(level: int) -> bool:
    """Whether one of the user's handlers shows a record of this level on the console."""
    logger: logging.Logger | None = log
    while logger is not None:
        if any(level >= handler.level and _is_console(handler) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _is_console(handler: logging.Handler) -> bool:
    if "RichHandler" in class_names(handler):
        return True
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    streams += [getattr(stream, "rich_proxied_file", stream) for stream in streams]
    return isinstance(handler, logging.StreamHandler) and any(handler.stream is stream for stream in streams)
