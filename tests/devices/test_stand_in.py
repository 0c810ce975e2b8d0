"""A GPU's rules, on a machine without one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, fit, marked_line, only
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gradguard import Check, GradCheck, GradGuard


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch cannot have a device that is written in Python")
@pytest.mark.timeout(900)
def test_all_that_must_hold_on_an_accelerator_holds_on_the_stand_in():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--show-capture=no",
        str(Path(__file__).with_name("on_accelerator.py")),
    ]
    run = subprocess.run(command, env=os.environ | {"TEST_DEVICE": "standin"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", run.stdout, re.MULTILINE)


class Losses(Check):
    def __init__(self):
        self.seen = []

    def examine(self, window):
        self.seen += window.losses.tolist()


@pytest.mark.parametrize("way", ["returned", "of the backward pass", "freed"])
def test_a_loss_is_kept_although_a_cuda_graph_reuses_its_memory(way):
    memory, true = torch.zeros(()), []

    class InGraphMemory(torch.autograd.Function):
        @staticmethod
        def forward(ctx, loss):
            return (memory.clone() if way == "freed" else memory).data.copy_(loss)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    class Model(ManualClassifier):
        def loss(self, batch):
            self.latest = InGraphMemory.apply(super().loss(batch))
            true.append(self.latest.item())
            return self.latest

        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            if way == "of the backward pass":
                memory.fill_(7)  # as the next compiled call would
                return None
            if way == "freed":
                torch._C._set_storage_data_ptr_access_error_msg(self.latest.untyped_storage()._cdata, "overwritten")
            return self.latest

    if way == "freed" and not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        pytest.skip("this build of torch has no CUDA graphs")
    fit(Model(), losses := Losses(), steps=20)
    assert (losses.seen, losses.findings) == (true, [])


@pytest.mark.parametrize("modules", [(), "encoder"])
def test_a_module_that_replays_a_cuda_graph_is_not_copied(modules):
    replays = []

    class Graph(torch.cuda.CUDAGraph):
        __new__, __init__ = object.__new__, object.__init__

    class Replaying(torch.nn.Linear):
        graph = None

        def forward(self, x):
            replays.append(x.dtype)
            return super().forward(x) if self.graph else None

    model = Classifier()
    model.encoder = Replaying(8, 16)
    model.encoder.graph = torch.cuda.CUDAGraph.__new__(Graph) if torch.backends.cuda.is_built() else Graph()
    fit(model, guard := GradGuard(gradcheck=GradCheck(modules=modules)), steps=4)
    assert replays == [torch.float32] * 4
    assert "CUDA graph" in only([result for result in guard.probes if result.subject == "encoder"]).reason
    assert alerts(guard) == []


def test_nor_is_one_whose_forward_torch_has_replaced_by_a_replay():
    class Counts:  # like torch's own class, which holds the graphs, it is shared with a copy
        calls = 0

    def forward(x):
        Counts.calls += 1
        return torch.nn.Linear.forward(model.head, x)

    model, forward.__module__ = Classifier(), torch.cuda.make_graphed_callables.__module__
    model.head.forward = forward
    fit(model, guard := GradGuard(gradcheck=GradCheck(modules="head")), steps=4)
    assert Counts.calls == 4
    assert "CUDA graph" in only(guard.probes).reason


def test_nothing_is_made_on_the_default_device():
    class Elsewhere(L.Callback):
        def on_train_batch_start(self, *_):
            torch.set_default_device("meta")

    class Back(L.Callback):
        def on_train_batch_end(self, *_):
            torch.set_default_device(None)

    class Model(Classifier):
        def forward(self, x):
            return self.head((self.encoder(x) + (-9 if self.global_step == 5 else 9)).sqrt())  # here

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    guard = GradGuard()
    try:
        fit(Model(), Elsewhere(), guard, Back(), steps=12, logger=TensorBoardLogger("logs"))
    finally:
        torch.set_default_device(None)
    assert only(guard.findings).location.line == marked_line(Model)
    assert {result.verdict for result in guard.probes} == {"passed"}
