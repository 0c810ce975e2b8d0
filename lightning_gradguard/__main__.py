"""``python -m lightning_gradguard report FOLDER``: the findings of the runs under a folder, without torch."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_gradguard.reporting.document import FILE_NAME, FORMAT
from lightning_gradguard.reporting.summary import printable, read_summary

CLEAN, OPEN_ERROR, NO_REPORT = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lightning_gradguard")
    report = parser.add_subparsers(dest="command", required=True).add_parser(
        "report",
        help="print the findings of the runs under a folder",
        epilog="exit status: 0 if no error is open; 1 if one is; 2 if there is no report, or one cannot be read",
    )
    report.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help=f"searched for {FILE_NAME}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    statuses = {status for folder in parser.parse_args(arguments).folders for status in _show_all(folder.expanduser())}
    return OPEN_ERROR if OPEN_ERROR in statuses else max(statuses)


def _show_all(folder: Path) -> list[int]:
    """The newest comes last, where it stays on the screen."""
    files = [folder] if folder.is_file() else [file for file in folder.rglob(FILE_NAME) if file.is_file()]
    if not files:
        why = f"has no {FILE_NAME}; a run writes one if it has a logger, or a `log_dir`"
        return [_complain(folder, why if folder.exists() else "does not exist")]
    return [_show(file) for file in sorted(files, key=lambda file: (file.stat().st_mtime_ns, file))]


def _show(file: Path) -> int:
    try:
        data = json.loads(file.read_bytes())
        if data["format"] != FORMAT:
            return _complain(file, f"has format {data['format']}; this release reads format {FORMAT}")
        summary = read_summary(data)
        state = "" if data["final"] else " (still running, or killed)"
        text = "\n\n".join([f"== {file.parent}{state}", *map(str, summary.open_findings), str(summary)])
    except (OSError, ValueError) as error:
        return _complain(file, f"cannot be read: {error}")
    except (KeyError, TypeError, AttributeError):
        return _complain(file, "is not a report of GradGuard")
    print(printable(text), end="\n\n")
    return OPEN_ERROR if summary.errors else CLEAN


def _complain(path: Path, text: str) -> int:
    print(printable(f"{path} {text}"), file=sys.stderr)
    return NO_REPORT


if __name__ == "__main__":
    sys.exit(main())
