"""The rule for a NaN that stays in the buffers."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.non_finite import SpoiledBuffers


class NonFiniteBuffers(Rule):
    """A NaN that stays in running statistics after a skipped batch is a warning."""

    code = "non-finite"
    needs = SpoiledBuffers

    def judge(self, buffers: SpoiledBuffers) -> Iterator[Verdict]:
        if buffers.names:
            yield self.warning(
                "a NaN from a skipped batch has stayed in {subjects}",
                buffers.names,
                notes=["training does not use running statistics, but evaluation and the checkpoint do"],
                hint="leave such batches out before the forward pass, or use `NonFinite(skip_step=True)`",
                cause="buffers",
            )
