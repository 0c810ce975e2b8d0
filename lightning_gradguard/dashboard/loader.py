"""The entry point. An error while loading a plugin would end TensorBoard, so this file imports next to nothing."""

from __future__ import annotations

import logging
from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class Loader(TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        try:
            from lightning_gradguard.dashboard.plugin import Plugin

            return Plugin(context)
        except Exception:
            logging.getLogger("tensorboard").exception("The GradGuard tab could not be loaded")
            return None
