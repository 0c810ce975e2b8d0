import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, fit, marked_line, only

from lightning_gradguard import UnclearedGradients


def findings(model, steps=40):
    check = UnclearedGradients()
    fit(model, check, steps=steps)
    return alerts(check)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("every", [1, 3])
def test_a_forgotten_zero_grad_is_found_at_the_step(direct, every):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            (torch.Tensor.backward if direct else self.manual_backward)(self.loss(batch))
            if batch_idx % every == every - 1:
                self.optimizers().step()  # here

    finding = only(findings(Model()))
    assert (finding.code, finding.location.line, len(finding.subjects)) == ("uncleared-gradient", marked_line(Model), 4)


def test_clearing_only_a_part_names_the_rest():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.encoder.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    assert only(findings(Model())).subjects == ("head.weight", "head.bias")


def test_clearing_once_an_epoch_is_one_finding_at_that_line():
    class Model(ManualClassifier):
        def on_train_epoch_start(self):
            self.optimizers().zero_grad()  # here

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    assert only(findings(Model(), steps=130)).location.line == marked_line(Model)


def test_an_override_that_clears_nothing_is_found_under_automatic_optimization():
    class Model(Classifier):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            pass

    assert only(findings(Model())).code == "uncleared-gradient"


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("how", ["none", "zero", "data"])
def test_each_way_of_clearing_is_quiet_with_or_without_accumulation(how, every):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % every == every - 1:
                self.optimizers().step()
                for parameter in self.parameters() if how == "data" else ():
                    parameter.grad.data.zero_()
                if how != "data":
                    self.optimizers().zero_grad(set_to_none=how == "none")

    assert findings(Model(), steps=60) == []


def test_a_gradient_that_another_players_pass_adds_to_before_it_is_cleared_is_quiet():
    class Model(ManualClassifier):
        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.encoder, self.head)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad(set_to_none=False)
                self.manual_backward(self.loss(batch))
                optimizer.step()

    assert findings(Model()) == []


def test_automatic_optimization_is_skipped_with_the_reason():
    fit(Classifier(), check := UnclearedGradients(), steps=3)
    status = only(check.summary().checks)
    assert (str(status), status.applies) == ("skipped (Lightning clears the gradients itself)", False)


def test_stepping_on_every_batch_but_clearing_on_every_fourth_is_found():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            if batch_idx % 4 == 3:
                self.optimizers().zero_grad()

    assert only(findings(Model())).code == "uncleared-gradient"


def test_gradients_that_are_copied_in_need_no_clearing():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            parameters = list(self.parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
                parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
            self.optimizers().step()

    assert findings(Model()) == []


def test_stepping_one_optimizer_twice_names_the_other():
    class Typo(ManualClassifier):
        def training_step(self, batch, batch_idx):
            encoder, head = self.optimizers()
            for optimizer in (head, encoder):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                head.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.encoder, self.head)]

    assert "optimizer 0 has never been stepped" in only(findings(Typo(), steps=20)).hint


class Adversaries(ManualClassifier):
    """The head judges what the encoder makes."""

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.encoder, self.head)]

    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        made = self.encoder(batch[0])
        if batch_idx % self.every == 0:
            self.backward_of(-self.head(made).mean())
            generator.step()
            generator.zero_grad()
        if self.clears:
            critic.zero_grad(set_to_none=False)
        self.backward_of(self.head(made.detach()).square().mean())
        critic.step()  # here
        critic.zero_grad()


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("clears", [False, True])
def test_what_the_generators_pass_leaves_in_the_critic(direct, every, clears):
    model = Adversaries()
    model.every, model.clears, model.backward_of = (
        every,
        clears,
        torch.Tensor.backward if direct else model.manual_backward,
    )
    expected = [(("head.bias", "head.weight"), marked_line(Adversaries))] * (not clears)
    assert [(each.subjects, each.location.line) for each in findings(model, steps=10)] == expected


def test_a_trunk_may_collect_the_passes_of_several_heads():
    class Model(ManualClassifier):
        def __init__(self):
            super().__init__()
            self.other = torch.nn.Linear(16, 1)

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.head, self.other, self.encoder)]

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            for head, optimizer in zip((self.head, self.other), self.optimizers(), strict=False):
                self.manual_backward(head(self.encoder(batch[0])).square().mean())
                optimizer.step()
            self.optimizers()[2].step()

    assert findings(Model(), steps=12) == []


@pytest.mark.parametrize("decay", [1, 0.9, 0])
def test_an_update_by_hand_needs_clearing_unless_the_sum_is_a_momentum(decay):
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            for parameter in self.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.01)  # here
                parameter.grad *= decay

    assert [each.location.line for each in findings(Model(), steps=10)] == [marked_line(Model)] * (decay == 1)


@pytest.mark.parametrize("clears", [False, True])
def test_a_closure_needs_it_too(clears):
    class Model(ManualClassifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=4)

        def training_step(self, batch, batch_idx):
            def closure():
                if clears:
                    self.zero_grad()
                self.manual_backward(loss := self.loss(batch))  # here
                return loss

            self.zero_grad()
            self.optimizers().step(closure=closure)

    assert [each.location.line for each in findings(Model(), steps=3)] == [marked_line(Model)] * (not clears)


def test_a_second_pass_at_weights_that_are_pushed_aside_is_quiet():
    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.head.weight.data += (push := 0.1 * self.head.weight.grad)
            self.manual_backward(self.loss(batch))
            self.head.weight.data -= push
            self.optimizers().step()

    assert findings(Model(), steps=20) == []
