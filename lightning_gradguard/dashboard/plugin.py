"""The routes of the tab."""

from __future__ import annotations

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
        """The list of runs, and the contents of the one asked for or else of the newest."""
        try:
            query = dict(parse_qsl(environ.get("QUERY_STRING", "")))
            runs = Runs(self._provider, environ)
            names = runs.names()
            name = query["run"] if query.get("run") in names else next(iter(names), None)
            state = {"runs": names, "run": name, **(runs.describe(name, query.get("known", "")) if name else {})}
        except Exception:
            logging.getLogger("tensorboard").exception("The GradGuard tab could not read the logs")
            return _respond(start, "500 Internal Server Error", ".json", b"{}")
        return _respond(start, "200 OK", ".json", json.dumps(state).encode())


def _respond(start: Callable[..., Any], status: str, suffix: str, body: bytes) -> list[bytes]:
    headers = {
        "Content-Type": f"{_TYPES[suffix]}; charset=utf-8",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    start(status, list(headers.items()))
    return [body]
