"""Chooses the writers for a Trainer's loggers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_gradguard.common.names import class_names
from lightning_gradguard.hosts.lightning.axis import Axis
from lightning_gradguard.hosts.lightning.packages import fabric_module
from lightning_gradguard.reporting.event_files import TensorBoard
from lightning_gradguard.reporting.loggers import AnyLogger, LoggerWriter, MLflow, MLflowArtifacts, Table
from lightning_gradguard.reporting.report import Writer
from lightning_gradguard.reporting.report_file import ReportFile
from lightning_gradguard.reporting.weights_and_biases import FindingsTable, WeightsAndBiases

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# For the curves, and for what is uploaded: each is switched off by its own failure alone.
_WRITERS: dict[str, tuple[type[AnyLogger], type[LoggerWriter] | None]] = {
    "TensorBoardLogger": (TensorBoard, None),
    "WandbLogger": (WeightsAndBiases, FindingsTable),
    "MLFlowLogger": (MLflow, MLflowArtifacts),
    "CSVLogger": (Table, None),
}


def writers_for(trainer: Trainer, axis: Axis) -> dict[str, Writer]:
    writers: dict[str, Writer] = {}
    with_curves: list[AnyLogger] = []
    for number, logger in enumerate(trainer.loggers, 1):
        curves, uploads = next((_WRITERS[name] for name in class_names(logger) if name in _WRITERS), (AnyLogger, None))
        name = type(logger).__name__
        name += f" {number}" * (f"logging to {name}" in writers)
        with_curves.append(curves(logger, axis.position))
        writers[f"logging to {name}"] = with_curves[-1]
        if uploads is not None:
            writers[f"uploading to {name}"] = uploads(logger, axis.position)
    if not writers:
        return {}
    file_system_of = fabric_module(trainer, "utilities.cloud_io").get_filesystem
    return {"report file": ReportFile(with_curves, file_system_of), **writers}
