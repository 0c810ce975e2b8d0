import math

import numpy as np
import pytest
import torch
from kit import ENCODER, HEAD, Classifier, ManualClassifier, events, loader, only, optimized_by, watch, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_gradguard import GradientHistograms

PREFIX = "gradguard/gradients/"


def written(model, check=None, steps=1, **arguments):
    logger = TensorBoardLogger("logs")
    check = watch(check or GradientHistograms(), model, steps=steps, logger=logger, **arguments)
    assert [str(finding) for finding in check.findings if finding.code == "check-failed"] == []
    run = events(logger.log_dir)
    return {tag.removeprefix(PREFIX): run.Histograms(tag) for tag in run.Tags()["histograms"]}


class Given(Classifier):
    """The gradient of `given` is the tensor that it was built with."""

    def __init__(self, gradient):
        super().__init__()
        self.gradient = gradient
        self.given = nn.Parameter(torch.ones_like(gradient))

    def loss(self, batch):
        return super().loss(batch) + (self.given * self.gradient).real.sum()


def histogram_of(gradient, **arguments):
    histogram = only(written(Given(gradient), **arguments)["given"]).histogram_value
    assert np.isfinite(histogram.bucket_limit).all()
    assert (np.diff(histogram.bucket_limit) > 0).all()
    assert sum(histogram.bucket) == pytest.approx(histogram.num)
    return histogram


def test_every_parameter_is_written_often_at_first_and_then_at_the_interval():
    histograms = written(Classifier(), GradientHistograms(every_n_steps=50), steps=151)
    assert set(histograms) == {*ENCODER, *HEAD}
    assert [event.step for event in histograms["head.weight"]] == [0, 10, 20, 40, 50, 100, 150]


def test_steps_count_optimizer_steps_under_accumulation():
    histograms = written(Classifier(), steps=42, accumulate_grad_batches=2)
    assert [event.step for event in histograms["head.weight"]] == [0, 10, 20]


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
def test_the_values_are_the_gradients_unscaled_and_before_clipping(scaled):
    gradient = torch.randn(500)
    histogram = histogram_of(gradient, gradient_clip_val=1e-3, **(with_scaler(init_scale=256.0) if scaled else {}))
    assert (histogram.min, histogram.max, histogram.num) == (gradient.min().item(), gradient.max().item(), 500)
    assert histogram.sum == pytest.approx(gradient.double().sum().item())
    assert histogram.sum_squares == pytest.approx(gradient.double().square().sum().item())
    assert np.cumsum(histogram.bucket).tolist() == [(gradient <= edge).sum() for edge in histogram.bucket_limit]


def test_values_that_are_not_finite_are_left_out():
    histogram = histogram_of(torch.tensor([math.nan, math.inf, -math.inf, -2.0, 3.0]))
    assert (histogram.min, histogram.max, histogram.num) == (-2, 3, 2)


@pytest.mark.parametrize("gradient", [torch.full((4,), math.nan), torch.zeros(0)], ids=["all-nan", "empty"])
def test_a_gradient_without_a_finite_value_does_not_cost_the_others_theirs(gradient):
    assert set(written(Given(gradient))) == {*ENCODER, *HEAD}


@pytest.mark.parametrize("value", [0.0, 1e-9, 1e6, -1e25])
def test_bfloat16_keeps_its_range_and_its_counts(value):
    histogram = histogram_of(torch.full((1000,), value, dtype=torch.bfloat16))
    assert histogram.min == histogram.max == pytest.approx(value, rel=0.01, abs=0)
    assert histogram.num == 1000


def test_one_outlier_does_not_flatten_the_rest():
    gradient = torch.randn(100_000) * 1e-3
    gradient[12_345] = 50
    histogram = histogram_of(gradient)
    assert (histogram.max, histogram.num) == (50, pytest.approx(100_000))
    assert max(histogram.bucket) < 0.3 * histogram.num


def test_an_outlier_many_orders_above_the_rest_does_not_flatten_them_either():
    histogram = histogram_of(torch.cat([torch.randn(1000) * 1e-6, torch.tensor([1e6])]))
    assert histogram.max == 1e6
    assert max(histogram.bucket) < 0.3 * histogram.num


def test_a_complex_gradient_counts_both_parts():
    histogram = histogram_of(torch.tensor([1 + 5j]))
    assert (histogram.min, histogram.max, histogram.num) == (-5, 1, 2)


def test_a_sparse_gradient_counts_the_rows_that_it_has():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    model.encoder = nn.Embedding(1000, 16, sparse=True)
    tokens = torch.arange(16) % 4
    assert only(written(model, data=loader(tokens, tokens % 3))["encoder.weight"]).histogram_value.num == 4 * 16


def test_two_backward_passes_in_a_batch_write_each_parameter_once():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.encoder(batch[0]).sum())
            super().training_step(batch, batch_idx)

    assert {name: len(found) for name, found in written(Model()).items()} == dict.fromkeys([*ENCODER, *HEAD], 1)


def test_a_cap_on_parameters_is_kept_and_said():
    check = GradientHistograms(max_parameters=2)
    assert set(written(Classifier(), check, steps=12)) == {"encoder.0.weight", "head.bias"}
    assert (only(check.findings).code, only(check.findings).severity) == ("check-skipped", "info")
