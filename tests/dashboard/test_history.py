"""The heat map, from a real run's event files to what the page is given."""

import math
import os
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import lightning as L
import numpy as np
import pytest
import torch
from kit import QUIET, Classifier, ForgottenEncoder, classification, events, fit, optimized_by, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import lightning_gradguard
from lightning_gradguard import GradGuard, GradientHistograms
from lightning_gradguard.dashboard import cells, history, records

GRADIENT, UPDATE = 0, 1


def train(model, steps, callback=None, **arguments):
    logger = TensorBoardLogger("logs", name="", version="run")
    return fit(model, callback or GradientHistograms(max_parameters=1), steps=steps, logger=logger, **arguments)


def latest(folder="logs/run"):
    run = events(folder)
    return {tag: run.Tensors(tag)[-1].tensor_proto.tensor_content for tag in run.Tags()["tensors"]}


def row(found, name, measure=GRADIENT):
    return found.cells[:, measure, found.names.index(name) // cells.group_size(len(found.names))]


def size(codes):
    return 10 ** (cells.LOWEST_EXPONENT + (codes.astype(float) - cells.SMALLEST) / cells.CODES_PER_DECADE)


class Extra(Classifier):
    """Has a parameter whose gradient is `factor(step)` in every element, and that no optimizer holds."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.extra = factor, nn.Parameter(torch.ones(9))

    def loss(self, batch):
        self.extra.grad = None
        return super().loss(batch) + (self.extra * self.factor(self.global_step)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


def test_cells_hold_the_root_mean_square_and_tell_small_from_zero_and_nan():
    factors = [1e-30, 1e-12, 3e-4, 1.0, 1e12, 0.0, math.nan, math.inf]
    train(Extra(factors.__getitem__), steps=len(factors))
    codes = row(history.assemble(latest()), "extra")
    assert size(codes[1:4]) == pytest.approx(factors[1:4], rel=0.16, abs=0)
    assert [codes[0], *codes[4:]] == [cells.SMALLEST, cells.LARGEST, cells.ZERO, cells.NOT_FINITE, cells.NOT_FINITE]


def test_updates_show_the_ratio_and_weights_that_stand_still():
    class Model(Classifier):
        def loss(self, batch):
            return sum(parameter.square().sum() for parameter in self.parameters()) / 2

    train(optimized_by(lambda parameters: torch.optim.SGD(list(parameters)[2:], lr=0.01), Model), 20, GradGuard())
    found = history.assemble(latest())
    assert size(row(found, "head.weight", UPDATE)[3:]) == pytest.approx(0.01)
    assert set(row(found, "encoder.0.weight", UPDATE)[3:]) == {cells.ZERO}


def test_a_long_run_keeps_its_whole_history_and_a_single_nan_in_a_fixed_number_of_tags():
    train(Extra(lambda step: math.nan if step == 133 else 1e-6 if step < 300 else 1.0), steps=600)
    stored = latest()
    found = history.assemble(stored)
    assert (found.starts.tolist(), found.last) == (list(range(0, 600, 4)), 599)
    assert found.starts[row(found, "extra") == cells.NOT_FINITE].tolist() == [132]
    assert size(row(found, "extra")[[0, 74, 75, -1]]) == pytest.approx([1e-6, 1e-6, 1, 1])
    assert sum(tag.startswith(records.MAP_TAGS) for tag in stored) == records.PAGES + 1


def test_a_scalers_routine_overflow_is_not_shown_as_nan():
    train(Extra(lambda step: math.inf if step == 15 else 1.0), steps=20, **with_scaler(init_scale=4.0))
    assert size(row(history.assemble(latest()), "extra")) == pytest.approx(1)


def test_a_resumed_fit_continues_the_map_and_a_fresh_one_replaces_it():
    train(Extra(lambda step: 1.0), steps=30).save_checkpoint("at30.ckpt")
    train(Extra(lambda step: 1.0), steps=50)
    model = Extra(lambda step: 1e-3)
    logger = TensorBoardLogger("logs", name="", version="run")
    trainer = L.Trainer(**{**QUIET, "logger": logger}, max_steps=40, callbacks=[GradGuard()])
    trainer.fit(model, classification(), ckpt_path="at30.ckpt")
    assert size(row(history.assemble(latest()), "extra")) == pytest.approx([1.0] * 30 + [1e-3] * 10)
    train(ForgottenEncoder(), steps=5)
    found = history.assemble(latest())
    assert (found.last, len(found.starts), "extra" in found.names) == (4, 5, False)


def test_a_parameter_added_during_training_gets_a_row_and_the_others_keep_theirs():
    class Model(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 12:
                self.late = nn.Parameter(torch.ones(2))

    train(Model(), steps=30)
    found = history.assemble(latest())
    assert row(found, "late")[[0, -1]].tolist() == [cells.UNMEASURED, cells.NO_GRADIENT]
    assert (row(found, "head.weight") > cells.ZERO).tolist() == [True] * 30


def test_many_resumed_fits_give_a_bounded_map():
    stored = {}
    for first in range(0, 2560, 16):
        stamp = {"began": first, "revision": 1}
        stored[records.layout_tag(first)] = records.pack({**stamp, "first": first, "width": 1, "names": ["w"]})
        body = np.full(32, cells.NOT_FINITE if first == 160 else 100, np.uint8).tobytes()
        stored[records.page_tag(first, 0)] = records.pack({**stamp, "last": first + 15}, body)
    found = history.assemble(stored)
    assert (found.starts[0], found.last) == (0, 2559)
    assert 256 <= len(found.starts) <= history.MAX_COLUMNS
    assert found.starts[row(found, "w") == cells.NOT_FINITE].tolist() == [160, 168]


LOAD = """
import sys
from importlib.metadata import entry_points
from tensorboard.plugins.base_plugin import TBContext

(entry,) = entry_points(group="tensorboard_plugins", name="gradguard")
plugin = entry.load()().load(TBContext())
print(plugin and plugin.plugin_name, sorted({"torch", "lightning", "pytorch_lightning"} & set(sys.modules)))
"""


@pytest.mark.parametrize(("broken", "expected"), [(False, "gradguard []"), (True, "None []")])
def test_the_plugin_loads_without_torch_and_a_broken_one_only_stays_away(broken, expected):
    copy = copytree(Path(lightning_gradguard.__file__).parent, "copy/lightning_gradguard")
    if broken:
        Path(copy, "dashboard/runs.py").write_text("import something_missing")
    environment = {**os.environ, "PYTHONPATH": "copy"}
    assert subprocess.check_output([sys.executable, "-c", LOAD], text=True, env=environment).strip() == expected
