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
from kit import (
    QUIET,
    Classifier,
    ForgottenEncoder,
    alerts,
    classification,
    events,
    fit,
    only,
    optimized_by,
    with_loss,
    with_scaler,
)
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import lightning_gradguard
from lightning_gradguard import GradGuard, GradientHistograms
from lightning_gradguard.dashboard import cells, history, records, series
from lightning_gradguard.dashboard.onsets import onset

GRADIENT, UPDATE = 0, 1


def train(model, steps, callback=None, **arguments):
    logger = TensorBoardLogger("logs", name="", version="run")
    return fit(model, callback or GradientHistograms(max_parameters=1), steps=steps, logger=logger, **arguments)


def latest(folder="logs/run"):
    run = events(folder)
    # Files of the same second are not always read in the order of their writing.
    last = {tag: max(run.Tensors(tag), key=lambda event: event.wall_time) for tag in run.Tags()["tensors"]}
    return {tag: event.tensor_proto.tensor_content for tag, event in last.items()}


def row(found, name, measure=GRADIENT):
    return found.cells[:, measure, found.names.index(name)]


def curve(found, name):
    """The first step and the mean of each point."""
    points = series.plain(found.curves[name])
    return [point["first"] for point in points], [point["mean"] for point in points]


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
    assert sum(tag.startswith(records.MAP_TAGS) for tag in stored) == 17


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
    assert curve(history.assemble(latest()), "loss")[0] == list(range(40))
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
        stamp = {"format": 1, "began": first, "revision": 1}
        stored[records.layout_tag(first)] = records.pack({**stamp, "first": first, "width": 1, "names": ["w"]})
        body = np.full(32, cells.NOT_FINITE if first == 160 else 100, np.uint8).tobytes()
        stored[records.page_tag(first, 0)] = records.pack({**stamp, "last": first + 15}, body)
    found = history.assemble(stored)
    assert (found.starts[0], found.last) == (0, 2559)
    assert 256 <= len(found.starts) <= history.MAX_COLUMNS
    assert found.starts[row(found, "w") == cells.NOT_FINITE].tolist() == [160, 168]


def test_a_long_runs_loss_keeps_its_mean_a_spike_and_a_nan():
    def loss(model, x, y):
        return model(x).sum() * 0 + {133: math.nan, 202: 1e6}.get(model.global_step, model.global_step)

    train(with_loss(loss), steps=300)
    points = series.plain(history.assemble(latest()).curves["loss"])
    assert [point["first"] for point in points] == list(range(0, 300, 2))
    assert (points[5]["mean"], points[101]["low"], points[101]["high"]) == (10.5, 203, 1e6)
    assert [(point["first"], point["mean"]) for point in points if point["notFinite"]] == [(132, 132)]


@pytest.mark.parametrize(
    ("rates", "expected"),
    [([0.1, 0.01], {"SGD": 0.1, "SGD group 1": 0.01}), ([0.2, 0.3, 0.1] * 3, {"highest": 0.3, "lowest": 0.1})],
)
def test_a_few_groups_get_a_curve_each_and_many_their_extremes(rates, expected):
    class Model(Classifier):
        def configure_optimizers(self):
            self.extra = nn.ParameterList(nn.Parameter(torch.ones(1)) for _ in rates)
            return torch.optim.SGD([{"params": [one], "lr": lr} for one, lr in zip(self.extra, rates, strict=True)])

    train(Model(), steps=12)
    found = history.assemble(latest())
    seen = {name: curve(found, name) for name in found.curves if name != "loss"}
    assert seen == {name: (list(range(12)), [rate] * 12) for name, rate in expected.items()}


def test_a_rate_that_is_a_tensor_has_points_only_where_it_was_read():
    def make_optimizer(parameters):
        optimizer = torch.optim.SGD(parameters, lr=torch.tensor(0.1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    train(optimized_by(make_optimizer), steps=30)
    steps, rates = curve(history.assemble(latest()), "SGD")
    assert 3 < len(steps) < 15
    assert rates == pytest.approx([0.1 * 0.9**step for step in steps], rel=1e-4)


def test_the_loss_goes_on_where_no_gradient_is_read_and_the_map_is_blank_there():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            loss = self.loss(batch)
            if batch_idx < 5:
                self.manual_backward(loss)
            return loss

    train(Model(), steps=25)
    found = history.assemble(latest())
    assert (found.last, curve(found, "loss")[0]) == (24, list(range(25)))
    assert found.starts[row(found, "head.bias") == cells.UNMEASURED].tolist() == [5]


def test_a_large_model_writes_narrow_pages_and_keeps_every_row():
    model = Classifier()
    model.unused = nn.ParameterList(nn.Parameter(torch.ones(1), requires_grad=at != 7) for at in range(5000))
    train(model, steps=8)
    stored = latest()
    assert max(len(records.unpack(stored[tag])[1]) for tag in stored if tag.count("/") == 4) < 33_000
    found = history.assemble(stored)
    states = [row(found, f"unused.{at}").tolist() for at in (6, 7, 8)]
    assert states == [[cells.NO_GRADIENT] * 8, [cells.FROZEN] * 8, [cells.NO_GRADIENT] * 8]


class RateZeroed(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = 0.01 * (self.global_step < 25)


class LossStuck(Classifier):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss if self.global_step < 25 else loss - loss.detach() + 1


@pytest.mark.parametrize("model", [RateZeroed, LossStuck])
def test_a_finding_begins_before_it_is_found(model):
    train(model(), 200, guard := GradGuard())
    finding = only(alerts(guard))
    assert onset(vars(finding)) == pytest.approx(25, abs=1), finding
    assert finding.step > 30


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
