"""The device that the tests of this folder train on: `cuda`, `mps`, or by default the stand-in."""

import os
import warnings
from contextlib import contextmanager

import kit
import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

KIND = os.environ.get("TEST_DEVICE", "standin")
if KIND == "standin":
    from devices import stand_in  # noqa: F401
DEVICE = torch.device(KIND, 0)

needs_cuda = pytest.mark.skipif(KIND != "cuda", reason="needs a CUDA device")
needs_stand_in = pytest.mark.skipif(KIND != "standin", reason="would spoil a real device, or needs its insides")


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_arguments():
    if KIND == "standin":
        return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, accelerator=_AnyDevice())}
    return {"accelerator": KIND}


def fit(module, *callbacks, **arguments):
    return kit.fit(module, *callbacks, **trainer_arguments(), **arguments)


def outcome(make, *callbacks, **arguments):
    """All that a run leaves behind, with the device's generator."""
    L.seed_everything(0, verbose=False)
    trainer = fit(make(), *callbacks, **arguments)
    return kit.fingerprint(trainer), getattr(torch, KIND).get_rng_state().tolist()


@contextmanager
def counting_waits():
    """Gives a function that says how often the host has waited for the device so far."""
    if KIND == "standin":
        yield lambda: torch.standin.waits
        return
    if KIND != "cuda":
        pytest.skip("this device does not tell of waits")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing CUDA operation" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")
