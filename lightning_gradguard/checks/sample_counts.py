"""How many samples a batch holds. Its first axis may be time, so its length alone does not say."""

from __future__ import annotations

from lightning_gradguard.observe.observations import Batch
from lightning_gradguard.probing.copying import tensors_in


def sample_counts(batch: Batch) -> list[int]:
    """The loader's batch size if the data bear it out, or else each length that all tensors have in a leading axis."""
    shapes = [tensor.shape[:2] for tensor in tensors_in(batch.data) if tensor.ndim]
    loader = getattr(getattr(batch.run.module, "trainer", None), "train_dataloader", None)
    declared = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    if isinstance(declared, int) and declared > 0:
        # With a batch size of one, the next axis is as likely to hold patches or frames as samples.
        return [declared] if declared > 1 and any(declared in shape for shape in shapes) else []
    shared = [size for size in dict.fromkeys(shapes[0] if shapes else ()) if all(size in shape for shape in shapes)]
    return [] if min(shared, default=0) < 2 else shared
