"""Where the value goes on to the loss but the gradient does not."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tracing.planted import BODY, Cases, blamed

cut, switched_off, guessed, dropped = Cases(), Cases(), Cases(), Cases()


@cut
def detach_between_two_for_logging(net, x, y):
    h = net.body(x)
    net.before = h.detach().mean().item()
    h = h.tanh().detach()  # here
    net.after = h.detach().norm()
    return F.cross_entropy(net.head(h), y)


@cut
def detach_in_place(net, x, y):
    h = net.body(x).tanh()
    h.detach_()  # here
    return F.cross_entropy(net.head(h), y)


@cut
def data_attribute(net, x, y):
    h = net.body(x).data  # here
    return F.cross_entropy(net.head(h), y)


@cut
def weights_detached(net, x, y):
    weights = [p.detach() for p in net.body.parameters()]  # here
    h = F.linear(x, *weights)
    return F.cross_entropy(net.head(h), y)


@cut
def weights_from_state_dict(net, x, y):
    weights = net.body.state_dict()  # here
    h = torch.func.functional_call(net.body, weights, x)
    return F.cross_entropy(net.head(h), y)


@cut
def numpy_round_trip(net, x, y):
    array = net.body(x).detach().numpy()  # here
    h = torch.from_numpy(array)
    return F.cross_entropy(net.head(h), y)


@cut
def numpy_by_force(net, x, y):
    array = net.body(x).numpy(force=True)  # here
    h = torch.as_tensor(array)
    return F.cross_entropy(net.head(h), y)


@cut
def numpy_slice(net, x, y):
    array = net.body(x).detach().numpy()  # here
    h = torch.from_numpy(array[:, :])
    return F.cross_entropy(net.head(h), y)


@cut
def python_list(net, x, y):
    rows = net.body(x).tolist()  # here
    h = torch.tensor(rows)
    return F.cross_entropy(net.head(h), y)


@guessed
def python_list_into_legacy_constructor(net, x, y):
    rows = net.body(x).tolist()  # here
    h = torch.FloatTensor(rows)
    return F.cross_entropy(net.head(h), y)


@cut
def python_number(net, x, y):
    scale = net.body(x).mean().item()  # here
    h = x * scale
    return F.cross_entropy(net.head(h), y)


@cut
def new_tensor(net, x, y):
    h = net.body(x)
    h = torch.tensor(h)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def list_of_scalar_tensors(net, x, y):
    means = [column.mean() for column in net.body(x).T]
    h = x * torch.tensor(means)  # here
    return F.cross_entropy(net.head(h), y)


@guessed
def list_of_scalar_tensors_into_legacy_constructor(net, x, y):
    means = [column.mean() for column in net.body(x).T]
    h = x * torch.Tensor(means)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def new_parameter(net, x, y):
    h = net.body(x)
    h = nn.Parameter(h)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def new_variable(net, x, y):
    h = net.body(x)
    h = torch.autograd.Variable(h, requires_grad=True)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def detach_then_requires_grad(net, x, y):
    h = net.body(x).clone().detach()  # here
    h.requires_grad_(True)
    return F.cross_entropy(net.head(h), y)


@cut
def assigned_to_data(net, x, y):
    h = torch.zeros(12, 6)
    h.data = net.body(x)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def copied_into_data(net, x, y):
    h = torch.zeros(12, 6)
    h.data.copy_(net.body(x))  # here
    return F.cross_entropy(net.head(h), y)


@cut
def written_into_a_slice(net, x, y):
    h = torch.zeros(12, 6)
    h[:, :3] = net.body(x)[:, :3].detach()  # here
    return F.cross_entropy(net.head(h), y)


@cut
def argmax(net, x, y):
    scores = net.body(x)
    chosen = scores.argmax(1)  # here
    h = F.one_hot(chosen, 6).float()
    return F.cross_entropy(net.head(h), y)


@cut
def indices_of_topk(net, x, y):
    scores = net.body(x)
    _, chosen = scores.topk(6)  # here
    h = x.gather(1, chosen)
    return F.cross_entropy(net.head(h), y)


@cut
def comparison(net, x, y):
    mask = net.body(x) > 0  # here
    h = x * mask
    return F.cross_entropy(net.head(h), y)


@cut
def cast_to_integers(net, x, y):
    codes = (net.body(x) * 10).long()  # here
    h = codes / 10
    return F.cross_entropy(net.head(h), y)


@cut
def sample(net, x, y):
    posterior = torch.distributions.Normal(net.body(x), 1.0)
    h = posterior.sample()  # here
    return F.cross_entropy(net.head(h), y)


@cut
def categorical_sample(net, x, y):
    policy = torch.distributions.Categorical(logits=net.body(x))
    action = policy.sample()  # here
    h = F.one_hot(action, 6).float()
    return F.cross_entropy(net.head(h), y)


@cut
def deep_copy(net, x, y):
    twin = copy.deepcopy(net.body)  # here
    h = twin(x)
    return F.cross_entropy(net.head(h), y)


@cut
def loaded_into_a_twin(net, x, y):
    twin = nn.Linear(6, 6)
    twin.load_state_dict(net.body.state_dict())  # here
    h = twin(x)
    return F.cross_entropy(net.head(h), y)


@cut
def reentrant_checkpoint(net, x, y):
    h = checkpoint(net.body, x, use_reentrant=True)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def forward_hook(net, x, y):
    def keep(module, inputs, output):
        net.kept = output.detach()  # here

    net.body.register_forward_hook(keep)
    net.body(x)
    h = net.kept
    return F.cross_entropy(net.head(h), y)


@cut
def forward_pre_hook(net, x, y):
    net.head.register_forward_pre_hook(lambda module, inputs: inputs[0].detach())  # here
    h = net.body(x)
    return F.cross_entropy(net.head(h), y)


@cut
def detach_in_a_non_reentrant_checkpoint(net, x, y):
    def block(h):
        return net.head(h.detach())  # here

    return F.cross_entropy(checkpoint(block, net.body(x), use_reentrant=False), y)


@cut
def detach_in_a_reentrant_checkpoint(net, x, y):
    def block(h):
        h = net.body(h).detach()  # here
        return net.head(h)

    return F.cross_entropy(checkpoint(block, x.requires_grad_(), use_reentrant=True), y)


@cut
def straight_through_without_its_soft_half(net, x, y):
    soft = net.body(x)
    hard = (soft > 0).float()
    h = (hard - soft).detach()  # here
    return F.cross_entropy(net.head(h), y)


@cut
def detach_under_autocast(net, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        h = net.body(x).detach()  # here
        return F.cross_entropy(net.head(h), y)


@cut
def detach_beside_a_mask_from_the_same_value(net, x, y):
    h = net.body(x)
    kept = h.detach()  # here
    mask = h > 0
    h = kept * mask
    return F.cross_entropy(net.head(h), y)


@cut
def detach_beside_a_detached_scale(net, x, y):
    h = net.body(x)
    kept = h.detach()  # here
    scale = h.detach().std()
    h = kept / scale
    return F.cross_entropy(net.head(h), y)


@cut
def inner_gradient_without_a_graph(net, x, y):
    x.requires_grad_()
    energy = net.body(x).tanh().sum()
    (h,) = torch.autograd.grad(energy, x)  # here
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_block(net, x, y):
    with torch.no_grad():  # here
        h = net.body(x)
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_block_after_an_innocent_one(net, x, y):
    with torch.no_grad():
        x = x - x.mean()
    with torch.no_grad():  # here
        h = net.body(x)
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_after_the_layer(net, x, y):
    h = net.body(x)
    with torch.no_grad():  # here
        h = F.normalize(h)
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_decorator(net, x, y):
    @torch.no_grad()  # here
    def encode():
        return net.body(x)

    h = encode()
    return F.cross_entropy(net.head(h), y)


@switched_off
def inference_mode_block(net, x, y):
    with torch.inference_mode():  # here
        h = net.body(x)
    h = h.clone()
    return F.cross_entropy(net.head(h), y)


@switched_off
def inference_mode_decorator(net, x, y):
    @torch.inference_mode()  # here
    def encode():
        return net.body(x)

    h = encode().clone()
    return F.cross_entropy(net.head(h), y)


@switched_off
def set_grad_enabled_as_a_statement(net, x, y):
    torch.set_grad_enabled(False)  # here
    h = net.body(x)
    torch.set_grad_enabled(True)
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_around_a_switch_that_restores_it(net, x, y):
    with torch.no_grad():  # here
        with torch.enable_grad():
            x = x * 2
        h = net.body(x)
    return F.cross_entropy(net.head(h), y)


@switched_off
def no_grad_chosen_by_a_flag(net, x, y):
    mode = torch.no_grad if net.training else torch.enable_grad
    with mode():  # here
        h = net.body(x)
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_arithmetic(net, x, y):
    h = net.body(x)
    net.logged = h.mean().item()
    array = h.detach().numpy()  # here
    net.peak = h.max().item()
    h = torch.from_numpy(np.tanh(array) * 2)
    return F.cross_entropy(net.head(h), y)


@guessed
def python_arithmetic(net, x, y):
    h = net.body(x)
    spread = h.std().item()  # here
    net.logged = h.mean().item()
    h = x / (spread + 1e-3)
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_in_a_helper(net, x, y):
    def smooth(array):
        return np.cumsum(array, axis=1)

    array = net.body(x).detach().numpy()  # here
    h = torch.tensor(smooth(array))
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_arithmetic_into_legacy_constructor(net, x, y):
    array = net.body(x).detach().numpy()  # here
    h = torch.Tensor(array * 2)
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_result_converted_on_its_own_line(net, x, y):
    array = net.body(x).detach().numpy()  # here
    array = np.sort(array, axis=1)
    result = torch.from_numpy(array)
    h = result.float()
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_converted_inside_a_helper(net, x, y):
    def through_numpy(h):
        array = h.detach().numpy()  # here
        return torch.from_numpy(np.sort(array, axis=1))

    h = through_numpy(net.body(x))
    return F.cross_entropy(net.head(h), y)


@dropped
def result_overwritten(net, x, y):
    h = net.body(x)  # here
    h = x.tanh()
    return F.cross_entropy(net.head(h), y)


@dropped
def result_only_logged(net, x, y):
    h = net.body(x)  # here
    net.logged = h.detach().mean().item()
    return F.cross_entropy(net.head(x), y)


@dropped
def result_only_logged_without_a_detach(net, x, y):
    h = net.body(x)  # here
    net.logged = h.mean().item()
    return F.cross_entropy(net.head(x), y)


@dropped
def result_dropped_before_the_weights_are_logged(net, x, y):
    net.body(x)  # here
    net.norms = [p.norm() for p in net.body.parameters()]
    return F.cross_entropy(net.head(x), y)


@dropped
def result_gives_only_a_shape(net, x, y):
    h = net.body(x)  # here
    h = x + torch.zeros_like(h)
    return F.cross_entropy(net.head(h), y)


@dropped
def out_of_place_addition(net, x, y):
    h = x.clone()
    extra = net.body(x)
    h.add(extra)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def recurrent_state_detached_before_it_is_read(net, x, y):
    h = torch.zeros(12, 6)
    for _ in range(3):
        h = net.body(x + h).tanh()
        h = h.detach()  # here
    return F.cross_entropy(net.head(h), y)


@cut
def stored_in_a_buffer_without_its_history(net, x, y):
    net.register_buffer("memory", torch.zeros(12, 6))
    net.memory.copy_(net.body(x).detach())  # here
    h = net.memory
    return F.cross_entropy(net.head(h), y)


@cut
def generated_weights_assigned_as_a_parameter(net, x, y):
    layer = nn.Linear(6, 6, bias=False)
    layer.weight = nn.Parameter(net.body(x[:6]))  # here
    h = layer(x)
    return F.cross_entropy(net.head(h), y)


@cut
def indices_of_a_sort(net, x, y):
    order = net.body(x).argsort(1)  # here
    h = x.gather(1, order)
    return F.cross_entropy(net.head(h), y)


@cut
def boolean_index(net, x, y):
    keep = net.body(x).sigmoid() > 0.5  # here
    h = x.clone()
    h[keep] = 0
    return F.cross_entropy(net.head(h), y)


@cut
def multinomial(net, x, y):
    chosen = torch.multinomial(net.body(x).softmax(1), 1)  # here
    h = x.gather(1, chosen).expand(-1, 6)
    return F.cross_entropy(net.head(h), y)


@cut
def mask_made_with_where(net, x, y):
    gate = net.body(x).sigmoid()
    h = torch.where(gate > 0.5, x, 0.0)  # here
    return F.cross_entropy(net.head(h), y)


@cut
def tensor_filled_with_a_number(net, x, y):
    level = net.body(x).mean().item()  # here
    h = x + torch.full((12, 6), level)
    return F.cross_entropy(net.head(h), y)


@cut
def bernoulli_sample(net, x, y):
    gate = torch.distributions.Bernoulli(logits=net.body(x)).sample()  # here
    h = x * gate
    return F.cross_entropy(net.head(h), y)


@cut
def dictionary_detached_for_logging_and_then_used(net, x, y):
    outputs = {"h": net.body(x)}
    outputs = {key: value.detach().cpu() for key, value in outputs.items()}  # here
    h = outputs["h"]
    return F.cross_entropy(net.head(h), y)


@cut
def tensor_constructor_of_a_tensor(net, x, y):
    h = net.body(x)
    h = x.new_tensor(h)  # here
    return F.cross_entropy(net.head(h), y)


@guessed
def choice_made_in_python(net, x, y):
    chosen = int(net.body(x).mean(0).argmax())  # here
    h = x.roll(chosen, 1)
    return F.cross_entropy(net.head(h), y)


@guessed
def rows_made_in_a_python_loop(net, x, y):
    rows = []
    for row in net.body(x):
        values = row.tolist()  # here
        rows.append([max(value, 0.1) * 2 for value in values])
    h = torch.tensor(rows)
    return F.cross_entropy(net.head(h), y)


@guessed
def numpy_written_into_an_array(net, x, y):
    array = np.zeros((12, 6), dtype=np.float32)
    array[:] = net.body(x).detach().numpy()  # here
    h = torch.from_numpy(array)
    return F.cross_entropy(net.head(h), y)


@switched_off
def written_in_place_under_no_grad(net, x, y):
    h = x.clone()
    update = net.body(x)
    with torch.no_grad():  # here
        h += update
    return F.cross_entropy(net.head(h), y)


@dropped
def indexed_copy_written_to(net, x, y):
    h = x.clone()
    h[y > 0][:] = net.body(x)[y > 0]  # here
    return F.cross_entropy(net.head(h), y)


@dropped
def output_of_a_loop_overwritten(net, x, y):
    for layer in (net.body, torch.tanh):
        h = layer(x)  # here
    return F.cross_entropy(net.head(h), y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", cut)
def test_a_cut_is_an_error_on_its_line(case):
    finding = blamed(case, "no-gradient")
    assert (finding.severity, finding.subjects) == ("error", BODY)
    assert "probably" not in str(finding)


@pytest.mark.parametrize("case", switched_off)
def test_gradients_that_are_off_are_a_warning_on_the_switch(case):
    finding = blamed(case, "no-gradient")
    assert (finding.severity, finding.subjects) == ("warning", BODY)


@pytest.mark.parametrize("case", guessed)
def test_a_way_through_python_arithmetic_is_worded_as_a_guess(case):
    finding = blamed(case, "no-gradient")
    assert finding.severity == "warning"
    assert "probably" in finding.label


@pytest.mark.parametrize("case", dropped)
def test_a_dropped_result_is_blamed_and_not_its_logging(case):
    assert "dropped" in blamed(case, "no-gradient").message
