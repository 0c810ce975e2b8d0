import functools
import gc

import forks
import lightning as L
import pytest
import torch
from lightning.fabric.utilities import registry

torch.set_num_threads(1)
# Or each Trainer would read the metadata of every installed package.
registry.entry_points = functools.cache(registry.entry_points)


def pytest_collection_finish():
    """Spare later collections of garbage the walk over all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def run_script():
    with forks.server() as run:
        yield run


@pytest.fixture(autouse=True)
def seeded_in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # seed_everything leaves these for child processes; registering them here undoes that after the test.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    L.seed_everything(0, verbose=False)


@pytest.fixture(autouse=True)
def skipped_without_torchscript(monkeypatch):
    """The newest torch can no longer script or trace."""
    for name in {"script", "trace"} - set(vars(torch.jit)):
        monkeypatch.setattr(torch.jit, name, lambda *_, **__: pytest.skip("TorchScript is gone"), raising=False)
