"""How many samples a batch holds. Its first axis may be time, so its length alone does not say."""

from __future__ import annotations

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_gradguard.tracing.operations import tensors_of_batch


def sample_counts(data: object, loader: object) -> list[int]:
    """Each number that it may be. Empty if there may be only one sample."""
    tensors = [tensor for tensor in tensors_of_batch(data) if tensor.ndim]
    shapes = [(tensor.size(0),) if tensor.is_nested else tuple(tensor.shape[:2]) for tensor in tensors]
    declared = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    if not isinstance(declared, int) or not declared:
        counts = [size for size in (shapes[0] if shapes else ()) if all(size in shape for shape in shapes)]
    elif not any(declared in shape for shape in shapes):
        counts = []
    elif not _shuffles(loader) and len(set(shapes)) == 1:
        counts = list(shapes[0])  # consecutive rows may be the time steps of parallel streams
    else:
        counts = [declared]
    return list(dict.fromkeys(counts)) if min(counts, default=0) > 1 else []


def _shuffles(loader: object) -> bool:
    sampler = getattr(loader, "sampler", None)
    random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return random or getattr(sampler, "shuffle", False) is True
