"""Prints findings and the summary, and gives them to the ``lightning_gradguard`` logger."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Sequence

from tqdm import tqdm

from lightning_gradguard.common.names import class_names
from lightning_gradguard.findings import Finding
from lightning_gradguard.reporting.report import Report, Writer

log = logging.getLogger("lightning_gradguard")
# Without any handler, Python itself would print warnings a second time.
log.addHandler(logging.NullHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Terminal(Writer):
    def announce(self, findings: Sequence[Finding]) -> None:
        for finding in findings:
            _say(_LEVELS[finding.severity], str(finding))

    def publish(self, report: Report) -> None:
        if report.final:
            _say(logging.INFO, _summary(report))


def full_text(report: Report) -> str:
    """The summary and all findings, as the terminal shows them."""
    return "\n\n".join([_summary(report), *map(str, report.worst_first)]) + "\n"


def _summary(report: Report) -> str:
    return "\n".join([f"GradGuard: {report.headline}", *(f"  {line}" for line in summary_lines(report))])


def summary_lines(report: Report) -> list[str]:
    width = max((len(status.check) for status in report.checks), default=0)
    lines = [f"{status.check:<{width}}  {status}" for status in report.checks]
    return [*lines, *report.trains, *report.remarks]


def _say(level: int, text: str) -> None:
    if not log.isEnabledFor(level):
        return
    text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    # tqdm takes its bars off the screen meanwhile; Rich has replaced `sys.stderr` and does so itself.
    with tqdm.external_write_mode(file=sys.stderr):
        if not _logging_prints(level):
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
