"""What the loss is given: each fault on its line within ten batches, and silence on the recipes that resemble it."""

import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, collector, marked_line, only, skipped, status_of, watch, with_loss
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_gradguard import GradGuard, LossInputs

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

INPUTS, wrong_input = collector()
BROADCASTS, broadcast = collector()
RANGES, out_of_range = collector()
CORRECT, correct = collector()


def tags(x):
    return (x[:, :3] > 0).float()


def dice(probabilities, mask):
    return 1 - 2 * (probabilities * mask).sum() / (probabilities.sum() + mask.sum())


def frames(model, x):
    return model(x).view(4, 4, 3).log_softmax(2)


@wrong_input
def softmax_twice(model, x, y):
    probabilities = model(x).softmax(1)  # here
    return F.cross_entropy(probabilities.t().t() / 2, y, label_smoothing=0.1)


@wrong_input
def mean_of_softmaxes_into_cross_entropy(model, x, y):
    members = [model(each).softmax(1) for each in (x, x + 0.1)]  # here
    return F.cross_entropy(torch.stack(members).mean(0), y)


@wrong_input
def softmax_into_a_written_out_cross_entropy(model, x, y):
    scores = model(x).softmax(1)  # here
    return (scores.logsumexp(1) - scores.gather(1, y[:, None])[:, 0]).mean()


@wrong_input
def sigmoid_twice(model, x, y):
    scores = model(x).sigmoid()  # here
    return F.binary_cross_entropy_with_logits(scores, tags(x))


@wrong_input
def probabilities_into_nll(model, x, y):
    return F.nll_loss(model(x).softmax(1), y)  # here


@wrong_input
def raw_scores_into_nll(model, x, y):
    return F.nll_loss(model(x), y)  # here


@wrong_input
def raw_scores_picked_by_hand(model, x, y):
    return -model(x)[torch.arange(len(y)), y].mean()  # here


@wrong_input
def probabilities_into_kl(model, x, y):
    return F.kl_div(model(x).softmax(1), x[:, :3].softmax(1), reduction="batchmean")  # here


@wrong_input
def raw_scores_into_kl_with_log_targets(model, x, y):
    return F.kl_div(model(x), x[:, :3].log_softmax(1), reduction="batchmean", log_target=True)  # here


@wrong_input
def raw_scores_into_ctc(model, x, y):
    return F.ctc_loss(model(x).view(4, 4, 3), torch.ones(4, 1).long(), [4] * 4, [1] * 4)  # here


@wrong_input
def signs_into_binary_cross_entropy(model, x, y):
    return F.binary_cross_entropy_with_logits(model(x), 2 * tags(x) - 1)  # here


@wrong_input
def masks_of_255_into_a_written_out_cross_entropy(model, x, y):
    p, mask = model(x).sigmoid(), 255 * tags(x)
    positive = mask * p.log()  # here
    return -(positive + (1 - mask) * (1 - p).log()).mean()


@wrong_input
def masks_of_255_into_dice(model, x, y):
    p, mask = model(x).sigmoid(), 255 * tags(x)
    return 1 - 2 * (p * mask).sum() / (p.sum() + mask.sum())  # here


@wrong_input
def zeros_into_soft_margin(model, x, y):
    return F.soft_margin_loss(model(x), tags(x))  # here


@wrong_input
def all_but_one_class_ignored(model, x, y):
    return F.cross_entropy(model(x), (x[:, 0] > -0.7).long(), ignore_index=0)  # here


@wrong_input
def most_samples_lose_their_answer(model, x, y):
    labels = torch.stack([y, (y + 1) % 3], 1).masked_fill(torch.arange(16)[:, None] > 2, -100)
    return F.cross_entropy(torch.stack([model(x), model(-x)], 2), labels)  # here


@wrong_input
def too_few_frames(model, x, y):
    return F.ctc_loss(frames(model, x), torch.ones(4, 3).long(), [4] * 4, [3, 3, 3, 1], zero_infinity=True)  # here


@broadcast
def column_against_row(model, x, y):
    return (model(x)[:, :1] - x[:, 0]).abs().mean()  # here


@broadcast
def row_against_column_in_torchs_loss(model, x, y):
    return F.mse_loss(model(x)[:, 0], x[:, :1])  # here


@broadcast
def weights_in_a_column(model, x, y):
    return (F.cross_entropy(model(x), y, reduction="none") * x[:, :1].abs()).mean()  # here


@broadcast
def target_computed_without_gradients(model, x, y):
    value = model(x)[:, :1]
    with torch.no_grad():
        goal = x[:, 0] + 0.9 * value  # here
    return F.smooth_l1_loss(value, goal)


@out_of_range
def sigmoid_for_standardised_targets(model, x, y):
    prediction = model(x).sigmoid()  # here
    return (x[:, :3].t() - prediction.t()).square().mean().sqrt()


@out_of_range
def tanh_scaled_too_little(model, x, y):
    prediction = model(x).tanh()  # here
    return F.l1_loss(5 * prediction + 100, 100 + 20 * x[:, :3])


@out_of_range
def clamp_at_the_end(model, x, y):
    prediction = model(x).clamp(0, 1)  # here
    return F.huber_loss(prediction, x[:, :3])


@correct
def log_softmax_twice(model, x, y):
    return F.cross_entropy(model(x).log_softmax(1), y)


@correct
def bounded_logits(model, x, y):
    return F.cross_entropy(30 * model(x).sigmoid(), y)


@correct
def probabilities_as_the_target(model, x, y):
    return F.cross_entropy(model(x), model(x + 0.1).softmax(1))


@correct
def nll_loss_only_picks(model, x, y):
    scores = model(x)
    picked = -F.nll_loss(scores.softmax(1), y, reduction="none")
    return (1 - picked**0.7).mean() + F.nll_loss(scores, y) + scores.logsumexp(1).mean()


@correct
def focal_loss(model, x, y):
    logs = model(x).log_softmax(1)
    return F.nll_loss((1 - logs.exp()) ** 2 * logs, y)


@correct
def distillation(model, x, y):
    return F.kl_div((model(x) / 2).log_softmax(1), x[:, :3].softmax(1), reduction="batchmean")


@correct
def missing_labels_masked_afterwards(model, x, y):
    labels = tags(x).masked_fill(x[:, 3:6] > 0.5, -1)
    return F.binary_cross_entropy_with_logits(model(x), labels, reduction="none")[labels >= 0].mean()


@correct
def missing_labels_without_weight(model, x, y):
    labels = tags(x).masked_fill(x[:, 3:6] > 0.5, 255)
    return F.binary_cross_entropy_with_logits(model(x), labels, weight=(labels < 2).float())


@correct
def nothing_selected(model, x, y):
    scores = model(x)
    picked = scores[0].log_softmax(0).gather(0, y[0])
    return F.l1_loss(scores[y > 5], x[y > 5, :3], reduction="sum") - picked


@correct
def first_class_beside_a_little_padding(model, x, y):
    return F.cross_entropy(model(x), torch.zeros_like(y).masked_fill(torch.arange(16) > 13, -100))


@correct
def weighted_dice(model, x, y):
    return dice(model(x).sigmoid(), 5 * tags(x))


@correct
def proper_dice(model, x, y):
    return dice(model(x).sigmoid(), tags(x))


@correct
def expected_value(model, x, y):
    return F.mse_loss((model(x).softmax(1) * torch.tensor([0.0, 0.0, 255.0])).sum(1), 255 * tags(x)[:, 0])


@correct
def short_answer_to_a_long_prompt(model, x, y):
    labels = F.pad(y[:, None], (30, 0), value=-100)
    return F.cross_entropy(model(x)[:, None].expand(-1, 31, -1).flatten(0, 1), labels.flatten())


@correct
def enough_frames(model, x, y):
    return F.ctc_loss(frames(model, x), torch.ones(4, 2).long(), torch.full((4,), 4), torch.full((4,), 2))


@correct
def pairwise_ranking(model, x, y):
    scores = model(x)[:, :1]
    return F.softplus((scores - scores[:, 0]) * (x[:, :1] - x[:, 0]).sign()).mean()


@correct
def nearest_target(model, x, y):
    return (model(x)[:, :1] - x[:, 0]).abs().amin(1).mean()


@correct
def kernel_density(model, x, y):
    return -(-(model(x)[:, :1] - x[:, 0]).square()).exp().mean(1).log().mean()


@correct
def as_many_levels_as_rows(model, x, y):
    return (model(x)[:, :1] - torch.linspace(0, 1, 16)).square().mean()


@correct
def rescaled_sigmoid(model, x, y):
    return F.mse_loss(model(x).sigmoid() * torch.tensor([8.0, 9.0, 10.0]) - 4, x[:, :3])


@correct
def bounded_correction_to_the_input(model, x, y):
    return (x[:, :3] * 10 + model(x).tanh() - (x[:, :3] * 10 + 0.2 * x[:, 3:6])).square().mean()


@correct
def mask_on_a_signal(model, x, y):
    return F.mse_loss(model(x).sigmoid() * (x[:, :3] + x[:, 3:6]), x[:, :3])


@correct
def padding_outside_the_range_is_masked(model, x, y):
    targets = x[:, :3].abs().masked_fill(x[:, 3:6] > 0, -9)
    return (F.mse_loss(model(x).relu(), targets, reduction="none") * (targets >= 0)).mean()


def found(loss, **arguments):
    return only(alerts(watch(LossInputs(), with_loss(loss), steps=10, **arguments)))


@pytest.mark.parametrize(
    ("code", "loss"),
    [
        pytest.param(code, *each.values, id=each.id)
        for code, cases in {"loss-input": INPUTS, "loss-broadcast": BROADCASTS, "output-range": RANGES}.items()
        for each in cases
    ],
)
def test_a_fault_gets_its_line_within_ten_batches(code, loss):
    finding = found(loss)
    assert (finding.code, finding.location.line) == (code, marked_line(loss))


@pytest.mark.parametrize("loss", CORRECT)
def test_a_correct_recipe_passes(loss):
    assert str(status_of(watch(LossInputs(), with_loss(loss), steps=12))) == "passed"


def test_the_targets_are_given_in_the_units_of_the_activation():
    def loss(model, x, y):
        return F.mse_loss(10 * model(x).tanh() + 100, 100 + 30 * x[:, :3].sign())

    assert "cannot reach 100%" in (finding := found(loss)).message
    assert finding.notes[0].startswith("it gives -1 to 1; the targets range from -3 to 3, once")


def test_one_batch_without_targets_is_no_fault():
    def loss(model, x, y):
        return F.cross_entropy(model(x), y.masked_fill(torch.tensor(model.global_step == 0), -100), reduction="sum")

    assert alerts(watch(LossInputs(), with_loss(loss), steps=12)) == []


def test_a_fault_that_begins_later_is_found_and_resolves():
    def loss(model, x, y):
        return (softmax_twice if 5 < model.global_step < 30 else log_softmax_twice)(model, x, y)

    finding = only(alerts(watch(LossInputs(), with_loss(loss), steps=120)))
    assert (finding.location.line, finding.resolved_step) == (marked_line(softmax_twice), 109)


def test_without_tracing_it_is_found_without_its_line():
    assert only(alerts(watch(GradGuard(trace=False), with_loss(raw_scores_into_nll), steps=10))).location is None


def test_an_error_that_it_explains_makes_it_an_error():
    def loss(model, x, y):
        return F.ctc_loss(frames(model, x), torch.ones(4, 3).long(), [4] * 4, [3] * 4, zero_infinity=True)

    guard = watch(GradGuard(action="stop"), model := with_loss(loss), steps=80)
    assert (only(guard.findings).code, only(guard.findings).severity, model.global_step) == ("loss-input", "error", 50)


def test_it_does_not_swallow_a_fault_on_another_line():
    class Model(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x).round())

    guard = watch(GradGuard(), with_loss(sigmoid_for_standardised_targets, Model), steps=60)
    assert [finding.code for finding in alerts(guard)] == ["output-range", "zero-gradient"]


def test_a_checkpointed_loss_is_not_run_again_and_not_passed():
    calls = []

    def loss(model, x, y):
        return checkpoint(lambda scores: calls.append(1) or F.nll_loss(scores, y), model(x), use_reentrant=False)

    assert "checkpointed" in skipped(watch(LossInputs(), with_loss(loss), steps=5))
    assert len(calls) == 10


class Direct(ManualClassifier):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


def test_after_a_direct_backward_it_says_what_it_could_not_read():
    assert "freed" in skipped(watch(LossInputs(), with_loss(raw_scores_into_nll, Direct), steps=5))
    assert only(alerts(watch(LossInputs(), with_loss(sigmoid_twice, Direct), steps=5))).code == "loss-input"


def test_operators_that_take_a_number_are_read_like_the_others():
    def loss(model, x, y):
        errors = torch.ops.aten.mul.Scalar(torch.ops.aten.sub.Scalar(model(x), 1.0), 0.5)
        return errors.square().mean()

    assert watch(LossInputs(), with_loss(loss), steps=3).findings == []
