"""The rule for batches of one class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.batches import Batches
from lightning_gradguard.evidence.looks.labels import LabelField
from lightning_gradguard.evidence.looks.look import LossLooks
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.signals import Symptom, Undecided
from lightning_gradguard.source.calls import loader_line

_GROUP = 8
_FEWEST_GROUPS = 10
_MAX_CLASSES = 2000
_PURE, _ABOVE_CHANCE = 0.55, 0.4
_FEWEST_OTHERS = 2
# So many batches of one class among three or more are no chance either.
_ONE_CLASS = 60


@dataclass
class _Labels:
    """What groups of labels have shown. A group is the batches of a step, or as many as give eight labels."""

    counts: Counter[float] = field(default_factory=Counter)
    waiting: list[float] = field(default_factory=list)
    groups: int = 0
    agreement: float = 0.0

    def add(self, labels: list[float]) -> None:
        self.waiting += [label for label in labels if label >= 0]
        if (size := len(self.waiting)) >= _GROUP:
            counts, self.waiting = Counter(self.waiting), []
            self.counts.update({label: count / size for label, count in counts.items()})
            self.groups += 1
            self.agreement += sum(count * (count - 1) for count in counts.values()) / (size * (size - 1))

    @property
    def within(self) -> float:
        """How often two labels of a group are equal."""
        return self.agreement / self.groups

    @property
    def chance(self) -> float:
        return sum((count / self.groups) ** 2 for count in self.counts.values())


class SortedData(Rule):
    """Two samples of a batch have the same class far more often than the classes' shares allow.

    The labels are the batch's tensor that the loss takes as its targets. Rare positives, and samplers that draw a few
    samples of each of several classes, are not reported.

    - **Usual causes:** data that is stored class by class, without `shuffle=True` or behind a small shuffle buffer.
    - **Fix:** shuffle the whole set; for a stream, its shards too.
    - **Ignore it** if the classes are meant to come one after the other.

    ```python
    class Broken(Base):
        def train_dataloader(self):
            x, y = super().train_dataloader().dataset[:960]
            return DataLoader(TensorDataset(x[y.argsort()], y.sort().values), batch_size=32)  # blamed


    class Repaired(Broken):
        def train_dataloader(self):
            return DataLoader(super().train_dataloader().dataset, batch_size=32, shuffle=True)
    ```
    """

    code = "sorted-data"
    needs = (Batches, LossLooks, Model)
    columns: dict[int, _Labels] = unsaved(dict)
    # In how many of the looks each tensor of the batch held the targets.
    fields: Counter[LabelField] = unsaved(Counter)
    looks: int = unsaved(int)
    unseen: str = unsaved(str)

    def judge(self, batches: Batches, looks: LossLooks, model: Model) -> Iterator[Verdict]:
        for look in looks.fresh:
            self.unseen = look.unseen
            self.fields.update(set(look.of(LabelField)))
            self.looks += not look.unseen
        for _, of_step in groupby((each for each in batches.fresh if not each.same_rows), key=lambda each: each.step):
            joined: dict[int, list[float]] = {}
            for place, labels in (pair for each in of_step for pair in each.labels.items()):
                joined.setdefault(place, []).extend(labels.tolist())
            for place, values in joined.items():
                if len((column := self.columns.setdefault(place, _Labels())).counts) < _MAX_CLASSES:
                    column.add(values)
        if not self.looks and self.unseen and self.columns:
            yield Undecided(self.unseen)
        for each, count in self.fields.most_common(1):
            if 2 * count > self.looks and each.place in self.columns:
                yield from filter(None, [self._symptom(self.columns[each.place], each.classes, batches, model)])

    def _symptom(self, labels: _Labels, classes: int, batches: Batches, model: Model) -> Symptom | None:
        if labels.groups < _FEWEST_GROUPS:
            return None
        within, chance, others = labels.within, labels.chance, labels.groups - max(labels.counts.values())
        if others >= _FEWEST_OTHERS and within >= _PURE and within - chance >= _ABOVE_CHANCE * (1 - chance):
            note = (
                f"two samples of a batch share their class {within:.0%} of the time; shuffled, it would be {chance:.0%}"
            )
        elif len(labels.counts) == 1 and classes > 2 and labels.groups >= _ONE_CLASS and not batches.loader.shuffles:
            note = f"of {classes} classes, only one has come so far"
        else:
            return None
        loader = batches.loader
        hint = "pass `shuffle=True` to the training `DataLoader`"
        if loader.streams:
            hint = f"shuffle the source of `{loader.dataset.__name__}`; a buffer must hold many classes at once"
        elif loader.shuffles or loader.repeats_on_purpose:
            hint = "mix the classes in each batch: the sampler, or the data set's items, keep them apart"
        return self.warning(
            "the training batches are sorted by class",
            notes=[note, "the model leans towards whichever class came last"],
            hint=hint,
            location=loader_line([model.training, *model.data_classes]),
            label="this probably makes the batches",
        )
