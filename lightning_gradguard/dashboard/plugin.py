"""The routes of the tab."""

from __future__ import annotations

import gzip
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin

from lightning_gradguard.dashboard.records import PLUGIN
from lightning_gradguard.dashboard.runs import Runs

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".json": "application/json"}


class Plugin(TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider
        self._files = {path: path.read_bytes() for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def is_active(self) -> bool:
        """TensorBoard activates the tab by itself once a run has data for it."""
        return False

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="GradGuard", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        files = {f"/static/{path.name}": partial(self._serve_file, path) for path in self._files}
        return {**files, "/state": self._serve_state}

    def _serve_file(self, path: Path, environ: Mapping[str, Any], start: Callable[..., Any]) -> list[bytes]:
        return _respond(start, "200 OK", path.suffix, self._files[path])

    def _serve_state(self, environ: Mapping[str, Any], start: Callable[..., Any]) -> list[bytes]:
        """All runs in short, and the contents of the one asked for, or of the newest if none was."""
        try:
            query = dict(parse_qsl(environ.get("QUERY_STRING", "")))
            runs = Runs(self._provider, environ)
            overview = runs.overview()
            names = [run["name"] for run in overview]
            name = query.get("run") or next(iter(names), None)
            contents = runs.describe(name, query.get("known", "")) if name is not None and name in names else {}
            state = {"runs": overview, "run": name, **contents}
        except Exception:
            logging.getLogger("tensorboard").exception("The GradGuard tab could not read the logs")
            return _respond(start, "500 Internal Server Error", ".json", b"{}")
        # The map of a large model has megabytes, and often goes through a tunnel.
        zipped = "gzip" in environ.get("HTTP_ACCEPT_ENCODING", "")
        return _respond(start, "200 OK", ".json", json.dumps(state).encode(), zipped)


def _respond(start: Callable[..., Any], status: str, suffix: str, body: bytes, zipped: bool = False) -> list[bytes]:
    body = gzip.compress(body, 1) if zipped else body
    headers = {
        "Content-Type": f"{_TYPES[suffix]}; charset=utf-8",
        "Content-Length": str(len(body)),
        **({"Content-Encoding": "gzip"} if zipped else {}),
        "Cache-Control": "no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    start(status, list(headers.items()))
    return [body]
