"""Every precision gives the norms, verdicts and lines of float32."""

import lightning as L
import pytest
import torch
from kit import ENCODER, Classifier, alerts, events, fingerprint, fit, marked_line, only, optimized_by, with_scaler
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gradguard import GradGuard

PRECISIONS = {
    "16-mixed": with_scaler,
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "bf16-true": lambda: {"precision": "bf16-true"},
    "64-true": lambda: {"precision": "64-true"},
}
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here


def first_readings(fused=False, **arguments):
    """The logged norms, and each histogram's extremes, at step 0."""
    L.seed_everything(0, verbose=False)
    logger = TensorBoardLogger("logs")
    fit(optimized_by(lambda p: torch.optim.Adam(p, fused=fused)), GradGuard(), steps=3, logger=logger, **arguments)
    log = events(logger.log_dir)
    values = {tag: log.Scalars(tag)[0].value for tag in log.Tags()["scalars"] if "grad_norm" in tag}
    return values | {tag: log.Histograms(tag)[0].histogram_value.max for tag in log.Tags()["histograms"]}


@each_precision
def test_logged_norms_and_histograms_equal_those_of_float32(precision):
    expected = first_readings()
    assert len(expected) == 9
    assert first_readings(**PRECISIONS[precision]()) == pytest.approx(expected, rel=0.03)


def test_they_are_unscaled_for_a_fused_optimizer_too():
    assert first_readings(fused=True, **with_scaler()) == pytest.approx(first_readings(), rel=0.03)


@each_precision
def test_healthy_training_is_silent_and_bit_identical(precision):
    def train(*callbacks):
        L.seed_everything(0, verbose=False)
        return fingerprint(fit(Classifier(), *callbacks, steps=120, **PRECISIONS[precision]()))

    guard = GradGuard()
    assert train(guard) == train()
    assert alerts(guard) == []
    assert {probe.verdict for probe in guard.probes} == {"passed"}


@each_precision
def test_a_cut_gets_its_line(precision):
    guard = GradGuard()
    fit(Cut(), guard, steps=10, **PRECISIONS[precision]())
    finding = only(alerts(guard))
    assert (finding.subjects, finding.location.line) == (ENCODER, marked_line(Cut))


def test_the_overflows_by_which_a_scaler_finds_its_scale_are_no_finding():
    guard = GradGuard(action="raise", action_on="warning")
    trainer = fit(Classifier(), guard, steps=120, **with_scaler(init_scale=2.0**40, growth_interval=5))
    assert trainer.precision_plugin.scaler.get_scale() < 2.0**30
    assert guard.findings == []
