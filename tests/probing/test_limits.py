import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_gradguard.probing.api import investigate, probe
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture
from lightning_gradguard.probing.limits import Budget
from lightning_gradguard.probing.shrinking import is_expensive, smaller_calls


def reason_within(budget, target, *args):
    judgement = investigate(Call(target, args, {}, may_attach_inputs=True), budget)
    assert judgement.verdict == "inconclusive"
    return judgement.reason


def test_an_endless_forward_is_ended():
    def endless(x):
        while True:
            x.sin()

    assert "`max_seconds=0.05`" in reason_within(Budget(max_seconds=0.05), endless, torch.randn(3))


def test_too_many_weights_are_refused():
    assert "`max_elements=100`" in reason_within(Budget(max_elements=100), nn.Linear(10, 10), torch.randn(1, 10))


def test_memory_counts_while_it_is_held():
    def hoards(x):
        return torch.stack([x.sin() for _ in range(200)])

    def lets_go(x):
        for _ in range(200):
            x = x + 1
        return x

    x = torch.randn(100, requires_grad=True)
    assert "more memory" in reason_within(Budget(max_elements=500), hoards, x)
    assert investigate(Call(lets_go, (x,), {}), Budget(max_elements=500)).verdict == "passed"


def test_only_an_expensive_call_is_shrunk():
    class FewSamples(nn.Linear):
        def forward(self, x):
            assert len(x) == 3
            return super().forward(x)

    assert probe(FewSamples(256, 256), torch.randn(1024, 256)).verdict == "passed"
    assert "AssertionError" in probe(FewSamples(8, 8), torch.randn(32, 8)).reason


def test_a_target_that_needs_its_whole_input_gets_it():
    class WholeBatch(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(1024, 256))

    layer, x = WholeBatch(256, 256), torch.randn(1024, 256)
    assert is_expensive(Call(layer, (x,), {}))
    assert probe(layer, x).verdict == "passed"


def test_the_batch_axis_is_the_one_that_the_arguments_share():
    call = Call(torch.add, (torch.randn(50, 16, 4), torch.arange(16)), {"lengths": list(range(16)), "scale": 2})
    smaller = next(smaller_calls(call))
    assert [tensor.shape for tensor in smaller.args] == [(50, 3, 4), (3,)]
    assert smaller.kwargs == {"lengths": [0, 1, 2], "scale": 2}


def test_a_packed_sequence_is_repacked_with_its_state():
    x, lengths = torch.randn(5, 6, 2, requires_grad=True), torch.tensor([2, 5, 1, 4, 3, 5])
    call = Call(nn.GRU(2, 4), (pack_padded_sequence(x, lengths, enforce_sorted=False), torch.zeros(1, 6, 4)), {})
    packed, state = next(smaller_calls(call)).args
    padded, kept = pad_packed_sequence(packed)
    assert (kept.tolist(), state.shape, packed.data.requires_grad) == ([2, 5, 1], (1, 3, 4), True)
    assert torch.equal(padded[:, 1], x[:, 1])


def test_capture_prefers_a_call_with_gradients_and_keeps_its_values():
    relu, x = nn.ReLU(inplace=True), torch.tensor([-1.0, 1.0], requires_grad=True)
    with Capture(relu, max_elements=10) as capture:
        with torch.no_grad():
            relu(torch.zeros(2))
        relu(x * 1)
        relu(x * 2)
    (kept,) = capture.call.args
    assert (kept.tolist(), kept.requires_grad) == ([-1, 1], True)


def test_capture_cuts_or_refuses_an_input_that_is_too_large():
    tanh = nn.Tanh()
    with Capture(tanh, max_elements=30) as roomy, Capture(tanh, max_elements=5) as tight:
        tanh(torch.zeros(100, 10))
    assert roomy.call.args[0].shape == (3, 10)
    assert tight.call is None
    assert "`max_elements=5`" in tight.obstacle
