"""PyTorch Lightning callbacks that say why a model does not learn, and on which line."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check
    from lightning_gradguard.checks.batch_mixing import BatchMixing
    from lightning_gradguard.checks.constant_loss import ConstantLoss
    from lightning_gradguard.checks.evaluation import Evaluation
    from lightning_gradguard.checks.gradcheck import GradCheck
    from lightning_gradguard.checks.gradient_scale import GradientScale
    from lightning_gradguard.checks.histograms import GradientHistograms
    from lightning_gradguard.checks.initial_scale import InitialScale
    from lightning_gradguard.checks.learning_rate import LearningRate
    from lightning_gradguard.checks.loss_inputs import LossInputs
    from lightning_gradguard.checks.missing_gradients import MissingGradients
    from lightning_gradguard.checks.non_finite import NonFinite
    from lightning_gradguard.checks.stale_weights import StaleWeights
    from lightning_gradguard.checks.training_data import TrainingData
    from lightning_gradguard.checks.uncleared_gradients import UnclearedGradients
    from lightning_gradguard.checks.weight_integrity import WeightIntegrity
    from lightning_gradguard.evidence.window import Window
    from lightning_gradguard.findings import Finding, GradGuardError, Location, ProbeResult
    from lightning_gradguard.guard import GradGuard
    from lightning_gradguard.plain_loop import explain
    from lightning_gradguard.probing.api import probe
    from lightning_gradguard.signals import Recovery, Symptom

__all__ = [
    "BatchMixing",
    "Check",
    "ConstantLoss",
    "Evaluation",
    "Finding",
    "GradCheck",
    "GradGuard",
    "GradGuardError",
    "GradientHistograms",
    "GradientScale",
    "InitialScale",
    "LearningRate",
    "Location",
    "LossInputs",
    "MissingGradients",
    "NonFinite",
    "ProbeResult",
    "Recovery",
    "StaleWeights",
    "Symptom",
    "TrainingData",
    "UnclearedGradients",
    "WeightIntegrity",
    "Window",
    "explain",
    "probe",
]

# Imported on first use, so that reading a report needs neither torch nor Lightning.
_HOMES = {
    "BatchMixing": "checks.batch_mixing",
    "Check": "checks.base",
    "ConstantLoss": "checks.constant_loss",
    "Finding": "findings",
    "GradCheck": "checks.gradcheck",
    "GradGuard": "guard",
    "GradGuardError": "findings",
    "GradientHistograms": "checks.histograms",
    "InitialScale": "checks.initial_scale",
    "LearningRate": "checks.learning_rate",
    "LossInputs": "checks.loss_inputs",
    "WeightIntegrity": "checks.weight_integrity",
    "Evaluation": "checks.evaluation",
    "TrainingData": "checks.training_data",
    "Location": "findings",
    "MissingGradients": "checks.missing_gradients",
    "NonFinite": "checks.non_finite",
    "GradientScale": "checks.gradient_scale",
    "UnclearedGradients": "checks.uncleared_gradients",
    "ProbeResult": "findings",
    "Recovery": "signals",
    "StaleWeights": "checks.stale_weights",
    "Symptom": "signals",
    "Window": "evidence.window",
    "explain": "plain_loop",
    "probe": "probing.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
