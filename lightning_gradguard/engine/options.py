"""The settings of a run."""

from __future__ import annotations

from torchmetrics import Metric

from lightning_gradguard.common.records import record
from lightning_gradguard.engine.ignore import Entry
from lightning_gradguard.evidence.histograms import HistogramSettings
from lightning_gradguard.evidence.mixing import MixingSettings
from lightning_gradguard.evidence.probes import ProbeSettings


@record
class Options:
    """``GradGuard``'s arguments after validation. The defaults serve checks that run without one."""

    ignore: tuple[Entry, ...] = ()
    action: str = "warn"
    action_on: str = "error"
    every_n_steps: int = 1
    trace: bool = True
    replay: bool = True
    verbose: bool = True


@record
class Requests:
    """The checks' settings, as far as they decide what is read. Each is None unless a check gives it.

    Attributes:
        monitor: The logged name or metric to read beside the loss.
        skip_step: Whether an update that holds a NaN is always dropped, or only if the run then ends.
    """

    monitor: str | Metric | None = None
    skip_step: bool | None = None
    probes: ProbeSettings | None = None
    mixing: MixingSettings | None = None
    histograms: HistogramSettings | None = None
