"""The base class that makes some rules a check, and a check a callback."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

from lightning_gradguard.engine.rule import Rule, Verdict, setting
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.hosts.lightning.callback import EngineCallback
from lightning_gradguard.signals import Recovery, Symptom, Unchanged


class Check(EngineCallback):
    """Base class of every check. It works alone in ``Trainer(callbacks=...)`` or in ``GradGuard(extra_checks=...)``.

    Give a subclass ``rules``, or override ``examine``. One that raises is switched off, and training goes on.

    Attributes:
        rules: Its classes of rules. Their interface is experimental: it may change between releases.
        codes: The codes of the symptoms that the check may report; by default those of its rules.

    Example::

        from lightning_gradguard import Check, Symptom

        class HugeGradients(Check):
            codes = ("huge-gradient",)

            def examine(self, window):
                names = window.parameters.select((window.norms > 1e3).any(axis=0))
                if names:
                    yield Symptom(code="huge-gradient", severity="warning", subjects=names,
                                  message="the gradient of {subjects} is above 1000")
    """

    rules: ClassVar[Sequence[type[Rule]]] = ()
    codes: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "rules" in vars(cls):
            cls.codes = tuple(dict.fromkeys([*cls.codes, *(rule.code for rule in cls.rules)]))

    def examine(self, window: Window) -> Iterable[Symptom | Recovery] | None:
        """Judge the steps since the last call. A symptom stands until a ``Recovery`` is yielded for it."""
        return ()

    def _checks(self) -> list[Check]:
        return [self]

    def _rules(self) -> Mapping[str, Rule]:
        name, rules = type(self).__name__, dict[str, Rule]()
        for kind in self.rules:
            names = [each.name for each in fields(kind) if "setting" in each.metadata]
            rules[f"{name}.{kind.__name__}"] = kind(**{key: getattr(self, key) for key in names if hasattr(self, key)})
        if type(self).examine is not Check.examine:
            rules[name] = _Examine(check=self)
        return rules

    def _requests(self) -> Mapping[str, Any]:
        return {}


class _Examine(Rule):
    needs = Window
    check: Check = setting()

    def judge(self, window: Window) -> Iterator[Verdict]:
        yield Unchanged()
        yield from self.check.examine(window) or ()


def rules_in(package: str) -> list[type[Rule]]:
    """The rules in the files of a check's folder, so that a new one needs no entry anywhere."""
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = [importlib.import_module(f"{package}.{file.name}") for file in files]
    classes = [kind for module in modules for kind in vars(module).values() if isinstance(kind, type)]
    rules = [kind for kind in classes if issubclass(kind, Rule) and "code" in vars(kind)]
    return list(dict.fromkeys(kind for kind in rules if kind.__module__.startswith(f"{package}.")))
