"""Where a real gradient becomes zero, and why."""

import pytest
import torch
import torch.nn.functional as F
from tracing.planted import blamed

CASES = []


def because(reason):
    return lambda case: CASES.append(pytest.param(case, reason, id=case.__name__))


@because("dead ReLU")
def dead_relu(net, x, y):
    h = net.body(x)
    h = F.relu(h - 100)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("dead ReLU")
def dead_relu_in_place(net, x, y):
    h = net.body(x)
    h = h - 100
    h.relu_()  # here
    return F.cross_entropy(net.head(x + h), y)


@because("dead ReLU")
def dead_relu_before_more_layers(net, x, y):
    h = net.body(x)
    h = torch.relu(h - 100)  # here
    h = F.dropout(h.tanh() * 2, 0.1)
    return F.cross_entropy(net.head(x + h), y)


@because("dead ReLU")
def dead_relu_squared(net, x, y):
    h = net.body(x)
    h = F.relu(h - 100)  # here
    h = h**2
    return F.cross_entropy(net.head(x + h), y)


@because("dead ReLU")
def dead_relu_before_a_second_relu(net, x, y):
    h = net.body(x)
    h = F.relu(h - 100)  # here
    h = F.relu(h * 2)
    return F.cross_entropy(net.head(x + h), y)


@because("dead ReLU")
def dead_relu_as_a_gate(net, x, y):
    h = net.body(x)
    gate = F.relu(h - 100)  # here
    h = gate * h
    return F.cross_entropy(net.head(x + h), y)


@because("softmax over one")
def softmax_over_one_element(net, x, y):
    h = net.body(x)
    h = h.unsqueeze(-1).softmax(-1)  # here
    h = h.squeeze(-1)
    return F.cross_entropy(net.head(x + h), y)


@because("softmax over one")
def log_softmax_over_one_element(net, x, y):
    h = net.body(x)
    h = F.log_softmax(h.mean(1, keepdim=True), dim=1)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("its sum")
def softmax_summed_over_its_own_dimension(net, x, y):
    h = net.body(x)
    h = h.softmax(1)  # here
    h = h.sum(1, keepdim=True)
    return F.cross_entropy(net.head(x + h), y)


@because("clamp")
def saturated_clamp(net, x, y):
    h = net.body(x)
    h = h.clamp(50, 60)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("clamp")
def clamp_with_bounds_swapped(net, x, y):
    h = net.body(x)
    h = h.clamp(min=1, max=-1)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("clamp")
def saturated_hardtanh(net, x, y):
    h = net.body(x)
    h = F.hardtanh(h + 50)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("saturated")
def saturated_sigmoid(net, x, y):
    h = net.body(x)
    h = torch.sigmoid(h + 200)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("saturated")
def saturated_tanh(net, x, y):
    h = net.body(x)
    h = torch.tanh(h + 50)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("by zero")
def times_zero(net, x, y):
    h = net.body(x)
    h = h * 0.0  # here
    return F.cross_entropy(net.head(x + h), y)


@because("by zero")
def times_an_empty_mask(net, x, y):
    h = net.body(x)
    mask = torch.zeros(6)
    h = h * mask  # here
    return F.cross_entropy(net.head(x + h), y)


@because("by zero")
def times_an_integer_division(net, x, y):
    h = net.body(x)
    h = (1 // 2) * h  # here
    h = h.tanh()
    return F.cross_entropy(net.head(x + h), y)


@because("by zero")
def dropout_of_everything(net, x, y):
    h = net.body(x)
    h = F.dropout(h, 1.0)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("mask")
def masked_everywhere(net, x, y):
    h = net.body(x)
    h = h.masked_fill(torch.ones(6, dtype=torch.bool), 0)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("mask")
def branch_never_taken(net, x, y):
    h = net.body(x)
    h = torch.where(x > 100, h, x)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("flat")
def rounded(net, x, y):
    h = net.body(x)
    h = torch.round(h * 4) / 4  # here
    return F.cross_entropy(net.head(x + h), y)


@because("flat")
def sign(net, x, y):
    h = net.body(x)
    h = h.sign()  # here
    return F.cross_entropy(net.head(x + h), y)


@because("flat")
def floor_division(net, x, y):
    h = net.body(x)
    h = torch.div(h, 0.1, rounding_mode="floor")  # here
    return F.cross_entropy(net.head(x + h), y)


@because("sample")
def drawn_with_normal(net, x, y):
    h = net.body(x)
    h = torch.normal(h, 1.0)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("sample")
def drawn_with_bernoulli(net, x, y):
    h = net.body(x)
    h = torch.bernoulli(h.sigmoid())  # here
    return F.cross_entropy(net.head(x + h), y)


@because("cancel")
def minus_itself(net, x, y):
    h = net.body(x)
    same = h.clone()
    h = h - same  # here
    return F.cross_entropy(net.head(x + h), y)


@because("cancel")
def divided_by_itself(net, x, y):
    h = net.body(x)
    h = h.exp()
    h = h / h  # here
    return F.cross_entropy(net.head(x + h), y)


@because("cancel")
def minus_its_mean_over_one_element(net, x, y):
    h = net.body(x)
    h = h.unsqueeze(-1)
    h = h - h.mean(-1, keepdim=True)  # here
    h = h.squeeze(-1)
    return F.cross_entropy(net.head(x + h), y)


@because("normalis")
def layer_norm_over_one_feature(net, x, y):
    h = net.body(x)
    h = F.layer_norm(h.unsqueeze(-1), (1,))  # here
    h = h.squeeze(-1)
    return F.cross_entropy(net.head(x + h), y)


@because("normalis")
def unit_length_in_one_dimension(net, x, y):
    h = net.body(x)
    h = F.normalize(h.unsqueeze(-1), dim=-1)  # here
    h = h.squeeze(-1)
    return F.cross_entropy(net.head(x + h), y)


@because("overwrit")
def overwritten_in_place(net, x, y):
    h = net.body(x)
    h = h.clone()
    h[:] = 1.0  # here
    return F.cross_entropy(net.head(x + h), y)


@because("hook")
def zeroed_by_a_hook(net, x, y):
    h = net.body(x)
    h = h * 2
    h.register_hook(torch.zeros_like)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("not used")
def sliced_away(net, x, y):
    h = net.body(x)
    h = torch.cat([x, h], 1)
    h = h[:, :6]  # here
    return F.cross_entropy(net.head(x + h), y)


@because("ReLU")
def dead_relu6(net, x, y):
    h = net.body(x)
    h = F.relu6(h - 100)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("saturated")
def gelu_far_below_zero(net, x, y):
    h = net.body(x)
    h = F.gelu(h - 100)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("saturated")
def softmax_at_a_tiny_temperature(net, x, y):
    h = net.body(x)
    h = (h * 1e9).softmax(1)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("clamp")
def maximum_with_a_larger_value(net, x, y):
    h = net.body(x)
    h = torch.max(h, x + 100)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("by zero")
def gate_that_stays_closed(net, x, y):
    h = net.body(x)
    gate = torch.zeros(6)
    h = torch.einsum("bi,i->bi", h, gate)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("added equally")
def instance_norm_removes_a_shift(net, x, y):
    h = net.body(x)
    h = x[:, :, None] * x[:, None] + h[:, :, None]
    h = F.instance_norm(h)[:, :, 0]  # here
    return F.cross_entropy(net.head(x + h), y)


@because("added equally")
def softmax_removes_a_shift(net, x, y):
    h = net.body(x)
    h = (x + h.mean(1, keepdim=True)).softmax(1)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("cancel")
def centred_and_then_averaged(net, x, y):
    h = net.body(x)
    h = h - h.mean(0)  # here
    h = h.mean(0)
    return F.cross_entropy(net.head(x + h), y)


@because("cancel")
def distance_to_itself(net, x, y):
    h = net.body(x)
    gap = h - h.clone()  # here
    h = gap.square()
    return F.cross_entropy(net.head(x + h), y)


@because("attention")
def attention_to_one_key(net, x, y):
    h = net.body(x)
    key = x[:, None]
    h = F.scaled_dot_product_attention(h[:, None], key, key)[:, 0]  # here
    return F.cross_entropy(net.head(x + h), y)


@because("not used")
def empty_selection(net, x, y):
    h = net.body(x)
    h = h[y > 5].sum(0)  # here
    return F.cross_entropy(net.head(x + h), y)


@because("replace")
def not_a_number_replaced(net, x, y):
    h = net.body(x)
    h = (h + torch.inf).nan_to_num(posinf=0.0)  # here
    return F.cross_entropy(net.head(x + h), y)


@pytest.mark.parametrize(("case", "reason"), CASES)
def test_the_operation_that_loses_the_gradient_is_blamed(case, reason):
    if case.__name__ == "overwritten_in_place" and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 builds another graph for this, and the line is a wrong guess")
    finding = blamed(case, "zero-gradient")
    assert "body.weight" in finding.subjects
    assert reason in finding.label
