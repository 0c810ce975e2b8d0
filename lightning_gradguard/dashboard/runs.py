"""What the page is told about the runs, from TensorBoard's data provider."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter

from lightning_gradguard.dashboard import cells, history, records


class Runs:
    """Answers one request."""

    def __init__(self, provider: Any, environ: Mapping[str, Any]) -> None:
        self._provider = provider
        self._context = plugin_util.context(environ)
        self._scope = {"experiment_id": plugin_util.experiment_id(environ), "plugin_name": records.PLUGIN}

    def names(self) -> list[str]:
        """The runs that GradGuard wrote to, the newest first."""
        ours = self._provider.list_tensors(self._context, **self._scope)
        runs = self._provider.list_runs(self._context, experiment_id=self._scope["experiment_id"])
        runs = sorted(runs, key=lambda run: (run.start_time or 0, run.run_name), reverse=True)
        return [run.run_name for run in runs if ours.get(run.run_name)]

    def describe(self, name: str, known: str) -> dict[str, Any]:
        """One run's report and heat map, or only their ``revision`` if the page has that one already."""
        only = RunTagFilter(runs=[name])
        series = self._provider.read_tensors(self._context, **self._scope, downsample=1, run_tag_filter=only)
        latest = {tag: data[-1].numpy.tobytes() for tag, data in sorted(series.get(name, {}).items()) if data}
        revision = hashlib.sha256(b"".join(latest.values())).hexdigest()[:16]
        if revision == known:
            return {"revision": revision}
        answer: dict[str, Any] = {"revision": revision, "report": None, "map": None, "problems": []}
        for key, title, read in _PARTS:
            try:
                answer[key] = read(latest)
            except Exception as error:
                reason = str(error) if isinstance(error, records.UnknownFormat) else "its data is damaged"
                answer["problems"].append(f"The {title} cannot be shown: {reason}.")
        return answer


def _report(latest: Mapping[str, bytes]) -> Any:
    return records.unpack(latest[records.REPORT_TAG])[0]["report"] if records.REPORT_TAG in latest else None


def _map(latest: Mapping[str, bytes]) -> dict[str, Any] | None:
    found = history.assemble(latest)
    if found is None:
        return None
    grids = {name: base64.b64encode(found.cells[:, i].tobytes()).decode() for i, name in enumerate(cells.MEASURES)}
    edges = [*found.starts.tolist(), found.last + 1]
    return {"names": found.names, "group": cells.group_size(len(found.names)), "edges": edges, **grids}


_PARTS: list[tuple[str, str, Callable[[Mapping[str, bytes]], Any]]] = [
    ("report", "report", _report),
    ("map", "heat map", _map),
]
