"""What a step asks of the device, counted with a dispatch mode and a function mode."""

from collections import Counter

import lightning as L
import pytest
import torch
from kit import Classifier, fit, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_gradguard import GradGuard

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__"}
PASSES = {"_foreach_norm", "norm", "linalg_vector_norm", "aminmax", "any", "isfinite"}


class Counting(TorchFunctionMode, L.Callback):
    """Counts each step's calls, from the start of one batch to the start of the next."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def on_train_batch_start(self, *_):
        self.steps.append(Counter())

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if self.steps and (name in READS or name in PASSES):
            self.steps[-1]["reads" if name in READS else "passes"] += 1
        return func(*args, **(kwargs or {}))


def extra_per_step(layers, guard, scaler=False):
    def count(*callbacks):
        L.seed_everything(0, verbose=False)
        model = Classifier()
        model.encoder.extend(nn.LayerNorm(16) for _ in range(layers))
        model.encoder.extend([nn.Linear(16, 16), nn.ReLU()])
        model.unused_bias = nn.Parameter(torch.zeros(1))
        model.head.register_forward_hook(lambda module, args, output: output + 0 * model.unused_bias)
        with Counting() as counting:
            arguments = with_scaler(init_scale=8.0) if scaler else {}
            fit(model, counting, *callbacks, steps=400, logger=TensorBoardLogger("logs"), **arguments)
        return counting.steps[200:399]

    pairs = zip(count(guard), count(), strict=True)
    return [(ours["reads"] - bare["reads"], ours["passes"] - bare["passes"]) for ours, bare in pairs]


@pytest.mark.parametrize(("layers", "scaler"), [(0, False), (12, False), (0, True)])
def test_an_ordinary_step_makes_one_pass_and_one_read(layers, scaler):
    extra = Counter(extra_per_step(layers, GradGuard(), scaler))
    assert extra[1, 1] >= 0.9 * extra.total()


def test_with_an_interval_the_other_steps_read_nothing():
    extra = extra_per_step(2, GradGuard(every_n_steps=50))
    assert [200 + index for index, counts in enumerate(extra) if counts != (0, 0)] == [200, 250, 300, 350]
