"""Fingerprints of the batches that reach the model. No loader is iterated, and no batch is kept."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as loading

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.tracing.fits import is_plain
from lightning_gradguard.tracing.magnitudes import unobserved
from lightning_gradguard.tracing.operations import tensors_of_batch

_MAX_FIELDS = 8
MAX_LABELS = 256
_FEWEST_ROWS, _MAX_CLASSES = 4, 1000
_SUMMABLE = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
_USUAL_SAMPLERS = (loading.SequentialSampler, loading.RandomSampler, loading.DistributedSampler)


@record
class Loader:
    """What the training loader says of itself.

    Attributes:
        workers: How many processes load for this rank.
        dataset: The class of its data set.
        streams: That is an iterable one.
        shuffles: Its sampler does.
        repeats_on_purpose: It has a sampler of the user's own, or the loop is told to overfit.
    """

    workers: int = 0
    dataset: type = object
    streams: bool = False
    shuffles: bool = False
    repeats_on_purpose: bool = False


@record
class Fingerprint:
    """One batch.

    Attributes:
        index: Its place in the epoch.
        digest: Equal for equal batches; empty if it holds no more than a number for each sample.
        same_rows: It has several rows, all of them the same.
        labels: For each tensor that could hold labels, by its place in the batch: the first of them.
    """

    step: int
    index: int
    digest: bytes
    same_rows: bool
    labels: Mapping[int, Floats] = field(default_factory=dict)


@record
class Batches:
    """Those that were read in a window.

    Attributes:
        on_other_ranks: For each, how many other ranks had an equal one; empty if ranks are not meant to differ.
    """

    fresh: Sequence[Fingerprint]
    loader: Loader
    on_other_ranks: Sequence[int] = ()


class BatchReader:
    def __init__(self) -> None:
        self._unread: list[Pending[Fingerprint]] = []

    @property
    def pending(self) -> Sequence[Pending[Fingerprint]]:
        return self._unread

    def read(self, data: Any, step: int, index: int) -> None:
        with unobserved():
            fields = fields_of(data)
            labels = {at: found for at, each in fields.items() if (found := labels_in(each)) is not None}
            singles = [fields[at].numel() == len(fields[at]) for at in labels]
            summaries = [_summary(each.detach()) for each in fields.values() if each.numel() != len(each)]
            parts = [*summaries, *(each.to(torch.float32, copy=True) for each in labels.values())]
            self._unread.append(Pending(partial(_fingerprint, step, index, list(labels), singles), *parts))

    def take(self, loader: Loader) -> Batches:
        unread, self._unread = self._unread, []
        return Batches(results(unread), loader)


def fields_of(data: Any) -> dict[int, Tensor]:
    """The tensors of a batch that can be read, by their place."""
    return {
        at: each
        for at, each in enumerate(tensors_of_batch(data)[:_MAX_FIELDS])
        if each.dtype in _SUMMABLE and is_plain(each) and each.ndim
    }


def labels_in(tensor: Tensor) -> Tensor | None:
    """The first labels, if it could hold them: as one number for each sample, or as shares of the classes."""
    if tensor.numel() == len(tensor):
        return tensor.detach().reshape(-1)[:MAX_LABELS]
    shares = tensor.ndim == 2 and tensor.shape[1] <= _MAX_CLASSES and tensor.is_floating_point()
    return tensor.detach()[:MAX_LABELS].argmax(1) if shares else None


def describe_loader(loader: object, overfits: bool) -> Loader:
    if not isinstance(loader, loading.DataLoader):
        return Loader(repeats_on_purpose=overfits)
    streams, sampler = isinstance(loader.dataset, loading.IterableDataset), loader.sampler
    usual = streams or (
        type(sampler) in _USUAL_SAMPLERS and type(loader.batch_sampler) in (loading.BatchSampler, type(None))
    )
    shuffles = isinstance(sampler, loading.RandomSampler) or getattr(sampler, "shuffle", False) is True
    return Loader(loader.num_workers, type(loader.dataset), streams, shuffles, overfits or not usual)


def _summary(tensor: Tensor) -> Tensor:
    """Three flags, set if the first row varies, the rows' sums do, or sampled rows differ; then some of its numbers."""
    sums, first = tensor.sum(tuple(range(1, tensor.ndim)), dtype=torch.float32), tensor[0]
    middle, last, elements = len(tensor) // 2, len(tensor) - 1, first.flatten()
    # Rows with equal sums may still differ, as one-hot ones do.
    pairs = (elements, elements[0]), (sums, sums[0]), (tensor[middle :: max(last - middle, 1)], first)
    differ = torch.stack([(left != right).any() for left, right in pairs])
    if len(tensor) < _FEWEST_ROWS:  # so few may be equal by chance
        differ[2].fill_(True)
    return torch.cat([differ, sums[:MAX_LABELS], elements[:MAX_LABELS].float()])


def _fingerprint(step: int, index: int, places: Sequence[int], singles: Sequence[bool], *parts: Floats) -> Fingerprint:
    summaries, labels = parts[: len(parts) - len(places)], parts[len(parts) - len(places) :]
    varied = [summary for summary in summaries if summary[0] or summary[1]]
    digest = hashlib.blake2b(b"".join(part.tobytes() for part in parts), digest_size=8).digest() if varied else b""
    same_rows = bool(varied) and not any(summary[1] or summary[2] for summary in varied)
    # One number that differs is the target; a second is an input.
    differing = (len(set(each.tolist())) > 1 for each, single in zip(labels, singles, strict=True) if single)
    same_rows = same_rows and sum(differing) < 2
    return Fingerprint(step, index, digest, same_rows, dict(zip(places, labels, strict=True)))
