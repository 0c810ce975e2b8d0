"""A fault that begins late, between two windows, is found like an early one."""

import pytest
import torch
from kit import Classifier, alerts, events, fit, marked_line, only, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gradguard import GradCheck, GradGuard, GradientHistograms

LATE = 213


class LateNaN(Classifier):
    def forward(self, x):
        return self.head((self.encoder(x) + (2 if self.global_step < LATE else -2)).log())  # here


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_is_named(scaled):
    guard = GradGuard()
    fit(LateNaN(), guard, steps=LATE + 40, **(with_scaler(init_scale=8.0) if scaled else {}))
    finding = only(alerts(guard))
    assert (finding.code, finding.location.line) == ("non-finite", marked_line(LateNaN))
    assert LATE <= finding.step <= LATE + (15 if scaled else 0)


class BriefExplosion(Classifier):
    def loss(self, batch):
        return super().loss(batch) * (1e9 if LATE <= self.global_step < LATE + 5 else 1)


def test_an_explosion_between_two_windows_is_seen():
    guard = GradGuard()
    fit(BriefExplosion(), guard, steps=LATE + 20)
    assert only(alerts(guard)).code == "exploding-gradient"


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


class LateFunction(Classifier):
    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden if self.global_step < LATE else Doubling.apply(hidden))


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return factor * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


class LateMistake(Classifier):
    """Its graph never changes, so only a round can see it."""

    def forward(self, x):
        return self.head(Scaling.apply(self.encoder(x), 2 if self.global_step < LATE else 3))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_rounds_and_histograms_keep_their_times(accumulate):
    logger = TensorBoardLogger("logs")
    guard = GradGuard(gradcheck=GradCheck(every_n_steps=115), histograms=GradientHistograms(every_n_steps=111))
    fit(LateMistake(), guard, steps=240 * accumulate, logger=logger, accumulate_grad_batches=accumulate)
    finding = only(alerts(guard))
    assert finding.code == "wrong-gradient"
    assert 230 <= finding.step <= 232
    written = events(logger.log_dir).Histograms("gradguard/gradients/head.weight")
    assert [event.step for event in written] == [0, 10, 20, 40, 80, 111, 222]


def test_a_new_function_does_not_wait_for_a_round():
    guard = GradGuard()
    fit(LateFunction(), guard, steps=LATE + 5)
    assert only(alerts(guard)).step == LATE + 1
