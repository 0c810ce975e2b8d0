"""What the page is told about the runs, from TensorBoard's data provider."""

from __future__ import annotations

import base64
import hashlib
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter

from lightning_gradguard.dashboard import cells, history, records, series
from lightning_gradguard.dashboard.onsets import onset
from lightning_gradguard.dashboard.overview import standing


class Runs:
    """Answers one request."""

    def __init__(self, provider: Any, environ: Mapping[str, Any]) -> None:
        self._provider = provider
        self._context = plugin_util.context(environ)
        self._scope = {"experiment_id": plugin_util.experiment_id(environ), "plugin_name": records.PLUGIN}

    def overview(self) -> list[dict[str, Any]]:
        """The runs that GradGuard wrote to, the newest first. Each has its last step, and the seconds since then."""
        ours = self._provider.list_tensors(self._context, **self._scope)
        runs = self._provider.list_runs(self._context, experiment_id=self._scope["experiment_id"])
        runs = sorted(runs, key=lambda run: (run.start_time or 0, run.run_name), reverse=True)
        reports = self._last_events(RunTagFilter(tags=[records.REPORT_TAG]))
        listed = []
        for name in (run.run_name for run in runs if ours.get(run.run_name)):
            report = reports.get(name, {}).get(records.REPORT_TAG)
            times = [(tag.max_wall_time or 0, tag.max_step or 0) for tag in ours[name].values()]
            written, step = max(times + ([(report.wall_time, report.step)] if report else []))
            summary = report and _standing(report.numpy.tobytes())
            listed.append({"name": name, "step": step, "age": time.time() - written, "standing": summary})
        return listed

    def describe(self, name: str, known: str) -> dict[str, Any]:
        """One run's report and heat map, or only their ``revision`` if the page has that one already."""
        events = self._last_events(RunTagFilter(runs=[name])).get(name, {})
        latest = {tag: event.numpy.tobytes() for tag, event in sorted(events.items())}
        revision = hashlib.sha256(b"".join(latest.values())).hexdigest()[:16]
        if revision == known:
            return {"revision": revision}
        answer: dict[str, Any] = {"revision": revision, "report": None, "standing": None, "map": None, "problems": []}
        for title, read in _PARTS:
            try:
                answer |= read(latest)
            except Exception as error:
                reason = str(error) if isinstance(error, records.UnknownFormat) else "its data is damaged"
                answer["problems"].append(f"The {title} cannot be shown: {reason}.")
        return answer

    def _last_events(self, only: Any) -> dict[str, dict[str, Any]]:
        found = self._provider.read_tensors(self._context, **self._scope, downsample=1, run_tag_filter=only)
        return {run: {tag: data[-1] for tag, data in tags.items() if data} for run, tags in found.items()}


@lru_cache(maxsize=1024)
def _standing(record: bytes) -> dict[str, Any] | None:
    try:
        return standing(_read_report(record))
    except Exception:  # `describe` says why, and the other runs are still listed
        return None


def _report(latest: Mapping[str, bytes]) -> dict[str, Any]:
    if records.REPORT_TAG not in latest:
        return {}
    report = _read_report(latest[records.REPORT_TAG])
    return {"report": report, "standing": standing(report)}


def _read_report(record: bytes) -> dict[str, Any]:
    """With each finding's onset, and without the checks that cannot apply."""
    report = records.unpack(record)[0]["report"]
    findings = [{**finding, "onset": onset(finding)} for finding in report["findings"]]
    checks = [each for each in report["checks"] if each.get("applies", True)]
    return {**report, "findings": findings, "checks": checks}


def _map(latest: Mapping[str, bytes]) -> dict[str, Any]:
    found = history.assemble(latest)
    if found is None:
        return {}
    grids = {name: base64.b64encode(found.cells[:, i].tobytes()).decode() for i, name in enumerate(cells.MEASURES)}
    curves = [{"name": name, "points": series.plain(points)} for name, points in found.curves.items()]
    losses, rates = ([curve for curve in curves if (curve["name"] == series.LOSS) == loss] for loss in (True, False))
    edges = [*found.starts.tolist(), found.last + 1]
    return {
        "map": {"names": found.names, "group": found.group, "edges": edges, "losses": losses, "rates": rates, **grids}
    }


_PARTS: list[tuple[str, Callable[[Mapping[str, bytes]], dict[str, Any]]]] = [("report", _report), ("heat map", _map)]
