"""Each way of writing a loop is quiet and unharmed when the model is whole, and gives the line when it is cut."""

import copy
import io
import itertools
import random
from contextlib import nullcontext

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from kit import ENCODER, alerts, classification, collector, marked_line, only
from loop.subjects import Net, state_of, usual
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import GradGuard

RECIPES, recipe = collector()
recipe(usual)


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


def batches():
    data = classification()
    return (batch for _ in range(4) for batch in data)


@recipe
def slices_of_a_tensor(model):
    (x, y), optimizer = classification().dataset.tensors, adam(model)
    for _ in range(4):
        for start in range(0, 480, 16):
            loss = F.cross_entropy(model(x[start : start + 16]), y[start : start + 16])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@recipe
def a_scaler_that_overflows_at_first(model):
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


@recipe
def accumulation(model):
    optimizer = adam(model)
    for index, (x, y) in enumerate(batches(), 1):
        (F.cross_entropy(model(x), y) / 4).backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@recipe
def an_optimizer_for_each_part(model):
    optimizers = [adam(model.encoder), adam(model.head)]
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()


@recipe
def a_closure(model):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.02, max_iter=3, history_size=1, line_search_fn="strong_wolfe")
    x, y = classification().dataset.tensors
    model.encoder[2].p = 0

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for _ in range(120):
        optimizer.step(closure)


@recipe
def validation_copies_and_checkpoints(model):
    optimizer, data = adam(model), classification()
    val_loader, scheduler = classification(rows=64), torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        model.train()
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            torch.save(copy.deepcopy(model), io.BytesIO())
        scheduler.step()
        model.eval()
        with torch.inference_mode():
            sum((model(x).argmax(1) == y).sum() for x, y in val_loader)


@recipe
def targets_of_its_own(model):
    optimizer = adam(model)
    for x, y in batches():
        with torch.no_grad():
            guess = model(x).softmax(1)
        scores = model(x)
        (F.cross_entropy(scores, y) + 0.1 * F.cross_entropy(scores, guess)).backward()
        optimizer.step()
        optimizer.zero_grad()


@recipe
def settings_from_locals(model, rate=1e-2):
    settings, dev = locals(), "cpu"
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches():
        optimizer.param_groups[0]["lr"] = settings["rate"]
        with torch.no_grad():
            model(x.to(dev))
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert sorted(settings) == ["model", "rate"]


@recipe
def an_attack_after_training(model):
    usual(model)
    model.eval()
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.requires_grad_()), y).backward()


@recipe
def a_backward_pass_for_each_loss(model):
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        for half in F.cross_entropy(model(x), y, reduction="none").chunk(2):
            half.mean().backward(retain_graph=True)
        optimizer.step()


@recipe
def recomputation(model):
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()
        optimizer.step()


@recipe
def fabric(model):
    launcher = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    wrapped, optimizer = launcher.setup(model, adam(model))
    data = launcher.setup_dataloaders(classification())
    for x, y in (batch for _ in range(4) for batch in data):
        optimizer.zero_grad()
        launcher.backward(F.cross_entropy(wrapped(x), y))
        optimizer.step()


@recipe
def accelerate(model):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    wrapped, optimizer, data = accelerator.prepare(model, adam(model), classification())
    for x, y in (batch for _ in range(4) for batch in data):
        with accelerator.accumulate(wrapped):
            accelerator.backward(F.cross_entropy(wrapped(x), y))
            optimizer.step()
            optimizer.zero_grad()


@recipe
def compiled_model(model):
    usual(torch.compile(model, backend="aot_eager", fullgraph=True))


@recipe
def compiled_in_place(model):
    model.compile(backend="aot_eager", fullgraph=True)
    usual(model)


@recipe
def compiled_loss(model):
    optimizer = adam(model)
    loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="aot_eager", fullgraph=True)
    x, y = classification().dataset.tensors
    for _ in range(120):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()


def trained(loop, guard, cut=False):
    torch.manual_seed(0)
    random.seed(0)
    torch.compiler.reset()
    model = Net(cut)
    with guard.watch(model, log_dir="logs") if guard else nullcontext():
        loop(model)
    return state_of(model)


@pytest.mark.parametrize("loop", RECIPES)
def test_a_healthy_loop_is_quiet_and_ends_with_the_same_bits(loop):
    guard = GradGuard()
    assert trained(loop, None) == trained(loop, guard)
    assert alerts(guard) == [], guard.summary().in_full()
    outcomes = {status.check: status.outcome for status in guard.summary().checks}
    assert (guard.summary().batches, outcomes["MissingGradients"], outcomes["StaleWeights"]) == (120, *["passed"] * 2)


@pytest.mark.parametrize("loop", RECIPES)
def test_a_cut_gets_its_line(loop):
    trained(loop, guard := GradGuard(), cut=True)
    finding = only(alerts(guard))
    assert (finding.code, finding.subjects, finding.location.line) == ("no-gradient", ENCODER, marked_line(Net))


def every_so_many(optimizer, loss, count):
    for index in range(1, 2 * count + 1):
        (loss() / count).backward()
        if index % count == 0:
            optimizer.step()
            optimizer.zero_grad()


def inner_loop(optimizer, loss, count):
    for _ in range(320 // count):
        for _micro_step in range(count):
            (loss() / count).backward()
        optimizer.step()
        optimizer.zero_grad()


def also_at_first(optimizer, loss, count):
    for index in range(2 * count):
        (loss() / count).backward()
        if index % count == 0:
            optimizer.step()
            optimizer.zero_grad()


def by_a_counter(optimizer, loss, count):
    pending = 0
    for _ in range(2 * count):
        (loss() / count).backward()
        if (pending := pending + 1) >= count:
            pending = optimizer.step() or 0
            optimizer.zero_grad()


def warm_up_from_zero(optimizer, loss, count):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
    for index in range(1, 321):
        (loss() / count).backward()
        if index % count == 0:
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def step_after_the_loop(optimizer, loss, count):
    for _ in range(count):
        loss().backward()
    optimizer.step()


def brackets_forgotten(optimizer, loss, count):
    for index in range(count):
        loss().backward()
        if index + 1 % 4 == 0:
            optimizer.step()


def only_a_schedule_steps(optimizer, loss, count):
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    for index in range(1, count):
        loss().backward()
        if index % count == 0:
            decay.step()


def longer_than_the_run(optimizer, loss, count):
    for index in range(1, count):
        loss().backward()
        if index % count == 0:
            optimizer.step()


def accumulated(loop, count):
    def train(model):
        data = itertools.cycle(classification())

        def loss():
            x, y = next(data)
            return F.cross_entropy(model(x), y)

        loop(torch.optim.Adam(model.parameters(), 1e-5), loss, count)

    trained(train, guard := GradGuard())
    return guard


@pytest.mark.parametrize(
    ("loop", "count"),
    [
        *((loop, 160) for loop in (every_so_many, inner_loop, also_at_first, by_a_counter)),
        *((loop, count) for loop in (inner_loop, warm_up_from_zero) for count in (16, 40, 80)),
    ],
)
def test_a_long_accumulation_is_given_time(loop, count):
    guard = accumulated(loop, count)
    assert alerts(guard) == []
    assert f"ConstantLoss: skipped (the weights have been updated only {320 // count} times" in str(guard.summary())


@pytest.mark.parametrize(
    ("loop", "step"),
    [(step_after_the_loop, 139), (brackets_forgotten, 139), (only_a_schedule_steps, 139), (longer_than_the_run, 158)],
)
def test_an_accumulation_without_end_is_reported(loop, step):
    finding = only(alerts(accumulated(loop, 160)))
    assert (finding.code, finding.step) == ("stale-weights", step)
