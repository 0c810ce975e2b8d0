"""What must hold on any accelerator. `test_stand_in.py` runs this on the stand-in, `scripts/test-gpu` on a real one."""

import runpy
from itertools import pairwise
from pathlib import Path
from statistics import median

import findings_page
import lightning as L
import pytest
import torch
from devices.hardware import DEVICE, KIND, counting_waits, fit, needs_stand_in, outcome, trainer_arguments
from kit import ENCODER, QUIET, Classifier, ManualClassifier, alerts, loader, marked_line, only
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradCheck, GradGuard, NonFinite, explain, probe
from lightning_gradguard.common.devices import to_cpu


@pytest.fixture(autouse=True)
def working_device():
    yield
    if KIND == "standin":
        torch.standin.asserted = False


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))


class Random(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(Noisy(8, 16), nn.Tanh(), nn.Dropout(0.3))


class NaNInOneDraw(Classifier):
    """Only the draw that the step really made leads a replay to the line."""

    def forward(self, x):
        draw = torch.rand((), device=self.device)
        hidden = self.encoder(x) + 9 - 18 * (draw < 0.1)
        return self.head(hidden.sqrt())  # here


class Reseeding(nn.Linear):
    def forward(self, x):
        if x.dtype is torch.float64:
            torch.manual_seed(1)
        return super().forward(x)


class Messages(nn.Linear):
    """Its indices are valid only for all the rows."""

    def forward(self, x, sources):
        return super().forward(x).index_select(0, sources)


# Harm


def test_copies_leave_training_and_the_generator_alone():
    guard = GradGuard()
    assert outcome(Random, guard, steps=12, logger=TensorBoardLogger("logs")) == outcome(Random, steps=12)
    assert (alerts(guard), {result.verdict for result in guard.probes}) == ([], {"passed"})


def test_so_does_a_named_module_that_seeds_every_device():
    def make():
        model = Random()
        model.head = Reseeding(16, 3)
        return model

    guard = GradGuard(gradcheck=GradCheck(modules="head"))
    assert outcome(make, guard, steps=4) == outcome(make, steps=4)
    assert only(guard.probes).verdict == "passed"


def test_a_replay_repeats_the_devices_draws_and_puts_its_generator_back():
    guard = GradGuard()
    assert outcome(NaNInOneDraw, guard, steps=40) == outcome(NaNInOneDraw, steps=40)
    assert only(alerts(guard)).location.line == marked_line(NaNInOneDraw)


def test_no_index_into_a_shrunk_input_reaches_the_device():
    class Graph(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Identity(), Messages(1000, 30)

        def loss(self, batch):
            return F.cross_entropy(self.head(batch[0][0], batch[1][0]), batch[2][0])

    # A GPU adds a row's gradients in any order, which gives the same bits only for two of them.
    data = torch.rand(1, 2000, 1000), torch.randperm(3000)[None] % 2000, torch.randint(30, (1, 3000))
    guard, arguments = GradGuard(), {"steps": 4, "data": loader(*data, batch_size=1)}
    assert outcome(Graph, guard, **arguments) == outcome(Graph, **arguments)
    assert alerts(guard) == []


def test_probe_and_explain_take_a_model_on_the_device():
    model, x = Random().to(DEVICE), torch.randn(4, 8).to(DEVICE)
    before = getattr(torch, KIND).get_rng_state()
    assert probe(model.encoder, x).verdict == "passed"
    assert only(explain(model, lambda: model.head(model.encoder(x).detach()).sum())).subjects == ENCODER
    assert model.head.weight.device == DEVICE
    assert torch.equal(getattr(torch, KIND).get_rng_state(), before)


def test_tensors_of_any_type_and_stride_travel_together():
    values = torch.randn(3, 5)
    tensors = [values > 0, values.t(), values.half()[:, ::2], values.long(), values[0, 0], values[:0], values.cfloat()]
    there = [tensor.to(DEVICE) for tensor in tensors]
    for fetched, tensor, original in zip(to_cpu(there), there, tensors, strict=True):
        assert torch.equal(fetched, original)
        assert fetched.stride() == tensor.stride()


# Faults


# `torch.save` cannot write the stand-in's tensors.
EXAMPLES = [each for each in findings_page.examples() if (each[0], KIND) != ("lost-weights", "standin")]


@pytest.mark.parametrize(("code", "example"), [pytest.param(*each, id=each[0]) for each in EXAMPLES])
def test_each_code_is_found_on_its_line(code, example):
    class StopOnceFound(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.guard = only([callback for callback in trainer.callbacks if isinstance(callback, GradGuard)])
            trainer.should_stop = bool(self.guard.findings)

    path = Path("example.py").resolve()
    path.write_text(f"{findings_page.BASE}\n\n{example}")
    arguments = QUIET | trainer_arguments() | {"logger": TensorBoardLogger("logs"), "max_steps": 150}
    L.Trainer(**arguments, callbacks=[stop := StopOnceFound()]).fit(runpy.run_path(str(path))["Broken"]())
    finding = only(stop.guard.findings)
    assert finding.code == code
    assert "# blamed" not in example or finding.location.source.endswith("# blamed")


class StepsInHooks(ManualClassifier):
    def __init__(self):
        super().__init__()
        self.encoder.extend(nn.Linear(16, 16) for _ in range(6))

    def configure_optimizers(self):
        return None

    def on_train_start(self):
        for parameter in self.parameters():
            optimizer = torch.optim.SGD([parameter], lr=0.05)
            parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: (o.step(), o.zero_grad())[1])

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))


def test_a_nan_is_kept_from_optimizers_on_autograds_thread():
    class SpoiltOnce(StepsInHooks):
        def training_step(self, batch, batch_idx):
            self.manual_backward((self.loss(batch) - 9 * (batch_idx == 4)).sqrt())  # here

    fit(model := SpoiltOnce(), guard := GradGuard(non_finite=NonFinite(skip_step=True)), steps=8)
    assert only(guard.findings).location.line == marked_line(SpoiltOnce)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_cut_is_found_beside_optimizers_on_autograds_thread():
    class Cut(StepsInHooks):
        def forward(self, x):
            return self.head(self.encoder[2:](self.encoder[:2](x).detach()))  # here

    fit(Cut(), guard := GradGuard(), steps=60)
    finding = only(alerts(guard))
    assert (finding.subjects, finding.location.line) == (ENCODER, marked_line(Cut))


@needs_stand_in
@pytest.mark.parametrize("noticed", ["by the step", "by our read"])
def test_the_users_assert_in_a_kernel_is_not_our_failure(noticed):
    class Asserting(Classifier):
        def loss(self, batch):
            late = self.global_step == 6 and noticed == "by the step"
            return super().loss((batch[0], batch[1] + 9 * late))

        def backward(self, loss):
            loss.backward()
            torch.standin.asserted = self.global_step == 6

    guard = GradGuard()
    with pytest.raises((RuntimeError, IndexError)):
        fit(Asserting(), guard)
    assert "the device refuses all work" in only(guard.findings).message
    assert {status.detail for status in guard._engine.statuses() if status.check == "ConstantLoss"} == {
        "the device failed"
    }


# Waits


def extra_waits(make, guard, steps):
    def count(*callbacks):
        so_far = []

        class Noting(L.Callback):
            def on_train_batch_start(self, *_):
                so_far.append(waits())

        L.seed_everything(0, verbose=False)
        with counting_waits() as waits:
            loggers = [TensorBoardLogger("logs"), CSVLogger("table")]
            fit(make(), Noting(), *callbacks, steps=steps, logger=loggers)
        return [later - earlier for earlier, later in pairwise(so_far)]

    return [ours - bare for ours, bare in zip(count(guard), count(), strict=True)]


class Deep(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.extend(layer for _ in range(8) for layer in (nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Blocks(Deep):
    def loss(self, batch):
        x, y = batch
        for block in self.encoder:
            x = block(x)
        return F.cross_entropy(self.head(x), y)


class Dead(Deep):
    def forward(self, x):
        return self.head(0 * self.encoder(x))


class Spoilt(Deep):
    def forward(self, x):
        return self.head((self.encoder(x) + (-99 if self.global_step == 7 else 99)).log())


class Underflowing(Deep):
    def forward(self, x):
        return self.head(1e-26 * self.encoder(x))


class OwnAxis(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("step", 16.0 * self.global_step)
        return self.loss(batch)


class RatesOnDevice(Deep):
    def configure_optimizers(self):
        rates = [{"params": [each], "lr": torch.tensor(0.05).to(DEVICE)} for each in self.parameters()]
        return torch.optim.SGD(rates, lr=0.05)


@pytest.mark.parametrize(
    ("kind", "usual", "codes"),
    [
        (Deep, 1, []),
        (Blocks, 1, []),
        (OwnAxis, 1, []),
        (RatesOnDevice, 1, []),
        (StepsInHooks, 1, []),
        (Dead, 1, ["zero-gradient"]),
        (Spoilt, 2, ["non-finite"]),
        (Underflowing, 3, []),
    ],
)
def test_a_step_waits_once_and_never_more_than_a_dozen_times(kind, usual, codes):
    guard = GradGuard()
    waits = extra_waits(kind, guard, steps=62 if kind is Dead else 23)
    assert [finding.code for finding in alerts(guard)] == codes
    assert (median(waits), max(waits) <= 12) == (usual, True), waits


# CUDA graphs


@needs_stand_in
def test_nothing_is_read_or_launched_during_a_capture(monkeypatch):
    backend = torch.standin

    class Capturing(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad(set_to_none=False)
            # Which is all that torch shows of a capture.
            with monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_initialized", lambda: True)
                patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: backend.capturing)
                backend.capturing = batch_idx in (0, 1, 4, 9)
                self.manual_backward(self.loss(batch))
                self.optimizers().step()
                backend.capturing = False

    def captured(*callbacks):
        backend.captured = []
        fit(Capturing(), *callbacks, steps=12, logger=TensorBoardLogger("logs"))
        return backend.captured

    guard = GradGuard()
    assert captured(guard) == captured() != []
    assert alerts(guard) == []
