"""What only CUDA has: its precisions, cuDNN and CUDA graphs. `scripts/test-gpu` runs this."""

import subprocess
import sys
import textwrap

import pytest
import torch
from devices.hardware import DEVICE, fit, needs_cuda, outcome
from kit import Classifier, ManualClassifier, alerts, marked_line, only
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_gradguard import GradCheck, GradGuard, explain

pytestmark = needs_cuda
PRECISIONS = ["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]


class Dropping(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.append(nn.Dropout(0.3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


class Cut(Dropping):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here


class NaNFromStep5(Dropping):
    def forward(self, x):
        return self.head((self.encoder(x) + (-9 if self.global_step >= 5 else 9)).sqrt())  # here


class Recurrent(Classifier):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.encoder = kind(2, 16, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(x.view(-1, 4, 2))[0][:, -1])


def assert_silent_and_identical(make, guard=None, **arguments):
    guard = guard or GradGuard()
    assert outcome(make, guard, logger=TensorBoardLogger("logs"), **arguments) == outcome(make, **arguments)
    assert alerts(guard) == []
    return guard


@pytest.mark.parametrize("precision", PRECISIONS)
def test_healthy_training_is_silent_and_identical(precision):
    assert_silent_and_identical(Dropping, precision=precision, steps=120)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", [Cut, NaNFromStep5])
def test_a_fault_gets_its_line(kind, precision):
    fit(kind(), guard := GradGuard(), precision=precision)
    assert only(alerts(guard)).location.line == marked_line(kind)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("modules", [(), "encoder"])
def test_cudnns_recurrent_layers_keep_their_dropout(kind, modules):
    guard = assert_silent_and_identical(lambda: Recurrent(kind), GradGuard(gradcheck=GradCheck(modules=modules)))
    assert "failed" not in [result.verdict for result in guard.probes]


@pytest.mark.parametrize("again", ["replay", "explain"])
def test_running_a_step_again_does_not_reseed_that_dropout(again):
    def draws(*callbacks):
        seen = []

        class Spoilt(Classifier):
            def __init__(self):
                super().__init__()
                self.other = Recurrent().requires_grad_(False)

            def forward(self, x):
                return self.head((self.encoder(x) + (-9 if self.global_step == 3 else 9)).sqrt())

            def on_train_batch_end(self, _, batch, index):
                if callbacks and again == "explain":
                    explain(self.encoder, lambda: self.encoder(batch[0]).sum())
                seen.append(self.other(batch[0]).tolist())

        outcome(Spoilt, *callbacks, steps=8)
        return seen

    assert draws(GradGuard(replay=again == "replay")) == draws()


@pytest.mark.parametrize("base", [Classifier, ManualClassifier])
def test_a_model_that_is_compiled_to_cuda_graphs(base):
    class Compiled(base):
        def __init__(self):
            super().__init__()
            torch.compiler.reset()
            self.loss = torch.compile(self.loss, mode="reduce-overhead")

    assert_silent_and_identical(Compiled, steps=120)


@pytest.mark.parametrize("modules", [(), "encoder"])
def test_a_graphed_module_is_not_copied(modules):
    class Graphed(Classifier):
        def on_fit_start(self):
            torch.cuda.make_graphed_callables(self.encoder, (torch.zeros(16, 8, device=DEVICE),))

    guard = assert_silent_and_identical(Graphed, GradGuard(gradcheck=GradCheck(modules=modules)))
    assert all("CUDA graph" in result.reason for result in guard.probes if result.subject == "encoder")


def test_a_whole_step_that_the_user_captures():
    class Capturing(ManualClassifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

        def training_step(self, batch, batch_idx):
            if not hasattr(self, "stream"):
                self.stream, self.steps, self.batch = torch.cuda.Stream(), 0, [each.clone() for each in batch]
            for kept, given in zip(self.batch, batch, strict=True):
                kept.copy_(given)
            self.steps += 1
            if self.steps <= 3:  # a capture needs a warm-up on its stream
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    super().training_step(self.batch, batch_idx)
                return torch.cuda.current_stream().wait_stream(self.stream)
            if self.steps == 4:
                self.graph = torch.cuda.CUDAGraph()
                self.optimizers().zero_grad()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.captured_loss = self.loss(self.batch)
                    self.manual_backward(self.captured_loss)
                    self.optimizers().step()
            self.graph.replay()
            return self.captured_loss

    assert_silent_and_identical(Capturing, steps=120)


def test_the_users_assert_in_a_kernel_is_not_our_failure():
    program = """
        import lightning as L, torch
        from lightning_gradguard import GradGuard

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.table = torch.nn.Embedding(6, 2)

            def training_step(self, index, _):
                return self.table(index).square().sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        guard = GradGuard()
        try:
            L.Trainer(accelerator="cuda", devices=1, callbacks=[guard]).fit(Model(), list(torch.arange(9)[:, None]))
        finally:
            print("codes:", sorted({finding.code for finding in guard.findings}))
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert "device-side assert" in run.stderr
    assert "codes: ['check-skipped']" in run.stdout
