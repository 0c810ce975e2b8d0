"""Torch's two errors that name nothing still raise, after a finding with the names and the line."""

import pytest
import torch
from kit import ENCODER, HEAD, Classifier, ManualClassifier, alerts, fit, marked_line, only
from torch import nn

from lightning_gradguard import GradGuard


class NoGraph(Classifier):
    onset = 0

    def forward(self, x):
        logits = super().forward(x)
        if self.global_step >= self.onset:
            logits = logits.detach()  # here
        return logits


class ManualNoGraph(NoGraph, ManualClassifier):
    pass


class DirectNoGraph(ManualNoGraph):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


@pytest.mark.parametrize("onset", [0, 25])
@pytest.mark.parametrize("kind", [NoGraph, ManualNoGraph, DirectNoGraph])
def test_a_loss_without_a_graph(kind, onset, capsys):
    guard, module = GradGuard(), kind()
    module.onset = onset
    with pytest.raises(RuntimeError, match="element 0 of tensors does not require grad"):
        fit(module, guard)
    finding = only(alerts(guard))
    assert (finding.severity, finding.subjects, finding.step) == ("error", ENCODER + HEAD, onset)
    assert (finding.location.line, finding.resolved_step) == (marked_line(NoGraph), None)
    assert "logits.detach()" in "".join(capsys.readouterr())


def test_without_replay_a_late_crash_has_names_but_no_line():
    guard, module = GradGuard(replay=False), NoGraph()
    module.onset = 25
    with pytest.raises(RuntimeError, match="element 0"):
        fit(module, guard)
    finding = only(alerts(guard))
    assert (finding.subjects, finding.location) == (ENCODER + HEAD, None)


def test_a_wholly_frozen_model_is_named_as_the_reason():
    guard = GradGuard()
    with pytest.raises(RuntimeError, match="element 0"):
        fit(Classifier().requires_grad_(False), guard)
    assert "frozen" in only(alerts(guard)).message


def test_gradients_switched_off_for_the_whole_step():
    class Off(Classifier):
        @torch.no_grad()  # here
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    guard = GradGuard()
    with pytest.raises(RuntimeError, match="element 0"):
        fit(Off(), guard)
    assert only(alerts(guard)).location.line == marked_line(Off)


class Unused(Classifier):
    def __init__(self, onset):
        super().__init__()
        self.onset, self.extra = onset, nn.Linear(8, 8)

    def forward(self, x):
        shift = self.extra(x)
        if self.global_step >= self.onset:
            shift = shift.detach()  # here
        return super().forward(x + shift)


@pytest.mark.parametrize("onset", [0, 25])
def test_unused_parameters_under_ddp(onset, capfd):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="parameters that were not used"):
        fit(Unused(onset), GradGuard(), strategy="ddp_fork", devices=2)
    printed = "".join(capfd.readouterr())
    assert f"error[no-gradient]: 2 parameters of `extra` get no gradient (step {onset})" in printed
    assert f"test_crashes.py:{marked_line(Unused)} in Unused.forward" in printed
