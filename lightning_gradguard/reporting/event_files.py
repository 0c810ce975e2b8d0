"""Writes to TensorBoard. Each event has a cost of its own, so whatever belongs to one step shares one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING, DT_UINT8

from lightning_gradguard.dashboard import records
from lightning_gradguard.evidence.histograms import Histogram
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.reporting.curves import by_step
from lightning_gradguard.reporting.document import document
from lightning_gradguard.reporting.heat_map import HeatMap
from lightning_gradguard.reporting.loggers import AnyLogger, local_path
from lightning_gradguard.reporting.markdown import render
from lightning_gradguard.reporting.report import PREFIX, Report


class TensorBoard(AnyLogger):
    takes_histograms = True

    def __init__(self, logger: Any, position: Callable[[int], int]) -> None:
        super().__init__(logger, position)
        self._map = HeatMap()
        self._tab: dict[str, bytes] = {}

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, self._curves(values), {})

    def window(self, window: Window, values: Mapping[str, float]) -> None:
        *earlier, (last, points) = by_step(window, values).items()
        for step, ratios in earlier:
            self._write(step, self._curves(ratios), {}, flush=False)
        self._write(last, self._curves(points), self._map.add(window))

    def histograms(self, step: int, histograms: Sequence[Histogram]) -> None:
        summary = Summary()
        for one in histograms:
            counted = summary.value.add(tag=self._prefixed(f"{PREFIX}/gradients/{one.name}")).histo
            counted.min, counted.max, counted.num = one.minimum, one.maximum, sum(one.counts)
            counted.sum, counted.sum_squares = one.total, one.total_of_squares
            counted.bucket_limit.extend(one.edges)
            counted.bucket.extend(one.counts)
        self._write(step, summary, {})

    def publish(self, report: Report) -> None:
        # One tag holds the whole report, because TensorBoard keeps only a sample of a tag's steps.
        summary = Summary()
        text = summary.value.add(tag=self._prefixed(f"{PREFIX}/report/text_summary"))
        text.metadata.plugin_data.plugin_name = "text"
        text.tensor.dtype = DT_STRING
        text.tensor.tensor_shape.dim.add(size=1)
        text.tensor.string_val.append(render(report).encode(errors="backslashreplace"))
        self._write(report.step, summary, {records.REPORT_TAG: records.pack({"report": document(report)})})

    def _curves(self, values: Mapping[str, float]) -> Any:
        summary = Summary()
        for tag, scalar in values.items():
            summary.value.add(tag=self._prefixed(tag), simple_value=scalar)
        return summary

    def _write(self, step: int, summary: Any, tab_records: Mapping[str, bytes], flush: bool = True) -> None:
        """The tab's records keep their tags and the Trainer's steps, whatever prefix and axis the user has."""
        experiment, position = self._logger.experiment, self._position(step)
        self._tab.update(tab_records)
        try:
            if _close_if_deleted(experiment):
                tab_records = self._tab
            # A closed `SummaryWriter` opens a new file when it is next used, but has no public way to ask for that.
            writer = experiment._get_file_writer()
            if position == step:
                summary.MergeFrom(_tab_summary(tab_records))
            elif tab_records:
                writer.add_summary(_tab_summary(tab_records), step)
            writer.add_summary(summary, position)
            if flush:
                experiment.flush()
        except Exception:
            # The writer would raise our error again, inside Lightning. Without it, the next write opens a new one.
            experiment.file_writer = experiment.all_writers = None
            raise


def _close_if_deleted(experiment: Any) -> bool:
    """A write to an event file that is gone would end the writer's thread."""
    file = experiment.file_writer and local_path(experiment.file_writer.event_writer._file_name)
    if not file or file.exists():
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    experiment.close()
    return True


def _tab_summary(tab_records: Mapping[str, bytes]) -> Any:
    summary = Summary()
    for tag, record in tab_records.items():
        value = summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name, value.metadata.data_class = records.PLUGIN, DATA_CLASS_TENSOR
        value.tensor.dtype, value.tensor.tensor_content = DT_UINT8, record
        value.tensor.tensor_shape.dim.add(size=len(record))
    return summary
