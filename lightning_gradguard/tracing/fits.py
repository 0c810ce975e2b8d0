"""Compares a loss with what a constant prediction would score, on a sample and with no wait for the device."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from lightning_gradguard.common.devices import Pending, known
from lightning_gradguard.tracing.magnitudes import is_readable, positions, sample, unobserved, unravel
from lightning_gradguard.tracing.record import Fit

Result = TypeVar("Result")

CLASSIFICATION = frozenset({"cross_entropy", "nll_loss"})
BINARY = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
REGRESSION = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub"})
_ELEMENTS = 2**16
_ELEMENTS_OF_A_LAYER = 2**12
_SCORES_AT_ONCE = 2**20
# With fewer, the loss of a sample is too noisy to compare with chance.
_FEWEST_ROWS = 256
_COLUMNS = 256
_COUNTED_LABELS = 4096
_FEWEST_SAMPLES = 4
_SAMPLES_PER_CLASS = 8


def fit_of(name: str, prediction: Tensor, target: Tensor, options: Mapping[str, Any]) -> Pending[Fit | None]:
    with unobserved():
        if not (is_plain(prediction) and is_plain(target)) or target.numel() < _FEWEST_SAMPLES:
            return known(None)
        prediction, target = prediction.detach(), target.detach()
        if name in CLASSIFICATION:
            return _classification(name, prediction, target, options.get("ignore_index", -100))
        return _binary(name, prediction, target) if name in BINARY else _regression(prediction, target)


def error_and_chance(
    name: str, prediction: Tensor, target: Tensor, ignored: int
) -> Pending[tuple[float, float] | None]:
    """Two numbers of the fit. For class labels, the commonest targets, they take a fifth of its operations."""
    if name != "nll_loss" or prediction.ndim < 2 or not _FEWEST_SAMPLES <= target.numel() <= _COUNTED_LABELS:
        fit = fit_of(name, prediction, target, {"ignore_index": ignored})
        return fit.then(lambda fit: None if fit is None else (fit.error, fit.chance))
    with unobserved():
        errors = functional.nll_loss(prediction, target, ignore_index=ignored, reduction="none")
        return Pending(partial(_labelled, prediction.shape[1], ignored), errors, target.to(torch.int32, copy=True))


def _labelled(classes: int, ignored: int, errors: Any, labels: Any) -> tuple[float, float]:
    counts = Counter(labels.ravel().tolist())
    del counts[ignored]
    total = counts.total()
    entropy = -sum(count / total * math.log(count / total) for count in counts.values())
    error = float(errors.sum()) / total if total else math.nan
    return error, _chance_among(classes, total, entropy, len(counts))[0]


def spread_of(output: Tensor) -> Pending[float | None]:
    """How much the samples of a batch differ, relative to their size."""
    with unobserved():
        if not is_plain(output) or output.ndim < 2 or len(output) < _FEWEST_SAMPLES:
            return known(None)
        rows = sample(output.detach(), _ELEMENTS_OF_A_LAYER)
        numbers = rows.square().mean().sqrt(), _deviation(rows)
        return _later(lambda size, deviation: deviation / size if size > 0 else 0.0, *numbers)


def is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_quantized
    return dense and is_readable(tensor) and not tensor.is_complex() and tensor.numel() > 0


def _classification(name: str, scores: Tensor, labels: Tensor, ignored: int) -> Pending[Fit | None]:
    if scores.ndim < 2:
        return known(None)
    classes, soft, device = scores.shape[1], labels.is_floating_point(), scores.device
    scores, labels = scores.movedim(1, -1), labels.movedim(1, -1) if soft else labels
    shape, samples = scores.shape[:-1], scores.numel() // classes
    places = positions(min(samples, max(_ELEMENTS, 2 * _SAMPLES_PER_CLASS * classes)), samples, device)
    counts = torch.zeros(classes, dtype=torch.float32, device=device)
    counted = torch.ones_like(places, dtype=torch.bool)
    if not soft:
        drawn = labels[unravel(places, shape)].long()
        counted = drawn != ignored
        counts.index_add_(0, drawn.clamp(0, classes - 1), counted.float())
    if len(places) > (rows := max(_FEWEST_ROWS, _ELEMENTS // classes)):
        # Most labels may be ignored, so the rows are drawn from the others.
        ranks = counted.cumsum(0)
        chosen = torch.searchsorted(ranks, positions(rows, ranks[-1].clamp(min=1), device) + 1).clamp(
            max=len(ranks) - 1
        )
        places, counted = places[chosen], counted[chosen]
    # Results go into place: small tensors kept between the large ones would stop the allocator from reusing those.
    stride, at_once = classes // _COLUMNS | 1, max(1, _SCORES_AT_ONCE // classes)
    errors = torch.empty(len(places), dtype=torch.float32, device=device)
    gains, guesses = torch.empty_like(errors), torch.empty_like(errors)
    columns = errors.new_empty(len(places), len(range(0, classes, stride)))
    for start in range(0, len(places), at_once):
        part = slice(start, start + at_once)
        index = unravel(places[part], shape)
        some = scores[index].float()
        errors[part], gains[part], columns[part] = _errors(name, some, labels[index], stride)
        guesses[part] = some.argmax(1)
    return _later(
        partial(_classification_fit, classes),
        errors.where(counted, 0).sum() / counted.sum(),
        _deviation(columns),
        _significance(gains.where(counted, 0)),
        counts.sum(),
        torch.special.entr(counts / counts.sum()).sum(),
        (counts > 0).sum(),
        _only(guesses),
    )


def _classification_fit(
    classes: int,
    error: float,
    spread: float,
    agreement: float,
    total: float,
    entropy: float,
    present: float,
    only: float,
) -> Fit:
    chance, description = _chance_among(classes, total, entropy, present)
    return Fit(error, chance, description, spread, agreement, only_class=None if only < 0 else int(only))


def _chance_among(classes: int, total: float, entropy: float, present: float) -> tuple[float, str]:
    """The loss of the best constant guess, from ``total`` labels of ``present`` classes, and its description."""
    chance, description = math.log(classes), f"chance for {classes} classes (ln {classes} = {math.log(classes):.4g})"
    if total >= _SAMPLES_PER_CLASS * classes:
        # The entropy of a sample is too low by about this much.
        entropy += (present - 1) / (2 * total)
        if entropy < 0.9 * chance:
            chance, description = entropy, f"chance, the entropy of the labels (about {entropy:.2g})"
    return chance, description


def _only(guesses: Tensor) -> Tensor:
    """Their one value, or -1."""
    return guesses.max().float().where(guesses.max() == guesses.min(), -1)


def _errors(name: str, scores: Tensor, labels: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each row, how much lower that is than with the other rows' scores, and some of its scores."""
    logs = scores.log_softmax(1) if name == "cross_entropy" else scores
    soft = labels.is_floating_point()
    own, others = (
        (rows * labels if soft else rows.gather(1, labels.long().clamp(0, scores.shape[1] - 1)[:, None])).sum(1)
        for rows in (logs, logs.mean(0).expand_as(logs))
    )
    return -own, own - others, scores[:, ::stride]


def _binary(name: str, scores: Tensor, labels: Tensor) -> Pending[Fit]:
    scores, labels = sample(scores, _ELEMENTS), sample(labels, _ELEMENTS)
    logits = scores if name.endswith("logits") else scores.logit(eps=1e-7)
    share = labels.mean()
    return _later(
        _binary_fit,
        functional.binary_cross_entropy_with_logits(logits, labels),
        torch.special.entr(share) + torch.special.entr(1 - share),
        _deviation(logits),
        _agreement(logits, labels),
        _only((logits > 0).float()),
    )


def _binary_fit(error: float, chance: float, spread: float, agreement: float, only: float) -> Fit:
    description = (
        "chance (ln 2 = 0.6931)" if chance > 0.65 else f"chance, the entropy of the labels (about {chance:.2g})"
    )
    return Fit(error, chance, description, spread, agreement, only_class=None if only < 0 else int(only))


def _regression(prediction: Tensor, target: Tensor) -> Pending[Fit | None]:
    left, right = torch.broadcast_tensors(prediction, target)
    crossed = left.numel() > prediction.numel() == target.numel()
    left, right = sample(left, _ELEMENTS), sample(right, _ELEMENTS).to(left.device)
    return _later(
        partial(_regression_fit, f"{list(prediction.shape)} and {list(target.shape)}" if crossed else ""),
        (left - right).square().mean(),
        _deviation(sample(prediction, _ELEMENTS)),
        _deviation(sample(target, _ELEMENTS)).to(left.device),
        _agreement(left, right),
    )


def _regression_fit(broadcast: str, error: float, spread: float, deviation: float, agreement: float) -> Fit | None:
    if not deviation > 0:
        return None
    return Fit(
        error=error,
        chance=deviation**2,
        description=f"chance, the variance of the targets (about {deviation**2:.2g})",
        spread=spread / deviation,
        agreement=agreement,
        broadcast=broadcast,
    )


def _deviation(rows: Tensor) -> Tensor:
    rows = rows if len(rows) >= _FEWEST_SAMPLES else rows.flatten()
    return rows.var(dim=0).mean().sqrt() if len(rows) > 1 else rows.new_full((), math.nan)


def _agreement(prediction: Tensor, target: Tensor) -> Tensor:
    products = (prediction - prediction.mean(0)) * (target - target.mean(0))
    return _significance(products.sum(1))


def _significance(values: Tensor) -> Tensor:
    """How far their sum is above zero, in standard errors. Values that are zero do not count."""
    return (values.sum() / values.square().sum().sqrt()).nan_to_num(0.0, 0.0, 0.0)


def _later(finish: Callable[..., Result], *numbers: Tensor) -> Pending[Result]:
    return Pending(lambda read: finish(*read.tolist()), torch.stack([number.float() for number in numbers]))
