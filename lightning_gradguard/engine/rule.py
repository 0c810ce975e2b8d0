"""What a rule is: it names its evidence, and yields what is true now."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field
from typing import Any, ClassVar

import numpy as np
from typing_extensions import dataclass_transform

from lightning_gradguard.evidence.traces import Suspicion
from lightning_gradguard.findings import Severity
from lightning_gradguard.signals import Recovery, Symptom, TooEarly, Unchanged, Undecided

Verdict = Symptom | Suspicion | Unchanged | Undecided | TooEarly | Recovery


def setting(default: Any = MISSING) -> Any:
    """A field that takes the value of the check's attribute of the same name, and is not saved."""
    return field(default=default, metadata={"setting": True})


def per_parameter(kind: type = float) -> Any:
    """An array with one element for each parameter, at first zero. The engine keeps it in step with the model."""
    return field(default_factory=lambda: np.zeros(0, dtype=kind), metadata={"per parameter": True})


def unsaved(factory: Callable[[], Any]) -> Any:
    """A field that a resumed run starts afresh, because it speaks of code that may have changed since."""
    return field(default_factory=factory, metadata={"unsaved": True})


@dataclass_transform(eq_default=False, kw_only_default=True)
class Rule:
    """A subclass is a dataclass. Its fields are all that it remembers, and they go into checkpoints.

    Its docstring explains its code, with a broken and a repaired example; docs/findings.md is made from those.

    Attributes:
        code: The code of its symptoms.
        needs: The class of each argument of ``judge``. With ``Record | None`` it is judged without that one too.
        every_window: Judge it also in a window in which no gradient was read.
        patience: How many batches of ``Gradients`` it must see before its silence means that all is well.
        batches: How many it has seen, the present ones included. The engine keeps this.
        reported: The subjects of its symptoms that stand, with ``""`` for one that has none; likewise.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    code: ClassVar[str]
    needs: ClassVar[Any]
    every_window: ClassVar[bool] = False
    patience: int = 1
    batches: int = 0
    reported: frozenset[str] = frozenset()

    judge: Callable[..., Iterable[Verdict] | None]
    """Yields a symptom for each fault that is there now. One that it stops yielding has resolved."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False, kw_only=True)

    def symptom(self, severity: Severity, message: str, subjects: Iterable[str] = (), **details: Any) -> Symptom:
        return Symptom(code=self.code, severity=severity, message=message, subjects=tuple(subjects), **details)

    def error(self, message: str, subjects: Iterable[str] = (), **details: Any) -> Symptom:
        return self.symptom("error", message, subjects, **details)

    def warning(self, message: str, subjects: Iterable[str] = (), **details: Any) -> Symptom:
        return self.symptom("warning", message, subjects, **details)

    def info(self, message: str, subjects: Iterable[str] = (), **details: Any) -> Symptom:
        return self.symptom("info", message, subjects, **details)
