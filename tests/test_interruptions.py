"""What a signal handler raises belongs to the user, even when it surfaces inside GradGuard."""

import faulthandler
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from kit import Classifier, fit
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import Logger

from lightning_gradguard import Check, GradCheck, GradGuard


def give_up(*_):
    raise TimeoutError("out of time")


class Deadline:
    def __call__(self, *_):
        raise TimeoutError("out of time")


@pytest.fixture(autouse=True, params=[give_up, partial(give_up, 1), Deadline(), torch.no_grad()(give_up)])
def handler(request):
    before = signal.signal(signal.SIGUSR2, request.param)
    yield
    signal.signal(signal.SIGUSR2, before)


class InCheck(Check):
    def examine(self, window):
        signal.raise_signal(signal.SIGUSR2)


class InLogger(Logger):
    name, version = "interrupted", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if "gradguard/total_grad_norm" in metrics:
            signal.raise_signal(signal.SIGUSR2)


class InProbe(torch.nn.Linear):
    def forward(self, x):
        if x.dtype == torch.float64:
            signal.raise_signal(signal.SIGUSR2)
        return super().forward(x)


class Fails(Check):
    @torch.no_grad()
    def examine(self, window):
        raise TimeoutError("its own")


def test_an_error_that_only_shares_a_decorator_with_a_handler_is_ours():
    guard = GradGuard(extra_checks=[Fails()])
    fit(Classifier(), guard, steps=3)
    assert [finding.code for finding in guard.findings] == ["check-failed"]


@pytest.mark.parametrize("place", ["check", "logger", "probe"])
def test_it_ends_the_run_and_is_no_finding(place):
    guard, model = GradGuard(extra_checks=[InCheck()] * (place == "check")), Classifier()
    if place == "probe":
        model.head = InProbe(model.head.in_features, model.head.out_features)
        guard = GradGuard(gradcheck=GradCheck(modules="head"))  # unnamed, the copy is stopped before the signal
    with pytest.raises(TimeoutError, match="out of time"):
        fit(model, guard, steps=8, logger=InLogger() if place == "logger" else False)
    assert not [finding for finding in guard.findings if finding.severity != "info"]


def test_a_native_handler_stays_in_place():
    signal.signal(signal.SIGUSR2, lambda *_: None)
    with open("dump", "w") as file:
        # Python reads other threads' frames without a lock, which can crash it.
        faulthandler.register(signal.SIGUSR2, file, all_threads=False, chain=True)
        try:
            # Lightning itself sets all handlers anew when `fit` ends.
            raises = LambdaCallback(on_train_end=lambda *_: signal.raise_signal(signal.SIGUSR2))
            fit(Classifier(), GradGuard(), raises, steps=3)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert "test_a_native_handler_stays_in_place" in Path("dump").read_text()
