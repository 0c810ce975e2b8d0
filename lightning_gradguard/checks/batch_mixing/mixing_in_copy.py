"""The rule for samples that meet when a copy of the model runs."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.checks.batch_mixing.wording import symptom_of
from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.mixing import MixingTrials
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.signals import TooEarly, Unchanged, Undecided


class MixingInCopy(Rule):
    """One sample's output changes with another sample's input. See [Probes](probes.md#batch-mixing).

    - **Usual causes:** `view` where `permute` is needed; a forgotten `batch_first=True`; a softmax over the batch.
    - **Fix:** correct the axis at the line that is named.
    - **Ignore it** where samples are meant to interact. Mixing by `repeat`, `cat` or broadcasting is taken to be meant.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(x).softmax(dim=0) * 16)  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head(self.encoder(x).softmax(dim=1) * 16)
    ```
    """

    code = "batch-mixing"
    needs = (MixingTrials | None, Graphs | None, Model)
    decided: bool = False
    obstacle: str = unsaved(str)
    graph_read: bool = unsaved(bool)

    def judge(self, trials: MixingTrials | None, graphs: Graphs | None, model: Model) -> Iterator[Verdict]:
        self.graph_read |= graphs is not None and any(graph.samples for graph in graphs.fresh)
        trials = trials or MixingTrials(obstacle=self.obstacle)
        self.decided |= bool(trials.judged) and not trials.obstacle
        self.obstacle = trials.obstacle
        yield from (symptom_of(leak, model.classes) for leak in trials.leaks if leak.kind != "deliberate")
        retried = [name for name in self.reported if any(names.is_within(name, module) for module in trials.judged)]
        yield Unchanged(list(self.reported.difference(retried)))
        # The graph shows nothing of what is done to the data alone, so it is no reason to pass.
        if not self.decided:
            reason = self.obstacle + "; the graph was read instead" * self.graph_read
            yield Undecided(reason) if self.obstacle else TooEarly(1, 2)
