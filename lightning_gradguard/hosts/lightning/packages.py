"""Serves ``lightning.pytorch`` and ``pytorch_lightning``, and imports neither.

The one that is imported last takes over the other's messages and deprecation warnings, so that is left to the user.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

# Each with the name of its Fabric.
PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    class EitherCallback(Callback): ...

else:

    class _Root:
        """Python cannot change the bases of a class that derives from ``object`` directly."""

    class EitherCallback(_Root):
        """Derives from each package's ``Callback`` once it is imported, since Trainers and CLIs test for their own."""


def package_of(instance: object, kind: str) -> ModuleType | None:
    """The package of whose class of that name this is an instance."""
    for name in PACKAGES:
        if isinstance(instance, getattr(sys.modules.get(name), kind, ())):
            return sys.modules[name]
    return None


def fabric_module(trainer: object, name: str) -> ModuleType:
    package = package_of(trainer, "Trainer")
    assert package is not None
    return importlib.import_module(f"{PACKAGES[package.__name__]}.{name}")


def _derive_from_imported() -> None:
    for name in PACKAGES:
        base = getattr(sys.modules.get(f"{name}.callbacks.callback"), "Callback", None)
        if base is not None and base not in EitherCallback.__bases__:
            *others, root = EitherCallback.__bases__
            EitherCallback.__bases__ = (*others, base, root)


class _ImportWatcher:
    """Finds no module. Both packages go on importing after they have defined ``Callback``, and so pass by here."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(tuple(PACKAGES)):
            _derive_from_imported()


sys.meta_path.insert(0, _ImportWatcher())
_derive_from_imported()
