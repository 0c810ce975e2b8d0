"""A public class stays importable from the module that first defined it."""

from lightning_gradguard.evidence.window import Window

__all__ = ["Window"]
