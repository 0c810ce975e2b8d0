"""Accelerators. Each test that names one skips without it."""

import lightning as L
import pytest
import torch
from kit import ENCODER, Classifier, alerts, fingerprint, fit, marked_line, only
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_gradguard import GradCheck, GradGuard, probe

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
ACCELERATORS = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


class Dropping(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.append(nn.Dropout(0.3))


class Cut(Dropping):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here


class NaNAtStep5(Dropping):
    def forward(self, x):
        return self.head((self.encoder(x) + (-9 if self.global_step == 5 else 9)).sqrt())  # here


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("kind", [Dropping, NaNAtStep5])
def test_probes_and_replays_leave_cuda_training_and_its_generator_alone(kind, precision):
    def train(*callbacks):
        L.seed_everything(0, verbose=False)
        trainer = fit(kind(), *callbacks, accelerator="cuda", precision=precision, logger=TensorBoardLogger("logs"))
        return fingerprint(trainer), torch.cuda.get_rng_state().tolist()

    guard = GradGuard(gradcheck=GradCheck(modules="encoder"))
    assert train(guard) == train()
    assert only(guard.probes).verdict == "passed"
    assert "check-failed" not in [finding.code for finding in guard.findings]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("kind", [Cut, NaNAtStep5])
def test_a_fault_gets_its_line(kind, accelerator):
    guard = GradGuard()
    fit(kind(), guard, accelerator=accelerator)
    finding = only(alerts(guard))
    assert finding.location.line == marked_line(kind)
    assert set(finding.subjects) >= set(ENCODER)


@needs_mps
def test_a_probe_moves_to_the_cpu_where_the_device_has_no_float64():
    layer = nn.Linear(4, 4).to("mps")
    assert probe(layer, torch.randn(3, 4, device="mps")).verdict == "passed"
    assert layer.weight.device.type == "mps"


def test_nothing_is_made_on_the_default_device():
    """A stand-in for a GPU: a tensor made without naming its device lands on another one than the model's."""

    class Elsewhere(L.Callback):
        def on_train_batch_start(self, *_):
            torch.set_default_device("meta")

    class Back(L.Callback):
        def on_train_batch_end(self, *_):
            torch.set_default_device(None)

    class Model(NaNAtStep5):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    guard = GradGuard()
    try:
        fit(Model(), Elsewhere(), guard, Back(), steps=12, logger=TensorBoardLogger("logs"))
    finally:
        torch.set_default_device(None)
    assert only(guard.findings).location.line == marked_line(NaNAtStep5)
    assert {result.verdict for result in guard.probes} == {"passed"}
