"""The sign in the graph and the verdict from a trace, on single steps."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard.checks.batch_mixing.sign import mixing_sign
from lightning_gradguard.evidence.live_graph import LiveGraph
from lightning_gradguard.tracing.mixing import traced_leak
from lightning_gradguard.tracing.mixing_axis import Axis, Step, follow
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.recorder import Recorder

B = 16


class Parts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.embed, self.table = nn.Linear(8, width), nn.Embedding(20, width)
        self.layer, self.score, self.head = nn.Linear(width, width), nn.Linear(width, 1), nn.Linear(width, 3)
        self.lstm, self.gru = nn.LSTM(width, width), nn.GRU(width, width)
        self.lstm_by_rows = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.gru_by_rows = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.block = nn.TransformerEncoderLayer(width, 2, 24)
        self.fused_block = nn.TransformerEncoderLayer(width, 2, 24, dropout=0.0)
        self.block_by_rows = nn.TransformerEncoderLayer(width, 2, 24, batch_first=True)
        self.norm, self.conv = nn.BatchNorm1d(width), nn.Conv1d(width, width, 1)
        self.register_buffer("running", torch.zeros(width))

    def classify(self, features, y):
        return F.cross_entropy(self.head(features), y)


def look(loss_of, batch, width, samples=(B,)):
    """The sign and the verdict."""
    torch.manual_seed(0)
    model = Parts(width)
    recorder = Recorder(model, dict(model.named_parameters()), batch, 0, False)
    with recording(recorder, patch=False):
        loss = loss_of(model, *batch)
        loss.backward(retain_graph=True)
    assert recorder.trace.error is None
    return bool(mixing_sign(LiveGraph(loss, samples=samples).graph)), traced_leak(recorder.trace, samples)


def embedded(function, length, width):
    batch = torch.randn(B, length, 8), torch.arange(B) % 3
    return look(lambda m, x, y: function(m, m.embed(x), y), batch, width)


def pooled(m, h, y, dim):
    return m.classify((m.score(h).softmax(dim) * h).sum(1), y)


MISTAKES = {
    "a GRU's states viewed": ("view", lambda m, h, y: m.classify(m.gru_by_rows(h)[1].view(B, -1), y)),
    "an LSTM's states reshaped": ("reshape", lambda m, h, y: m.classify(m.lstm_by_rows(h)[1][0].reshape(B, -1), y)),
    "unflattened time first": ("view", lambda m, h, y: m.classify(h.flatten(0, 1).view(-1, B, m.width).mean(0), y)),
    "views paired wrongly": (
        "view",
        lambda m, h, y: m.classify(torch.cat([h.mean(1), h.amax(1)]).view(B, 2, -1).mean(1), y),
    ),
    "pooling weights": ("softmax", lambda m, h, y: pooled(m, h, y, 0)),
    "class scores": ("log_softmax", lambda m, h, y: F.nll_loss(F.log_softmax(m.head(h.mean(1)), dim=0), y)),
    "unit length": ("normalize", lambda m, h, y: m.classify(F.normalize(h.mean(1), dim=0), y)),
    "after a transposition": ("softmax", lambda m, h, y: m.classify(h.permute(2, 1, 0).softmax(-1).sum(1).T, y)),
    "an LSTM": ("lstm", lambda m, h, y: m.classify(m.lstm(h)[0][:, -1], y)),
    "a GRU": ("gru", lambda m, h, y: m.classify(m.gru(h)[0].mean(1), y)),
    "an LSTM without a time axis": ("lstm", lambda m, h, y: m.classify(m.lstm(h.mean(1))[0], y)),
    "attention": ("multi_head_attention_forward", lambda m, h, y: m.classify(m.block(h).mean(1), y)),
    "fused attention": ("multi_head_attention_forward", lambda m, h, y: m.classify(m.fused_block(h).mean(1), y)),
    "after right layers": ("softmax", lambda m, h, y: pooled(m, m.lstm_by_rows(m.block_by_rows(h))[0], y, 0)),
}


@pytest.mark.parametrize("width", [12, B])
@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_gives_a_sign_and_its_operation(case, width):
    operation, function = MISTAKES[case]
    sign, leak = embedded(function, 6, width)
    assert (sign, leak.operation, leak.stack[0].code.co_filename) == (True, operation, __file__)


def heads_folded(m, h, y):
    q = h.view(B, -1, 2, m.width // 2).transpose(1, 2).reshape(B * 2, -1, m.width // 2)
    mixed = (q @ q.mT).softmax(-1) @ q
    return m.classify(mixed.view(B, 2, -1, m.width // 2).transpose(1, 2).flatten(2).mean(1), y)


def contrastive(m, h, y):
    table = F.normalize(h.mean(1)) @ F.normalize(m.layer(h.amax(1))).T
    return F.nll_loss(table.log_softmax(0), torch.arange(B)) + F.nll_loss(table.log_softmax(1), torch.arange(B))


def swav(m, h, y):
    scores = m.layer(h.mean(1))
    with torch.no_grad():
        codes = scores.exp().T
        for _ in range(3):
            codes /= codes.sum(1, keepdim=True)
            codes /= codes.sum(0, keepdim=True)
    return F.cross_entropy(scores, codes.T)


def barlow_twins(m, h, y):
    left, right = ((z - z.mean(0)) / z.std(0) for z in (h.mean(1), h.amax(1)))
    return (F.normalize(left, dim=0).T @ right - torch.eye(m.width)).square().sum()


def own_batch_norm(m, h, y):
    z = h.mean(1)
    mean = z.mean(0)
    m.running.lerp_(mean.detach(), 0.1)
    return m.classify(z - mean, y)


def routed(m, h, y):
    tokens = h.flatten(0, 1)
    gates, chosen = m.head(tokens).softmax(0).topk(5, dim=0)
    out = torch.zeros_like(tokens)
    for expert in range(3):
        out = out.index_add(0, chosen[:, expert], gates[:, expert, None] * m.layer(tokens[chosen[:, expert]]))
    return m.classify((h + out.view_as(h)).mean(1), y)


def bag(m, h, y):
    z = h.mean(1)
    return m.classify((m.score(z).softmax(0) * z).sum(0, keepdim=True), y[:1])


def hard_negatives(m, h, y):
    both = m.layer(torch.cat([h.mean(1), h.mean(1).repeat_interleave(3, 0)]))
    return m.classify(both[:B] - both[B:].view(B, 3, -1).mean(1), y)


def filled(m, h, y):
    out = torch.zeros_like(h)
    for time in range(h.shape[1]):
        out[:, time] = m.layer(h[:, time])
    return pooled(m, out, y, 1)


CORRECT = {
    "pooling": lambda m, h, y: pooled(m, h, y, 1),
    "a softmax of features": lambda m, h, y: m.classify(m.layer(h.mean(1)).softmax(-1), y),
    "states joined": lambda m, h, y: m.classify(m.gru_by_rows(h)[1].transpose(0, 1).reshape(B, -1), y),
    "an LSTM by rows": lambda m, h, y: m.classify(torch.cat([*m.lstm_by_rows(h)[1][0]], 1), y),
    "transposed for an LSTM": lambda m, h, y: m.classify(m.lstm(h.transpose(0, 1))[0][-1], y),
    "transposed for attention": lambda m, h, y: m.classify(m.block(torch.einsum("btd->tbd", h)).mean(0), y),
    "axes swapped unseen": lambda m, h, y: m.classify(m.gru(torch.vmap(torch.tanh, 1)(h))[1][0], y),
    "axes moved": lambda m, h, y: m.classify(m.gru(h.movedim(0, 1))[1][0], y),
    "attention by rows": lambda m, h, y: m.classify(m.block_by_rows(h).mean(1), y),
    "a convolution": lambda m, h, y: m.classify(m.norm(m.conv(h.mT)).softmax(1).mean(2), y),
    "flattened and back": lambda m, h, y: m.classify(m.layer(h.flatten(0, 1)).view(B, -1, m.width).mean(1), y),
    "heads folded into the batch": heads_folded,
    "views stacked": lambda m, h, y: m.classify(torch.cat([h.mean(1), h.amax(1)]).view(2, B, -1).mean(0), y),
    "hard negatives": hard_negatives,
    "filled step by step": filled,
    "contrastive": contrastive,
    "attention between samples": lambda m, h, y: m.classify((h[:, 0] @ h[:, 1].T).softmax(0) @ h[:, 2], y),
    "distances": lambda m, h, y: F.nll_loss(torch.cdist(h.mean(1), h.amax(1)).log_softmax(0), y),
    "SwAV": swav,
    "Barlow Twins": barlow_twins,
    "BatchNorm": lambda m, h, y: m.classify(m.norm(h.mean(1)), y),
    "a hand-written BatchNorm": own_batch_norm,
    "mixup": lambda m, h, y: m.classify((0.7 * h + 0.3 * h[torch.randperm(B)]).mean(1), y),
    "experts that choose their tokens": routed,
    "a graph": lambda m, h, y: m.classify(torch.rand(B, B).softmax(0) @ h.mean(1), y),
    "a bag of instances": bag,
    "listwise ranking": lambda m, h, y: -(m.score(h.mean(1))[:, 0].log_softmax(0) * y.float().softmax(0)).sum(),
    "importance weights": lambda m, h, y: (
        m.score(h.mean(1)).view(-1).softmax(0) * F.cross_entropy(m.head(h.mean(1)), y, reduction="none")
    ).sum(),
}


@pytest.mark.parametrize(("length", "width"), [(6, 12), (6, B), (B, B), (2 * B, 2 * B)])
@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_recipe_gives_neither_sign_nor_verdict(case, length, width):
    assert embedded(CORRECT[case], length, width) == (False, None)


def test_a_reshape_that_is_undone_is_no_verdict():
    def grouped(m, h, y):
        return m.classify((h + m.layer(h.view(-1, B, m.width)).view_as(h)).mean(1), y)

    assert embedded(grouped, 6, 12) == (True, None)


def test_a_statistic_is_a_verdict_but_not_worth_a_trace():
    sign, leak = embedded(lambda m, h, y: m.classify(h.mean(1) + h.std(0).mean(), y), 6, 12)
    assert (sign, leak.kind, leak.operation) == (False, "statistic", "std")


@pytest.mark.parametrize("layer", ["lstm", "gru", "block"])
@pytest.mark.parametrize(("length", "samples"), [(6, (B,)), (B, (B,)), (6, (6, B))])
def test_time_first_batches_give_neither(layer, length, samples):
    def tag(m, tokens, labels):
        states = getattr(m, layer)(m.table(tokens))
        return m.classify((states if layer == "block" else states[0]).flatten(0, 1), labels.flatten())

    assert look(tag, (torch.randint(20, (length, B)), torch.randint(3, (length, B))), 12, samples) == (False, None)


def test_a_time_first_batch_in_a_layer_that_expects_rows_is_found():
    batch = torch.randint(20, (6, B)), torch.randint(3, (B,))
    sign, leak = look(lambda m, x, y: m.classify(m.lstm_by_rows(m.table(x))[0][-1], y), batch, 12)
    assert (sign, leak.kind, leak.module) == (True, "sequence", "lstm_by_rows")


def test_a_batch_of_another_size_than_was_counted_is_judged():
    batch = torch.randn(10, 6, 8), torch.arange(10) % 3
    assert look(lambda m, x, y: pooled(m, m.embed(x), y, 0), batch, 12)[1].operation == "softmax"


def test_a_short_batch_with_as_many_steps_as_were_counted_is_no_verdict():
    batch = torch.randint(20, (7, B)), torch.randint(3, (7,))
    assert look(lambda m, x, y: m.classify(m.lstm_by_rows(m.table(x))[0].mean(1), y), batch, 12)[1] is None


def test_stacked_views_with_as_many_steps_as_samples_are_no_verdict():
    batch = torch.randint(20, (2 * B, B)), torch.randint(3, (2 * B,))
    assert look(lambda m, x, y: m.classify(m.lstm_by_rows(m.table(x))[0].mean(1), y), batch, 12)[1] is None


def test_the_axis_that_is_followed_through_rearrangements_holds_the_samples():
    generator, followed = random.Random(0), 0
    for _ in range(300):
        owners = torch.arange(4).view(4, 1, 1).expand(4, generator.choice([2, 3, 4]), generator.choice([4, 6]))
        steps, tensors = [Step("", tuple(owners.shape))], [owners]
        for _ in range(4):
            order = generator.sample(range(3), 3)
            name = generator.choice(["permute", "reshape"])
            owners = owners.permute(order) if name == "permute" else owners.reshape([owners.shape[at] for at in order])
            steps.append(Step(name, tuple(owners.shape), steps[-1:], tuple(order)))
            tensors.append(owners)
        reading = follow(steps, {steps[0]: Axis(0)}, 4)
        for step, owners in zip(steps, tensors, strict=True):
            if (axis := reading.axes[step]) is None or any(each.step is step for each in reading.seen):
                break
            expected = torch.arange(step.shape[axis.position]) // axis.run % 4
            assert (owners.movedim(axis.position, -1) == expected).all()
            followed += 1
    assert followed > 900
