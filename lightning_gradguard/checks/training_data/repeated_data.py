"""The rule for batches and rows that come more than once."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from lightning_gradguard.checks.lines import Place
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.batches import Batches, Fingerprint, Loader
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.signals import Undecided
from lightning_gradguard.source.calls import generator_line, loader_line, statements_in
from lightning_gradguard.source.search import methods_of

_FEWEST = 4
_REMEMBERED = 40
_MOST = 0.8
_ONLY_TELLS = re.compile(r"print\(|\.(log|info|debug|warning)\(")
_RANK = re.compile(r"(global|local|get)_rank\b(?!(\(\))? [=!]= 0)")
_GIVES = re.compile(r"^(return|yield) ")


@dataclass
class _Share:
    """Of the latest cases, in how many something held."""

    cases: deque[bool] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))

    def __bool__(self) -> bool:
        return len(self.cases) >= _FEWEST and sum(self.cases) >= _MOST * len(self.cases)


class RepeatedData(Rule):
    """The loader's workers deliver the same batches, or the ranks do, or the rows of a batch are all the same.

    One batch that is all the data, `overfit_batches` and a sampler of your own are not reported.

    - **Usual causes:** a random generator that each worker gets a copy of; a stream that is not split among workers and
      ranks; a `__getitem__` that ignores its index, or fills one array again and again.
    - **Fix:** seed from `torch.utils.data.get_worker_info()` and the rank, or split the stream by them.
    - **Ignore it** if each sample is meant to be used several times at once.

    ```python
    class Repeating(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index // 32)  # blamed


    class Broken(Base):
        def train_dataloader(self):
            return DataLoader(Repeating(*Base.train_dataloader(self).dataset.tensors), batch_size=32)


    class Repaired(Base):
        pass
    ```
    """

    code = "repeated-data"
    needs = (Batches, Model)
    last: Fingerprint | None = unsaved(lambda: None)
    distinct: set[bytes] = unsaved(set)
    workers: _Share = unsaved(_Share)
    ranks: _Share = unsaved(_Share)
    rows: _Share = unsaved(_Share)

    def judge(self, batches: Batches, model: Model) -> Iterator[Verdict]:
        loader = batches.loader
        for each, others in zip_longest(batches.fresh, batches.on_other_ranks):
            last, self.last = self.last, each
            if not each.digest:
                continue
            if len(self.distinct) < _FEWEST:
                self.distinct.add(each.digest)
            self.rows.cases.append(each.same_rows)
            if others is not None:
                self.ranks.cases.append(others > 0)
            # Workers take turns, so each but the first of a round would repeat the one before it.
            if last is not None and loader.workers > 1 and each.index == last.index + 1 and each.index % loader.workers:
                self.workers.cases.append(each.digest == last.digest)
        varies = len(self.distinct) >= _FEWEST
        # One sample over and over, in one of torch's own data sets, is what the data is.
        if self.rows and (varies or any(methods_of(loader.dataset))) and not loader.repeats_on_purpose:
            yield self.warning(
                "all the rows of each batch are the same",
                cause="rows",
                notes=["a batch teaches as much as one sample"],
                hint="check that the data set uses its index, and returns a new array each time; then the `collate_fn`",
                **_source(loader, model, "__iter__" if loader.streams else "__getitem__", "this gives the rows"),
            )
        if self.workers and varies and not loader.repeats_on_purpose:
            split = "split the stream by `get_worker_info()`"
            yield self.warning(
                f"the {loader.workers} workers of the loader deliver the same batches",
                cause="workers",
                notes=[
                    f"each batch comes {loader.workers} times in a row; each worker has its own copy of the data set"
                ],
                hint=split
                if loader.streams
                else "draw from torch's global generator, or seed yours in `worker_init_fn`",
                **_random_source(loader, model, "each worker"),
            )
        if self.ranks and varies and not model.overfits and _uses_rank(model):
            yield Undecided("the ranks get the same batches, and the model's code may treat them by its rank")
        elif self.ranks and varies and not model.overfits:
            yield self.warning(
                "the ranks train on the same batches",
                cause="ranks",
                notes=[f"{model.world_size} ranks do the work of one"],
                hint="split the stream by `self.global_rank`, or add that to the seed"
                if loader.streams or not loader.repeats_on_purpose
                else "make the sampler take only this rank's share",
                **_random_source(loader, model, "each rank"),
            )


def _uses_rank(model: Model) -> bool:
    """Whether the step may take its own share of the batch, or draw its own noise."""
    lines = statements_in(model.classes[""], _RANK)
    used = (each for each in lines if not _ONLY_TELLS.search(each.source))
    return any(not each.function.endswith("dataloader") for each in used)


def _random_source(loader: Loader, model: Model, who: str) -> Place:
    if location := generator_line(loader.dataset):
        return {"location": location, "label": f"{who} probably has this generator in the same state"}
    return _source(loader, model, "__iter__" if loader.streams else "", f"this gives {who} all the data")


def _source(loader: Loader, model: Model, method: str, label: str) -> Place:
    for location in statements_in(loader.dataset, _GIVES) if method else ():
        if location.function.endswith(method):
            return {"location": location, "label": label}
    return {
        "location": loader_line([model.training, *model.data_classes]),
        "label": "this probably makes the batches",
    }
