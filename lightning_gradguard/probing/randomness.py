"""Makes a forward repeatable without moving the user's random generators."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Unusual seeds: with the user's own, a random direction can equal the input and hide a mismatch.
_FORWARD_SEED = 0x5EED_F0A3
_DIRECTION_SEED = 0x0D1E_C710
_SEEDED = threading.RLock()
_PATIENCE_SECONDS = 1.0


def private_generator() -> torch.Generator:
    """A source of directions that is the same for every probe."""
    return torch.Generator().manual_seed(_DIRECTION_SEED)


def seeded_like(kind: type) -> Any:
    """A new generator of this class. A copy of the real one would differ each time that a thread has drawn from it."""
    if kind is torch.Generator:
        return torch.Generator().manual_seed(_FORWARD_SEED)
    return np.random.default_rng(_FORWARD_SEED) if kind is np.random.Generator else kind(_FORWARD_SEED)


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back afterwards."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():
            restore.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        for device in _other_accelerators():
            if (state := device_state(device)) is not None:
                restore.callback(set_device_state, device, state)
        yield


def device_state(device: torch.device) -> Tensor | None:
    """That of an accelerator's generator, if it has one."""
    read = None if device.type == "cpu" else getattr(getattr(torch, device.type, None), "get_rng_state", None)
    return None if read is None else read(device)


def set_device_state(device: torch.device, state: Tensor) -> None:
    if device.type != "cuda":
        getattr(torch, device.type).set_rng_state(state, device)
        return
    # `set_state` on the generator itself would make cuDNN draw a new dropout state for the user's RNNs.
    generator = torch.cuda.default_generators[device.index or 0]
    twin = generator.clone_state()
    twin.set_state(state)
    generator.graphsafe_set_state(twin)


def _other_accelerators() -> list[torch.device]:
    for kind in ("mps", "xpu", torch._C._get_privateuse1_backend_name()):
        backend = getattr(torch, kind, None)
        # Asking one that is not in use for its generator would start it.
        if backend is not None and getattr(backend, "is_initialized", backend.is_available)():
            return [torch.device(kind, index) for index in range(backend.device_count())]
    return []


@contextmanager
def seeded_globally() -> Iterator[None]:
    """Seed the CPU's global generators. Such blocks take turns, unless one waits for another."""
    with ExitStack() as stack:
        if _SEEDED.acquire(timeout=_PATIENCE_SECONDS):
            stack.callback(_SEEDED.release)
        random.seed(_FORWARD_SEED)
        np.random.seed(_FORWARD_SEED)
        torch.default_generator.manual_seed(_FORWARD_SEED)
        yield
