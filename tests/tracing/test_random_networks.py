"""Random networks full of innocent detaches, with one planted cut or none."""

import linecache
import random

import pytest
import torch
from kit import only
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import explain

LAYERS = [
    "h = net[{i}](h).tanh()",
    "h = h + F.gelu(net[{i}](h))",
    "h = F.layer_norm(net[{i}](h), (6,))",
    "h = h * net[{i}](h).sigmoid()",
    "h = torch.cat(net[{i}](h).chunk(2, 1)[::-1], 1)",
    "h = checkpoint(net[{i}], h, use_reentrant=False)",
    "h = F.leaky_relu(net[{i}](h), 0.2, inplace=True)",
]
INNOCENT = [
    "log.append(h.detach())",
    "log.append(h.mean().item())",
    "log.append(h.detach().numpy().std() * 2)",
    "log.append(h.data.argmax(1).tolist())",
    "with torch.no_grad(): log.append(net[0](h).norm())",
    "h = h - h.detach().mean()",
    "h = h / (1 + h.detach().abs().max())",
    "h = h / (1 + h.std().item())",
    "h = h + ((h * 8).round() / 8 - h).detach()",
    "h = h * (h.abs() < 100)",
    "h = 0.5 * h + 0.5 * h.detach()",
    "h = h + 0.01 * torch.randn_like(h)",
]
CUTS = [
    "h = h.detach()",
    "h = h.data",
    "h = torch.from_numpy(h.detach().numpy())",
    "h = torch.from_numpy(h.detach().numpy() * 2)",
    "h = torch.tensor(h.tolist())",
    "h = torch.nn.Parameter(h)",
    "h = (h * 100).long() / 100",
    "h = (h > h.mean()).float()",
    "h = torch.distributions.Normal(h, 0.1).sample()",
    "with torch.no_grad(): h = h * 2",
]


def run(seed, planted):
    """The findings, and the line of the cut with the parameters before it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    depth = rng.randint(2, 6)
    cut_after = rng.randrange(depth - 1)
    lines, line = [], None
    for index in range(depth):
        extras = rng.choices(INNOCENT, k=rng.randint(0, 3))
        lines += [rng.choice(LAYERS).format(i=index), *extras]
        if planted and index == cut_after:
            lines += [rng.choice(CUTS), *rng.choices(INNOCENT, k=rng.randint(0, 2))]
            line = next(number for number, text in enumerate(lines, 2) if text in CUTS)
    text = "\n    ".join(["def loss(net, h, y, log):", *lines, "return F.mse_loss(h, y)\n"])
    name = f"<network {seed} {planted}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"torch": torch, "F": nn.functional, "checkpoint": checkpoint}
    exec(compile(text, name, "exec"), scope)
    net, x, y = nn.ModuleList(nn.Linear(6, 6) for _ in range(depth)), torch.randn(16, 6), torch.randn(16, 6)
    before = tuple(name for name, _ in net[: cut_after + 1].named_parameters())
    return explain(net, lambda: scope["loss"](net, x, y, [])), line, before, text


@pytest.mark.parametrize("seed", range(100))
def test_the_planted_cut_is_found(seed):
    findings, line, before, text = run(seed, planted=True)
    finding = only(findings)
    assert (finding.code, finding.location.line, finding.subjects) == ("no-gradient", line, before), text


@pytest.mark.parametrize("seed", range(100))
def test_without_a_cut_nothing_is_found(seed):
    findings, _, _, text = run(seed, planted=False)
    assert not findings, text
