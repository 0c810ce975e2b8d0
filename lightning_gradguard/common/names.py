"""Dotted names of modules and parameters, as the user knows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_MAX_LISTED = 4


def clean(name: str) -> str:
    """Remove the parts that compilation, sharding and checkpointing add."""
    if not name.startswith("_") and "._" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> Iterator[str]:
    """``a``, ``a.b``, ``a.b.c`` for ``a.b.c``."""
    parts = name.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def owners(name: str) -> list[tuple[str, str]]:
    """Each module around a name, from the root inwards, with the rest of the name."""
    parts = name.split(".")
    return [(".".join(parts[:length]), ".".join(parts[length:])) for length in range(len(parts))]


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")


def covers(pattern: str, name: str) -> bool:
    """Whether a glob matches the name, or a module that contains it."""
    return any(ancestor == pattern or fnmatchcase(ancestor, pattern) for ancestor in lineage(name))


def outermost(subjects: Iterable[str], among: Iterable[str]) -> list[str]:
    """Replace parameters by the largest modules that hold no other parameter of ``among``."""
    chosen = dict.fromkeys(subjects)
    if not chosen:
        return []
    shared = {ancestor for name in among if name not in chosen for ancestor in lineage(name)}
    return list(dict.fromkeys(next((a for a in lineage(name) if a not in shared), name) for name in chosen))


def class_names(value: object) -> list[str]:
    """Its class and all bases. ``lightning`` and ``pytorch_lightning`` have different classes of the same names."""
    return [kind.__name__ for kind in type(value).__mro__]


def listing(names: Sequence[str]) -> str:
    """Names in backticks, for a sentence; a long list is cut short."""
    quoted = [f"`{name}`" for name in names]
    if len(quoted) > _MAX_LISTED:
        quoted[_MAX_LISTED - 1 :] = [f"{len(quoted) - _MAX_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def describe(subjects: Sequence[str], parameters: Sequence[str]) -> str:
    """Name subjects in a message, grouping parameters by module: "12 parameters of `encoders`"."""
    if len(subjects) < 2 or not set(subjects) <= set(parameters):
        return listing(subjects)
    groups = outermost(subjects, parameters)
    if len(subjects) == len(parameters) and len(groups) > 1:
        return f"all {len(subjects)} parameters"
    if len(groups) == len(subjects):
        leaf, count = Counter(name.rpartition(".")[2] for name in subjects).most_common(1)[0]
        return f"{count} `{leaf}` parameters" if count == len(subjects) > _MAX_LISTED else listing(subjects)
    return f"{len(subjects)} parameters of {listing(groups)}"
