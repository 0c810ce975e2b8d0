"""The ``ignore`` setting and ``# gradguard: ignore`` comments."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lightning_gradguard.common.names import covers
from lightning_gradguard.common.settings import SettingError, strings, suggestion
from lightning_gradguard.signals import Symptom

_LOOKS_LIKE_CODE = re.compile(r"[A-Za-z]+(-[A-Za-z]+)+")
_COMMENT = re.compile(r"#\s*gradguard:\s*ignore(?![\w-])(?:\s*\[(?P<codes>[^\]]*)\])?")


class Entry(NamedTuple):
    """One entry; an empty code or glob matches everything."""

    text: str
    code: str
    glob: str


def parse(ignore: str | Sequence[str], codes: Collection[str]) -> tuple[Entry, ...]:
    entries = []
    for text in strings("ignore", ignore):
        if "," in re.sub(r"\[.*?\]", "", text):
            raise SettingError(f"`ignore` takes a list, not entries joined by commas as in {text!r}")
        code, colon, glob = (part.strip() for part in text.partition(":"))
        if not colon and code not in codes and not _LOOKS_LIKE_CODE.fullmatch(code):
            code, glob = "", text
        elif code not in codes:
            raise SettingError(f"`ignore` names the unknown code `{code}`{suggestion(code, codes)}")
        elif colon and not glob:
            raise SettingError(f"`ignore` has nothing after the colon in {text!r}")
        entries.append(Entry(text, code, glob))
    return tuple(entries)


class IgnoreList:
    """Filters symptoms and remembers which entries did anything, and the codes of the alerts that it dropped."""

    def __init__(self, entries: Sequence[Entry] = ()) -> None:
        self._entries = entries
        self.used: set[str] = set()
        self.silenced: set[str] = set()

    def remaining_subjects(self, symptom: Symptom) -> list[str] | None:
        """The subjects that are not ignored, or None if the whole symptom is."""
        remaining = self._remaining(symptom)
        if remaining is None and symptom.severity != "info":
            self.silenced.add(symptom.code)
        return remaining

    def drops(self, code: str, subjects: Sequence[str]) -> bool:
        """Whether the entries drop a symptom of these subjects, wherever it points."""
        return self.remaining_subjects(Symptom(code=code, severity="error", message="", subjects=subjects)) is None

    def _remaining(self, symptom: Symptom) -> list[str] | None:
        for location in filter(None, (symptom.location, symptom.call, symptom.built)):
            comment = _COMMENT.search(location.source)
            if comment and (comment["codes"] is None or symptom.code in re.split(r"[\s,]+", comment["codes"])):
                return None
        subjects = list(symptom.subjects)
        ignored: set[str] = set()
        whole = False
        for entry in self._entries:
            if entry.code in ("", symptom.code):
                covered = [subject for subject in subjects if entry.glob and covers(entry.glob, subject)]
                ignored.update(covered)
                whole |= not entry.glob
                if covered or not entry.glob:
                    self.used.add(entry.text)
        remaining = [subject for subject in subjects if subject not in ignored]
        return None if whole or (subjects and not remaining) else remaining

    def drops_all(self, code: str) -> bool:
        return any(entry.code == code and not entry.glob for entry in self._entries)

    def remarks(self, names: Sequence[str], codes: Collection[str]) -> Iterator[str]:
        """A sentence for each entry that silenced nothing, given the names in the model and the codes."""
        for entry in self._entries:
            if entry.text in self.used:
                continue
            if entry.glob and not any(covers(entry.glob, name) for name in names):
                # `constant_loss` could be a module, so it was not refused; it is likelier to be a code.
                code = entry.text.replace("_", "-")
                nearest = suggestion(entry.glob, [code] if code in codes else names)
                yield f"`ignore` entry `{entry.text}` never matched{nearest}"
            else:
                yield f"`ignore` entry `{entry.text}` never matched a finding"
