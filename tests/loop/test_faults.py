"""What goes wrong in the loop itself, where no Trainer does the work."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from kit import alerts, classification, marked_line, only
from loop.subjects import Net
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradGuard

FAULTS = []


def fault(code):
    def add(loop):
        FAULTS.append(pytest.param(loop, code, id=loop.__name__))
        return loop

    return add


def batches():
    data = classification()
    return (batch for _ in range(5) for batch in data)


@fault("no-gradient")
def no_backward(model, optimizer):
    for x, y in batches():
        F.cross_entropy(model(x), y)
        optimizer.step()  # here


@fault("stale-weights")
def no_step(model, optimizer):
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # here


@fault("stale-weights")
def cleared_before_the_step(model, optimizer):
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad()  # here
        optimizer.step()


@fault("stale-weights")
def the_optimizer_of_another_model(model, optimizer):
    other = torch.optim.SGD(Net().parameters(), 0.1)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        other.step()  # here


@fault("uncleared-gradient")
def never_cleared(model, optimizer):
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # here


@fault("stale-weights")
def stepped_before_the_backward_pass(model, optimizer):
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        optimizer.step()  # here
        loss.backward()


@fault("exploding-gradient")
def stepped_past_the_scaler(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        optimizer.step()  # here


@fault("vanishing-gradient")
def clipped_before_unscaling(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
        scaler.step(optimizer)
        scaler.update()


@fault("non-finite")
def a_nan_in_the_loss(model, optimizer):
    history = []
    for step, (x, y) in enumerate(batches()):
        x = x * 2
        scores = model(x)
        history.append(scores.mean().item())
        with torch.autocast("cpu", enabled=False):
            penalty = scores.sqrt().mean() if step > 20 else 0  # here
        loss = F.cross_entropy(scores, y) + penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(history) == 150


@fault("no-gradient")
def a_loss_without_a_graph(model, optimizer):
    with suppress(RuntimeError):
        for x, y in batches():
            guess = model(x).argmax(1)  # here
            (guess - y).float().abs().mean().backward()


@fault("learning-rate")
def a_schedule_of_epochs_on_each_batch(model, optimizer):
    epochs, data = 5, classification()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)  # here
    for _ in range(epochs):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()


@fault("wrong-mode")
def validation_in_train_mode(model, optimizer):
    data, val_loader = classification(), classification(rows=64)
    for _ in range(2):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            for x, y in val_loader:
                (model(x).argmax(1) == y).sum()  # here


@fault("wrong-mode")
def training_goes_on_in_eval_mode(model, optimizer):
    data = classification()
    for _ in range(2):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()  # here
        with torch.no_grad():
            model(torch.ones(2, 8))


@pytest.mark.parametrize(("loop", "code"), FAULTS)
def test_it_gets_its_line(loop, code):
    model = Net()
    with GradGuard().watch(model) as guard:
        loop(model, torch.optim.Adam(model.parameters(), 1e-2))
    finding = only(alerts(guard))
    assert (finding.code, finding.location and finding.location.line) == (code, marked_line(loop)), str(finding)
    assert finding.location.source.endswith("# here")


def test_a_nan_whose_input_has_been_overwritten_gets_no_line_rather_than_a_wrong_one():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with GradGuard().watch(model) as guard:
        for x, _ in classification():
            x = model(x).sqrt()
            x.mean().backward()
            optimizer.step()
    finding = only(alerts(guard))
    assert (finding.code, finding.location, "batch" in finding.message) == ("non-finite", None, False)


def by_hand(model, in_place):
    with GradGuard().watch(model) as guard:
        for x, y in batches():
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for weight in (each for each in model.parameters() if each.grad is not None):
                if in_place:
                    weight.data -= 0.1 * weight.grad
                else:
                    weight = weight - 0.1 * weight.grad  # here
    return [(finding.code, finding.location.line) for finding in alerts(guard)]


def test_updates_that_are_written_by_hand():
    assert by_hand(Net(), in_place=True) == []
    assert by_hand(Net(cut=True), in_place=True) == [("no-gradient", marked_line(Net))]
    assert by_hand(Net(), in_place=False) == [("stale-weights", marked_line(by_hand))]


@pytest.mark.parametrize(("skipped", "severity"), [("backward", "warning"), ("step", "info"), ("the rest", "info")])
def test_a_nan_that_the_loop_steps_around_does_not_pass_in_silence(skipped, severity):
    optimizer = torch.optim.Adam((model := Net()).parameters(), 1e-2)
    with GradGuard().watch(model) as guard:
        for step, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y) * (torch.nan if 40 < step < 100 else 1)
            if loss.isnan() and skipped == "the rest":
                break
            if loss.isfinite() or skipped == "step":
                loss.backward()
            if loss.isfinite():
                optimizer.step()
    assert ("non-finite", severity) in [(finding.code, finding.severity) for finding in guard.findings]


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, scores):
        self.calls += 1
        return scores.sqrt().mean()


@pytest.mark.parametrize("fetches", [False, True])
def test_a_replay_leaves_the_criterion_and_the_data_as_they_were(fetches):
    model, criterion, numbers = Net(), Ramp(), (number for number in range(99))
    optimizer = torch.optim.Adam(model.parameters())
    with GradGuard(non_finite={"skip_step": True}).watch(model) as guard:
        for x, _ in classification():
            if fetches:
                loss = criterion(model(x)) + next(numbers)
                loss.backward()
            else:
                criterion(model(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (criterion.calls, next(numbers)) == (30, 30 * fetches)
    assert (alerts(guard)[0].location is None) == fetches


def adversaries(clears):
    networks = {"generator": nn.Linear(4, 8), "critic": nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))}
    generator, critic = networks.values()
    for_generator, for_critic = (torch.optim.Adam(each.parameters(), 1e-3) for each in networks.values())
    with GradGuard().watch(networks) as guard:
        for real, _ in batches():
            fake = generator(torch.randn(16, 4))
            if clears:
                for_critic.zero_grad()
            (F.softplus(-critic(real + 1)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            for_critic.step()
            for_critic.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
            for_generator.zero_grad()
    return guard


@pytest.mark.parametrize("clears", [True, False])
def test_both_turns_of_a_gan_are_one_batch(clears):
    guard = adversaries(clears)
    found = [(finding.code, finding.subjects[0].partition(".")[0]) for finding in alerts(guard)]
    assert (guard.summary().batches, found) == (150, [] if clears else [("uncleared-gradient", "critic")])


SCRIPT = """\
import sys
import torch
from lightning_gradguard import GradGuard

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
with GradGuard().watch(model):
    for step in range(60):
        x = torch.randn(16, 4)
        loss = (model(x) - x[:, :1]).square().mean()
        loss = loss + (loss - 9).log() if step == 50 else loss
        model.zero_grad()
        loss.sqrt().backward()
        optimizer.step()
print("lightning" in sys.modules or "pytorch_lightning" in sys.modules)
"""


def test_a_script_without_functions_gets_its_lines_and_imports_no_lightning():
    Path("train.py").write_text(SCRIPT)
    process = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=True)
    lines = [line.split()[0] for line in process.stderr.splitlines() if ": error: " in line]
    assert (lines, process.stdout) == (["train.py:6:", "train.py:11:"], "False\n"), process.stderr


@pytest.mark.parametrize("period", [1, 11])
def test_a_gradient_that_is_no_longer_cleared_is_found_late_in_the_run(period):
    model, guard, (x, y) = Net(), GradGuard(), next(batches())
    often, seldom = (torch.optim.Adam(part.parameters(), 1e-3) for part in (model.encoder, model.head))
    with guard.watch(model):
        for index in range(400):
            F.cross_entropy(model(x), y).backward()
            often.step()
            often.zero_grad()
            if (index + 6) % period == 0:
                seldom.step()
                if index < 200:
                    seldom.zero_grad()
    assert only(alerts(guard)).code == "uncleared-gradient"
