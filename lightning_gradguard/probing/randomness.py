"""Makes a forward repeatable without moving the user's random generators."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

# Unusual seeds: with the user's own, a random direction can equal the input and hide a mismatch.
_FORWARD_SEED = 0x5EED_F0A3
_DIRECTION_SEED = 0x0D1E_C710


def private_generator() -> torch.Generator:
    """A source of directions that is the same for every probe."""
    return torch.Generator().manual_seed(_DIRECTION_SEED)


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back afterwards."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for generator in _cuda_generators():
            # Seeding or `set_state` would also make cuDNN draw a new dropout state for the user's RNNs.
            restore.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        yield


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """Seed the global generators, and put their states back afterwards."""
    with preserved_randomness():
        random.seed(_FORWARD_SEED)
        np.random.seed(_FORWARD_SEED)
        torch.default_generator.manual_seed(_FORWARD_SEED)
        for generator in _cuda_generators():
            generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(_FORWARD_SEED))
        yield


def _cuda_generators() -> tuple[torch.Generator, ...]:
    return tuple(torch.cuda.default_generators) if torch.cuda.is_initialized() else ()
