"""Compares a loss with what a constant prediction would score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_gradguard.tracing.record import Fit

CLASSIFICATION = frozenset({"cross_entropy", "nll_loss"})
BINARY = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
REGRESSION = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub"})
_SAMPLED_COLUMNS = 256
_FEWEST_SAMPLES = 4
_SAMPLES_PER_CLASS = 8


def fit_of(name: str, prediction: Tensor, target: Tensor, options: Mapping[str, Any]) -> Fit | None:
    prediction, target = prediction.detach(), target.detach()
    if target.numel() < _FEWEST_SAMPLES or prediction.is_complex():
        return None
    with torch.autocast(prediction.device.type, enabled=False):
        if name in CLASSIFICATION:
            return _classification(name, prediction.float(), target, options.get("ignore_index", -100))
        if name in BINARY:
            return _binary(name, prediction.float(), target.float())
        return _regression(prediction.float(), target.float())


def spread_of(output: Tensor) -> float | None:
    """How much the samples of a batch differ, relative to their size."""
    if output.ndim < 2 or len(output) < _FEWEST_SAMPLES or output.is_complex():
        return None
    rows = output.detach().flatten(1)
    # An odd stride does not fall in step with the channels.
    rows = rows[:, :: rows.shape[1] // _SAMPLED_COLUMNS | 1].float()
    size = float(rows.square().mean().sqrt())
    return (
        float(torch.dist(rows, rows.mean(dim=0))) / math.sqrt(rows.numel() - rows.shape[1]) / size if size > 0 else 0.0
    )


def _classification(name: str, scores: Tensor, labels: Tensor, ignored: int) -> Fit | None:
    if scores.ndim < 2:
        return None
    classes = scores.shape[1]
    loss = functional.cross_entropy if name == "cross_entropy" else functional.nll_loss
    error = float(loss(scores, labels) if labels.is_floating_point() else loss(scores, labels, ignore_index=ignored))
    chance, description = math.log(classes), f"chance for {classes} classes (ln {classes} = {math.log(classes):.4g})"
    if not labels.is_floating_point():
        counts = torch.bincount(labels[labels != ignored].flatten()).float()
        total = float(counts.sum())
        if total >= _SAMPLES_PER_CLASS * classes:
            # The entropy of a sample is too low by about this much.
            entropy = float(torch.special.entr(counts / total).sum()) + (int((counts > 0).sum()) - 1) / (2 * total)
            if entropy < 0.9 * chance:
                chance, description = entropy, f"chance, the entropy of the labels (about {entropy:.2g})"
    return Fit(error, chance, description, _deviation(scores.movedim(1, -1).reshape(-1, classes)))


def _binary(name: str, scores: Tensor, labels: Tensor) -> Fit:
    logits = scores if name.endswith("logits") else scores.logit(eps=1e-7)
    share = labels.mean()
    chance = float(torch.special.entr(share) + torch.special.entr(1 - share))
    description = (
        "chance (ln 2 = 0.6931)" if chance > 0.65 else f"chance, the entropy of the labels (about {chance:.2g})"
    )
    error = float(functional.binary_cross_entropy_with_logits(logits, labels))
    return Fit(error, chance, description, _deviation(logits))


def _regression(prediction: Tensor, target: Tensor) -> Fit | None:
    difference = prediction - target
    variance = _deviation(target) ** 2
    if not variance > 0:
        return None
    crossed = difference.numel() > max(prediction.numel(), target.numel()) and prediction.numel() == target.numel()
    return Fit(
        error=float(difference.square().mean()),
        chance=variance,
        description=f"chance, the variance of the targets (about {variance:.2g})",
        spread=_deviation(prediction) / math.sqrt(variance),
        broadcast=f"{_shape(prediction.shape)} and {_shape(target.shape)}" if crossed else "",
    )


def _deviation(tensor: Tensor) -> float:
    rows = tensor if tensor.ndim and len(tensor) >= _FEWEST_SAMPLES else tensor.flatten()
    return float(rows.var(dim=0).mean().sqrt()) if len(rows) > 1 else math.nan


def _shape(shape: Sequence[int]) -> str:
    return str(list(shape))
