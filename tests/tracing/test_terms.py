"""Terms of the loss that carry no gradient, and the correct recipes that look like them."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from tracing.planted import Cases, blamed, findings_of

detached, correct = Cases(), Cases()


@detached
def detached_penalty(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.detach().square().mean()  # here
    return loss + 0.1 * penalty


@detached
def penalty_as_a_number(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.square().mean().item()  # here
    return loss + penalty


@detached
def scaled_number_beside_a_logged_one(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    net.logged = loss.item()
    penalty = float(h.square().mean())  # here
    return loss + 0.1 * penalty


@detached
def number_through_math(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.square().mean().item()  # here
    return loss + math.sqrt(penalty)


@detached
def numbers_summed_in_python(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = sum(p.norm().item() for p in net.parameters())  # here
    return loss + 1e-3 * penalty


@detached
def number_added_in_place(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.abs().mean().item()  # here
    loss += 0.5 * penalty
    return loss


@detached
def number_subtracted(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    entropy = h.var().item()  # here
    return loss - 0.01 * entropy


@detached
def penalty_in_numpy(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    array = h.detach().numpy()  # here
    return loss + np.abs(array).mean()


@detached
def penalty_in_numpy_as_a_tensor(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    array = h.detach().numpy()  # here
    return loss + torch.from_numpy(np.abs(array)).mean()


@detached
def weight_decay_from_data(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = torch.zeros(())
    for parameter in net.parameters():
        penalty += parameter.data.square().sum()  # here
    return loss + 1e-3 * penalty


@detached
def weight_decay_from_state_dict(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    weights = net.state_dict()  # here
    return loss + 1e-3 * sum(w.square().sum() for w in weights.values())


@detached
def penalty_under_no_grad(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    with torch.no_grad():  # here
        penalty = h.square().mean()
    return loss + penalty


@detached
def terms_gathered_in_a_new_tensor(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    extras = torch.tensor([h.square().mean(), h.abs().mean()])  # here
    return loss + extras.sum()


@detached
def terms_stacked(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    terms = {"task": loss, "size": h.square().mean().detach()}  # here
    return torch.stack(list(terms.values())).mean()


@detached
def terms_weighted_by_a_vector(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    terms = torch.stack([loss, h.square().mean().detach()])  # here
    return torch.dot(terms, torch.tensor([1.0, 0.1]))


@detached
def term_per_sample(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    penalty = h.detach().square().mean(1)  # here
    return (F.cross_entropy(logits, y, reduction="none") + penalty).mean()


@detached
def term_per_sample_under_a_mask(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    penalty = h.detach().square().mean(1)  # here
    mask = (y > 0).float()
    return ((F.cross_entropy(logits, y, reduction="none") + penalty) * mask).sum() / mask.sum()


@detached
def term_with_a_learned_weight(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.detach().square().mean()  # here
    return loss + penalty * torch.tensor(0.3).exp()


@detached
def error_rate(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    wrong = logits.argmax(1) != y  # here
    return loss + wrong.float().mean()


@detached
def count_of_active_units(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    active = h > 0  # here
    return loss + 0.01 * active.sum()


@detached
def gradient_penalty_without_a_graph(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    point = x.clone().requires_grad_()
    score = net.head(net.body(point).tanh()).sum()
    (slope,) = torch.autograd.grad(score, point, retain_graph=True)  # here
    return loss + (slope.norm(dim=1) - 1).square().mean()


@detached
def gradient_penalty_without_a_graph_at_detached_fakes(net, x, y):
    fake = net.head(x).repeat(1, 2)
    held = fake.detach()
    point = (x + held).div(2).requires_grad_()
    (slope,) = torch.autograd.grad(net.body(point).tanh().sum(), point)  # here
    return net.body(held).mean() - net.body(x).mean() + fake.square().mean() + slope.norm(dim=1).mean()


@detached
def term_wrapped_to_require_a_gradient(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = torch.tensor(h.square().mean().item(), requires_grad=True)  # here
    return loss + penalty


@detached
def distillation_with_the_student_detached(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    teacher = torch.randn(12, 3).softmax(1)
    student = logits.detach().log_softmax(1)  # here
    return loss + F.kl_div(student, teacher, reduction="batchmean")


@detached
def term_beside_a_detached_scale_of_the_same_value(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    scale = h.detach().std()
    penalty = h.detach().square().mean()  # here
    return loss / scale + penalty


@correct
def logging(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    net.logged = loss.item(), logits.detach().argmax(1), h.data.mean(), h.detach().numpy().std()
    return loss + 0.1 * h.square().mean()


@correct
def running_total_for_logging(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    net.total = 0.0
    net.total += loss.item()
    weight = min(1.0, len(x) / 100)
    return loss + weight * h.square().mean() + weight


@correct
def straight_through(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    hard = h + (h.sign() - h).detach()
    return loss + F.cross_entropy(net.head(hard), y)


@correct
def straight_through_in_the_loss(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    soft = h.sigmoid()
    return loss + ((soft > 0.5).float() - soft.detach() + soft).mean()


@correct
def straight_through_by_negation(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    soft = h.sigmoid()
    return loss + ((soft > 0.5).float() + (-soft).detach() + soft).mean()


@correct
def surrogate_with_the_value_of_a_metric(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    errors = (logits.argmax(1) != y).float().mean()
    return loss + (errors - loss).detach()


@correct
def hard_gumbel_softmax(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + (F.gumbel_softmax(logits, hard=True) * x[:, :3]).mean()


@correct
def self_distillation(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + F.kl_div(h[:, :3].log_softmax(1), logits.detach().softmax(1), reduction="batchmean")


@correct
def distillation_written_out(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    teacher = logits.detach().softmax(1)
    return loss + (teacher * (teacher.log() - h[:, :3].log_softmax(1))).sum(1).mean()


@correct
def distillation_with_its_constant_entropy(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    teacher = logits.detach().softmax(1)
    cross = -(teacher * h[:, :3].log_softmax(1)).sum(1).mean()
    return loss + cross + (teacher * teacher.log()).sum(1).mean()


@correct
def bootstrapped_target(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    with torch.no_grad():
        target = 1 + 0.9 * net.head(net.body(x.roll(1, 0))).max(1).values
    return loss + F.smooth_l1_loss(logits[:, 0], target)


@correct
def target_network(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    target = copy.deepcopy(net.body).requires_grad_(False)
    return loss + (h - target(x + 1)).square().mean()


@correct
def linear_critic_against_a_target(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    with torch.no_grad():
        target = net.head(net.body(x.roll(1, 0)))[:, 0]
    return loss + (logits[:, 0] - target).abs().mean()


@correct
def policy_gradient_with_a_baseline(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    policy = torch.distributions.Categorical(logits=logits)
    action = policy.sample()
    reward, value = (action == y).float(), h[:, 0]
    advantage = reward - value.detach()
    return loss - (policy.log_prob(action) * advantage).mean() + F.mse_loss(value, reward)


@correct
def clipped_policy_ratio(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    new = logits.log_softmax(1)[:, 0]
    ratio = (new - new.detach()).exp()
    return loss - torch.min(ratio * x[:, 0], ratio.clamp(0.8, 1.2) * x[:, 0]).mean()


@correct
def divergence_from_the_old_policy(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    with torch.no_grad():
        old = net.head(net.body(x)).log_softmax(1)[:, 0]
    return loss + 0.1 * (old - logits.log_softmax(1)[:, 0]).mean()


@correct
def log_sum_exp_by_hand(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    peak = logits.max(1, keepdim=True).values.detach()
    total = (logits - peak).exp().sum(1, keepdim=True).log() + peak
    return loss + (total - logits.gather(1, y[:, None])).mean()


@correct
def log_sum_exp_with_the_peak_as_a_number(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    peak = logits.max().item()
    return loss + ((logits - peak).exp().sum(1).log() + peak).mean()


@correct
def terms_balanced_by_their_size(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = h.square().mean()
    return loss / loss.detach() + penalty / penalty.item()


@correct
def focal_weights(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    each = F.cross_entropy(logits, y, reduction="none")
    return loss + ((1 - (-each.detach()).exp()) ** 2 * each).mean()


@correct
def pseudo_labels(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    confidence, labels = logits.detach().softmax(1).max(1)
    return loss + (F.cross_entropy(logits, labels, reduction="none") * (confidence > 0.3)).mean()


@correct
def gradient_penalty(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    point = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net.head(net.body(point).tanh()).sum(), point, create_graph=True)
    return loss + (slope.norm(dim=1) - 1).square().mean()


@correct
def physics_residual(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    point = torch.autograd.Variable(x.clone(), requires_grad=True)
    u = net.head(net.body(point).tanh())[:, 0]
    (first,) = torch.autograd.grad(u.sum(), point, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), point, create_graph=True)
    return loss + (second[:, 0] + u).square().mean()


@correct
def adversarial_examples(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    point = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(net.head(net.body(point)), y), point)
    return loss + F.cross_entropy(net.head(net.body(x + 0.1 * slope.sign())), y)


@correct
def critic_on_detached_fakes(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + net.head(h.detach()).mean() - net.head(x).mean()


@correct
def commitment_loss(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    codes = net.head.weight[torch.cdist(h, net.head.weight).argmin(1)]
    return loss + F.mse_loss(codes, h.detach()) + 0.25 * F.mse_loss(codes.detach(), h)


@correct
def gradient_scaled_by_mixing(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + (0.1 * h + 0.9 * h.detach()).mean()


@correct
def flooding(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return (loss - 0.1).abs() + 0.1


@correct
def reentrant_checkpoint(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + checkpoint(net.head, h, use_reentrant=True).square().mean()


@correct
def number_that_scales_before_a_constant_is_added(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    size = loss.item()
    loss = loss / (size + 1e-3)
    return loss + 0.5 * math.log(2 * math.pi)


@correct
def number_that_scales_beside_a_constant(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    size = loss.item()
    return loss / (size + 1e-3) + math.log(len(x))


@correct
def whole_numbers_beside_a_term_that_a_number_chooses(net, x, y):
    h = net.body(x)
    terms = [F.cross_entropy(net.head(h), y), F.multi_margin_loss(net.head(h), y)]
    choice = round(h.std().item()) % 2
    return terms[choice] + 7 - -1


@correct
def log_sum_exp_with_two_detaches(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    peak = logits.amax(1, keepdim=True)
    return loss + ((logits - peak.detach()).exp().sum(1).log() + peak.detach().squeeze(1)).mean()


@correct
def masked_divergence_estimate(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    with torch.no_grad():
        reference = net.head(net.body(x + 1)).log_softmax(1)[:, 0]
    gap = reference - logits.log_softmax(1)[:, 0]
    return loss + ((gap.exp() - gap - 1) * (y > 0)).mean()


@detached
def commitment_with_both_sides_detached(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    codes = net.head.weight[torch.cdist(h, net.head.weight).argmin(1)]
    loss = loss + F.mse_loss(codes, h.detach())
    return loss + 0.25 * F.mse_loss(codes.detach(), h.detach())  # here


@detached
def entropy_bonus_of_a_detached_policy(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    action = torch.distributions.Categorical(logits=logits).sample()
    bonus = torch.distributions.Categorical(logits=logits.detach()).entropy()  # here
    return loss + F.cross_entropy(logits, action) - 0.01 * bonus.mean()


@detached
def dice_term_of_thresholded_scores(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    hard = (h.sigmoid() > 0.5).float()  # here
    return loss + 1 - 2 * (hard * (x > 0)).sum() / (hard.sum() + (x > 0).sum())


@detached
def term_kept_on_a_module(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    net.extra = h.square().mean().detach()  # here
    return sum([loss, 0.1 * net.extra]) / 2


@detached
def term_accumulated_as_a_number_in_a_helper(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)

    def penalty():
        total = 0.0
        for column in h.T:
            total += column.var().item()  # here
        return total / 6

    return loss + 0.1 * penalty()


@detached
def term_behind_a_learned_uncertainty(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    log_variance = net.head.bias[0]
    penalty = h.square().mean().detach()  # here
    return loss + penalty + log_variance


@detached
def term_with_python_max(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    penalty = max(h.abs().max().item() - 0.1, 0.0)  # here
    return loss + penalty


@correct
def lagrange_multiplier(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    violation = h.square().mean() - 1
    multiplier = net.head.bias[0].exp()
    return loss + multiplier.detach() * violation - multiplier * violation.detach()


@correct
def running_baseline_as_a_number(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    reward = (logits.argmax(1) == y).float()
    baseline = 0.9 * 0.3 + 0.1 * reward.mean().item()
    return loss - (logits.log_softmax(1)[:, 0] * (reward - baseline)).mean()


@correct
def load_balancing(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    share = F.one_hot(logits.argmax(1), 3).float().mean(0)
    return loss + 3 * (share * logits.softmax(1).mean(0)).sum()


@correct
def mutual_information_with_a_corrected_gradient(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    joint, marginal = h[:, 0].mean(), h[:, 1].exp().mean()
    return loss - joint + marginal / marginal.detach()


@correct
def hardest_negative(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    gaps = torch.cdist(h, h + 1)
    hardest = gaps.detach().argmin(1)
    return loss + F.relu(gaps.diagonal() - gaps.gather(1, hardest[:, None])[:, 0] + 1).mean()


@correct
def margin_against_a_detached_score(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + F.relu(h[:, 0].mean() - h[:, 1].mean().detach() + 1)


@correct
def weight_chosen_by_a_comparison(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    weight = 0.5 if loss.item() > 1 else 0.1
    return loss + weight * h.square().mean() + weight


@correct
def root_of_a_squared_gap_to_a_target(net, x, y):
    h = net.body(x)
    logits = net.head(h)
    loss = F.cross_entropy(logits, y)
    return loss + (h.mean() - logits.mean().detach()).square().sqrt()


@detached
def rounded_term(net, x, y):
    h = net.body(x)
    steps = (4 * h).round()  # here
    return F.cross_entropy(net.head(h + (steps - h).detach()), y) + 0.1 * steps.abs().mean()


@detached
def term_of_a_division_that_rounds(net, x, y):
    bins = torch.div(net.body.weight, 0.1, rounding_mode="floor")  # here
    return F.cross_entropy(net.head(net.body(x)), y) + bins.var()


@detached
def term_under_a_root(net, x, y):
    h = net.body(x)
    penalty = h.detach().square().mean()  # here
    return (F.cross_entropy(net.head(h), y) + penalty).sqrt()


@correct
def distance_to_the_nearest_integer(net, x, y):
    h = net.body(x)
    return F.cross_entropy(net.head(h), y) + (h - h.round()).abs().mean() + (h - h.floor()).mean()


@correct
def rounded_target_with_its_constant(net, x, y):
    h = net.body(x)
    target = h.round()
    return F.cross_entropy(net.head(h), y) + (h.square() - 2 * h * target + target.square()).mean()


@correct
def rounding_with_a_backward_of_its_own(net, x, y):
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    h = net.body(x)
    return F.cross_entropy(net.head(h), y) + Round.apply(h).square().mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", detached)
def test_a_term_without_a_gradient_is_blamed_where_it_loses_it(case):
    assert "body.weight" in blamed(case, "detached-loss-term").subjects


@pytest.mark.parametrize("case", correct)
def test_a_correct_recipe_is_quiet(case):
    assert not findings_of(case)
