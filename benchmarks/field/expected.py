"""Warnings about healthy models that are true, each with the reason that the model's source gives. Model-labelled."""

from fnmatch import fnmatch
from typing import NamedTuple

from lightning_gradguard import Finding


class Truth(NamedTuple):
    code: str
    subjects: str
    reason: str

    def concerns(self, finding: Finding) -> bool:
        return finding.code == self.code and any(fnmatch(subject, self.subjects) for subject in finding.subjects)


EXPECTED: dict[str, list[Truth]] = {}


def is_expected(model: str, finding: Finding) -> bool:
    """An error never is, and a warning only if each of its subjects is accounted for."""
    globs = [truth.subjects for truth in EXPECTED.get(model, []) if truth.code == finding.code]
    covered = all(any(fnmatch(subject, glob) for glob in globs) for subject in finding.subjects or [""])
    return finding.severity == "warning" and covered
