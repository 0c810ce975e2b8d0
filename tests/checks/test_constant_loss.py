import math

import pytest
import torch
from kit import (
    Classifier,
    ManualClassifier,
    alerts,
    classification,
    fit,
    loader,
    marked_line,
    only,
    optimized_by,
    scheduled,
    skipped,
    watch,
    with_loss,
)
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_gradguard import ConstantLoss, GradGuard


class Scripted(Classifier):
    """Really trains, but its loss has the value `curve(step)`."""

    def __init__(self, curve):
        super().__init__()
        self.curve = curve

    def loss(self, batch):
        loss = super().loss(batch)
        return loss - loss.detach() + self.curve(self.global_step)


def noise(size=0.01):
    return size * torch.randn(()).item()


def findings(model, steps=140, **arguments):
    return watch(ConstantLoss(), model, steps=steps, **arguments).findings


def random_labels():
    return loader(torch.randn(3000, 8), torch.randint(3, (3000,)))


@pytest.mark.parametrize("value", [0.75, 0.0])
def test_a_loss_that_is_constant_from_the_start_is_a_warning(value):
    finding = only(findings(Scripted(lambda step: value), steps=60))
    assert (finding.code, finding.severity) == ("constant-loss", "warning")
    assert f"has been {value:g} on every batch" in finding.message


def test_accumulation_does_not_change_the_reported_value():
    assert "0.75" in only(findings(Scripted(lambda step: 0.75), steps=80, accumulate_grad_batches=4)).message


def test_flatness_alone_is_info():
    finding = only(findings(Scripted(lambda step: 0.4 + noise())))
    assert (finding.code, finding.severity) == ("constant-loss", "info")


def test_a_flat_loss_at_the_log_of_the_class_count_is_a_warning():
    finding = only(findings(Classifier(), data=random_labels()))
    assert finding.severity == "warning"
    assert "chance for 3 classes" in finding.message


def test_a_flat_loss_whose_weights_barely_move_is_a_warning():
    class Model(Scripted):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-7)

    finding = only(findings(Model(lambda step: 0.4 + noise())))
    assert finding.severity == "warning"
    assert "weights barely move" in finding.message


def test_a_late_collapse_that_recovers_and_returns_is_two_findings():
    def curve(step):
        return 2.0 if 150 <= step < 250 or step >= 320 else 0.2 + 1.8 * 0.9**step + noise()

    first, second = findings(Scripted(curve), steps=410)
    assert 150 < first.step < 250 <= first.resolved_step < 320 < second.step
    assert "since step 150" in first.message
    assert second.resolved_step is None


def test_a_flat_start_is_resolved_when_learning_begins():
    finding = only(findings(Scripted(lambda step: 1.0986 * 0.97 ** max(0, step - 150) + noise()), steps=230))
    assert finding.step < 150 < finding.resolved_step


@pytest.mark.parametrize(
    "curve",
    [
        lambda step: 0.3 + 0.9**step + noise(),
        lambda step: max(0.3, 1 - step / 30),
        lambda step: max(0.0, 1 - step / 30),
        lambda step: noise(1),
        lambda step: 1 - step / 3000 + noise(0.001),
    ],
    ids=["noisy-plateau", "exact-plateau", "margin-satisfied", "policy-loss", "slow-descent"],
)
def test_silent_on_the_curves_of_correct_training(curve):
    assert findings(Scripted(curve)) == []


def test_silent_during_a_warm_up():
    assert findings(scheduled(lambda step: step / 1e6)) == []


def test_silent_on_adversarial_losses():
    class Model(Scripted, ManualClassifier):
        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.encoder, self.head)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    assert findings(Model(lambda step: 0.693 + noise())) == []


@pytest.mark.parametrize("name", ["train_loss", "retrieval_loss"])
def test_a_loss_that_is_logged_but_not_returned_is_watched(name):
    class Model(Scripted, ManualClassifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log(name, loss)
            self.log("val_loss", noise())
            self.zero_grad()
            loss.backward()
            self.optimizers().step()

    assert f"`{name}` has been 0.75" in only(findings(Model(lambda step: 0.75), steps=60)).message


def test_the_loss_given_to_manual_backward_is_watched():
    class Model(Scripted, ManualClassifier):
        pass

    assert "0.75" in only(findings(Model(lambda step: 0.75), steps=60)).message


class Measured(Classifier):
    """Its loss falls; its accuracy is zero throughout if `broken`."""

    def __init__(self, broken, call="forward"):
        super().__init__()
        self.broken, self.call = broken, call
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def training_step(self, batch, batch_idx):
        x, y = batch
        guesses = (y + 1) % 3 if self.broken else self(x).argmax(1)
        getattr(self.accuracy, self.call)(guesses, y)
        self.log("hits", (guesses == y).float().mean())
        return self.loss(batch)


@pytest.mark.parametrize("broken", [True, False], ids=["stuck", "rising"])
@pytest.mark.parametrize("monitor", ["hits", "accuracy", None], ids=["logged-name", "attribute-name", "metric"])
def test_monitor_watches_that_value_instead_of_the_loss(monitor, broken):
    model = Measured(broken)
    check = watch(ConstantLoss(monitor=monitor or model.accuracy), model, steps=130)
    assert [f"`{monitor or 'MulticlassAccuracy'}` has been 0 " in f.message for f in check.findings] == [True] * broken


def test_a_metric_that_is_only_updated_is_watched_and_left_as_it_is():
    model = Measured(broken=True, call="update")
    assert only(watch(ConstantLoss(monitor=model.accuracy), model, steps=300).findings).code == "constant-loss"
    assert model.accuracy.update_count == 300


@pytest.mark.parametrize(("name", "severity"), [("accuracy", "info"), ("train_loss", "warning")])
def test_only_a_monitored_loss_is_compared_with_the_loss_of_chance(name, severity):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            self.log(name, torch.tensor(3.0).log() + 0.001 * (-1) ** batch_idx)
            return self.loss(batch)

    assert only(watch(ConstantLoss(monitor=name), Model(), steps=120).findings).severity == severity


def test_a_value_logged_once_is_not_taken_for_a_constant_one():
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            if self.global_step == 0:
                self.log("score", 0.5)
            return self.loss(batch)

    assert watch(ConstantLoss(monitor="score"), Model(), steps=70).findings == []


def test_a_monitored_name_that_is_never_logged_is_skipped_not_passed(capsys):
    fit(Classifier(), ConstantLoss(monitor="acuracy"), steps=5)
    assert "ConstantLoss: skipped (no finite value of `acuracy` was logged)" in capsys.readouterr().err


def test_a_triplet_loss_is_constant_because_another_optimizer_is_stepped():
    class Model(ManualClassifier):
        def __init__(self):
            super().__init__()
            del self.head
            self.optimizer = torch.optim.Adam(nn.Linear(8, 16).parameters())

        def training_step(self, batch, batch_idx):
            loss = nn.functional.triplet_margin_loss(*map(self.encoder, batch))
            self.optimizer.zero_grad()
            self.manual_backward(loss)
            self.optimizer.step()
            return loss

    guard = watch(GradGuard(), Model(), steps=80, data=loader(*torch.randn(3, 16, 8)))
    finding = only(alerts(guard))
    assert (finding.code, finding.severity) == ("stale-weights", "error")
    assert "the optimizer that is stepped holds other objects" in finding.message
    assert any("constant-loss" in note for note in finding.notes)


def test_a_flat_loss_at_the_targets_variance_is_a_warning():
    class Model(Classifier):
        def loss(self, batch):
            return nn.functional.mse_loss(self(batch[0]), batch[1])

    guard = watch(ConstantLoss(), Model(), steps=140, data=loader(torch.randn(3000, 8), 3 * torch.randn(3000, 3)))
    assert "variance" in str(only(alerts(guard)))


def test_chance_is_found_when_the_head_is_not_the_last_parameter():
    model = Classifier()
    encoder = model.encoder
    del model.encoder
    model.encoder = encoder
    guard = watch(ConstantLoss(), model, steps=140, data=loader(torch.randn(3000, 8), torch.randint(3, (3000,))))
    assert "chance for 3 classes" in only(alerts(guard)).message


def test_a_late_collapse_to_chance_with_noise_is_found():
    class Model(Classifier):
        def loss(self, batch):
            x, y = batch
            return super().loss((x, torch.randint_like(y, 3) if self.global_step >= 150 else y))

    assert only(alerts(watch(ConstantLoss(), Model(), steps=600))).code == "constant-loss"


def test_a_loss_that_only_learns_the_mean_of_its_targets_is_found():
    class Model(Classifier):
        def loss(self, batch):
            return (self(batch[0])[:, :1] - batch[1]).square().mean()

    x = torch.randn(3200, 8)
    finding = only(alerts(watch(ConstantLoss(), Model(), steps=400, data=loader(x, 5 + x[:, 0], batch_size=64))))
    assert "compare every prediction with every target" in finding.label


def test_a_few_steps_of_a_long_accumulation_are_too_few_to_call_a_loss_flat():
    assert watch(ConstantLoss(), Classifier(), steps=300, accumulate_grad_batches=30).findings == []


def test_slow_but_steady_learning_is_quiet():
    model = optimized_by(lambda parameters: torch.optim.SGD(parameters, lr=2e-3))
    assert alerts(watch(ConstantLoss(), model, steps=200, data=classification(rows=512, batch_size=256))) == []


@pytest.mark.parametrize(
    ("outputs", "errors", "quiet"),
    [
        ("right", 0, False),
        ("right", 1.5, True),
        ("alike", 1.5, False),
        ("alike", 3, True),
        ("random", 3, False),
        ("random", 5, True),
    ],
)
@pytest.mark.parametrize("kind", ["classes", "soft", "binary", "numbers"])
def test_the_outputs_decide_how_clear_a_slow_fall_must_be(kind, outputs, errors, quiet):
    chance = {"binary": math.log(2), "numbers": 1}.get(kind, math.log(4))

    class Slow(Classifier):
        def loss(self, batch):
            labels = torch.arange(256) % 4
            truth = nn.functional.one_hot(labels).float()
            signs = truth[:, :1] + truth[:, 1:2] - truth[:, 2:3] - truth[:, 3:]
            unrelated = 1 - 2.0 * (torch.arange(256) // 4 % 2)[:, None]
            size, pattern = {"right": (0.01, 1), "alike": (0.01, unrelated), "random": (0.2, unrelated)}[outputs]
            link = self(batch[0]).mean()
            scores = size * pattern * (truth if kind in ("classes", "soft") else signs) + (link - link.detach())
            if kind in ("classes", "soft"):
                loss = nn.functional.cross_entropy(scores, labels if kind == "classes" else truth)
            elif kind == "binary":
                loss = nn.functional.binary_cross_entropy_with_logits(scores, (signs + 1) / 2)
            else:
                loss = nn.functional.mse_loss(scores, signs)
            # This noise has no trend, and the standard error of a fall over 120 steps is 0.316 of its size.
            step = self.global_step
            change = 0.01 * ((1, -1, -1, 1)[step % 4] - errors * 0.316 * (step - 80) / 120)
            return loss + (chance * (1 + change) - loss.item())

    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=1e-3), Slow)
    assert len(alerts(watch(ConstantLoss(), model, steps=140))) == (not quiet)


def test_a_flat_loss_that_is_not_judged_is_not_passed(capsys):
    noise = loader(torch.randn(3200, 8), torch.randint(3, (3200,)))
    assert watch(ConstantLoss(), scheduled(lambda step: (step + 1) / 4000), steps=160, data=noise).findings == []
    assert "skipped (the loss is flat, but the learning rate is still warming up)" in capsys.readouterr().err


def test_a_warm_up_over_steps_that_advances_by_epochs_is_named():
    finding = only(
        alerts(watch(ConstantLoss(), scheduled(lambda step: (step + 1) / 4000, interval="epoch"), steps=160))
    )
    assert '"interval": "step"' in finding.hint


def test_accumulation_does_not_put_off_the_verdict():
    class Unrelated(Classifier):
        def loss(self, batch):
            return super().loss((batch[0], torch.randint(3, (16,))))

    check = ConstantLoss()
    fit(Unrelated(), check, steps=8 * 75, accumulate_grad_batches=8, data=classification(rows=640))
    assert "for 60 steps" in only(alerts(check)).message


def test_a_flat_loss_that_cannot_be_compared_with_chance_is_not_called_normal():
    class Unknown(Classifier):
        def loss(self, batch):
            return 3 + self(batch[0]).sin().mean() * 1e-3 + 0.1 * torch.rand(())

    check = ConstantLoss()
    fit(Unknown(), check, steps=140)
    assert "normal" not in only(check.findings).hint
    assert "constant guess" in skipped(check)


@pytest.mark.parametrize("first_excess", [0, 1])
@pytest.mark.parametrize("centred", [False, True])
def test_scores_that_are_alike_for_all_samples_are_named_under_a_loss_with_no_known_chance(centred, first_excess):
    class Overlap(Classifier):
        def loss(self, batch):
            scores = self(batch[0] if centred else 1 + 0.03 * batch[0])
            level = 1 + first_excess * (self.global_step == 0)
            return level + 1e-3 * scores.softmax(1).mean(0).square().sum() + 0.1 * torch.rand(())

    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=1e-4), Overlap)
    found = alerts(watch(ConstantLoss(), model, steps=140))
    assert ["barely depend on the input" in finding.message for finding in found] == [True] * (not centred)


def test_a_loss_that_rises_does_not_pass():
    class Uphill(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2, maximize=True)

    assert "has risen" in skipped(watch(ConstantLoss(), Uphill(), steps=130))


def test_a_gentle_rate_on_an_untrained_model_asks_for_the_pretrained_weights():
    model = optimized_by(lambda parameters: torch.optim.Adam(parameters, lr=4e-5))
    finding = only(alerts(watch(GradGuard(), model, steps=150)))
    assert "weights were loaded" in finding.hint
    assert "a rate far too" not in str(finding)


def test_it_says_what_the_model_does_instead_and_what_was_looked_for():
    def loss(model, x, y):
        return torch.nn.functional.cross_entropy(model(x), (torch.rand(len(y)) < 0.2).long())

    finding = only(alerts(watch(GradGuard(), with_loss(loss), steps=200, data=classification(batch_size=64))))
    assert "predicts class 0 for every input" in str(finding)
    assert "not found: missing gradients" in finding.notes[-1]


def test_layers_without_an_activation_are_named():
    class Linear(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 2)  # here

        def loss(self, batch):
            return super().loss((batch[0], (batch[0][:, 0] * batch[0][:, 1] > 0).long()))

    finding = only(alerts(watch(GradGuard(), Linear(), steps=150, data=classification(rows=4800, batch_size=64))))
    assert (finding.location.line, "is linear" in str(finding)) == (marked_line(Linear), True)
