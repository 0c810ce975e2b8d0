import math

import pytest
import torch
from kit import Classifier, alerts, classification, marked_line, only, watch
from torch import nn

from lightning_gradguard import GradGuard, GradGuardError, NonFinite
from lightning_gradguard.checks.non_finite.validation import NonFiniteValidation
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.validation import Validation

NAN, INF = math.nan, math.inf
OFTEN = {"steps": 6, "val_check_interval": 2}


@pytest.mark.parametrize(
    ("validation", "severities"),
    [
        (Validation({"val_loss": 1.0, "val_acc": 0.5}, 1.0), []),
        (Validation({"val_loss": INF, "val_acc": 0.5}), ["warning"]),
        (Validation({"val/mse": NAN, "val/acc": 0.5}), ["warning"]),
        (Validation({"score": NAN}), ["warning"]),
        (Validation({"score": NAN, "val_loss": 1.0}, monitored=["score"]), ["warning"]),
        (Validation({"val_acc": 0.5}, NAN), ["warning"]),
        (Validation({"dice_3": NAN, "val_loss": 1.0}), ["info"]),
        (Validation({"psnr": INF, "best_loss": INF, "val_loss": 1.0}), []),
        (Validation({"val_kl_loss": 1.0}, NAN), ["warning"]),
        (Validation({"val_loss": 1.0}, NAN), []),
        (Validation({}, INF), ["warning"]),
        (Validation({"psnr": INF}, INF), []),
        (Validation({"val_loss": 1.0, "val_loss_std": NAN}), ["info"]),
        (Validation({"val_loss": NAN, "val_loss_kl": 1.0}), ["warning"]),
        (Validation({}), []),
    ],
)
def test_what_counts(validation, severities):
    assert [symptom.severity for symptom in NonFiniteValidation().judge(validation, Model())] == severities


class Validating(Classifier):
    bad_from, bad_until = 0, INF

    def val_dataloader(self):
        return classification(rows=32)

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch) * (NAN if batch_idx and self.bad_from <= self.global_step < self.bad_until else 1)
        self.log("size", 1.0)
        self.log("val_loss", loss)  # here


def test_a_logged_nan_gets_its_line_and_resolves():
    model = Validating()
    model.bad_from, model.bad_until = 4, 6
    finding = only(watch(NonFinite(), model, **OFTEN).findings)
    assert (finding.subjects, finding.location.line) == (("val_loss",), marked_line(Validating))
    assert (finding.step, finding.resolved_step) == (3, 5)


def test_a_returned_nan_triggers_the_action():
    class Returning(Validating):
        def validation_step(self, batch, batch_idx):
            return {"loss": self.loss(batch) * NAN}

    with pytest.raises(GradGuardError, match="validation gives NaN or Inf for the loss"):
        watch(GradGuard(action="raise", action_on="warning"), Returning(), **OFTEN)


class NothingToValidate(Validating):
    def validation_step(self, batch, batch_idx):
        if self.bad_from:
            return math.nan  # here
        return super().validation_step(batch, batch_idx)


class AsFloat(Validating):
    def validation_step(self, batch, batch_idx):
        return {"loss": float("inf")}  # here


class AsTensor(Validating):
    def validation_step(self, batch, batch_idx):
        return torch.tensor(torch.nan, device=self.device)  # here


@pytest.mark.parametrize("kind", [NothingToValidate, AsFloat, AsTensor])
def test_a_nan_that_is_written_in_place_of_a_loss_is_no_alert(kind):
    model = kind()
    model.bad_from = 1
    finding = only(watch(NonFinite(), model, **OFTEN).findings)
    assert (finding.severity, finding.location.line) == ("info", marked_line(kind))


def test_such_a_line_does_not_excuse_a_logged_nan():
    assert only(alerts(watch(NonFinite(), NothingToValidate(), **OFTEN))).subjects == ("val_loss",)


@pytest.mark.parametrize(("factor", "severity"), [(1, "info"), (NAN, "warning")])
def test_nor_a_tensor_that_another_line_returns(factor, severity):
    class Skipping(Validating):
        def validation_step(self, batch, batch_idx):
            if batch_idx:
                return math.nan
            return self.loss(batch) * factor

    assert only(watch(NonFinite(), Skipping(), **OFTEN).findings).severity == severity


def test_what_training_logs_is_not_taken_for_it():
    class Logging(Validating):
        bad_until = 0

        def training_step(self, batch, batch_idx):
            self.log("spare_loss", NAN, prog_bar=True)
            return self.loss(batch)

    assert watch(NonFinite(), Logging(), **OFTEN).findings == []


def test_lost_weights_are_the_only_finding():
    class Lost(Validating):
        def loss(self, batch):
            return super().loss(batch) * NAN

    assert only(alerts(watch(NonFinite(), Lost(), **OFTEN))).severity == "error"


def test_a_nan_that_stops_the_training_is_not_reported_again_from_validation():
    class Spoilt(Classifier):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.global_step >= 3 else 1)

        def validation_step(self, batch, index):
            self.log("val_loss", self.loss(batch))

        def val_dataloader(self):
            return classification(rows=32)

    finding = only(watch(GradGuard(action="stop"), Spoilt()).findings)
    assert (finding.code, finding.severity) == ("non-finite", "error")


def test_spoilt_running_statistics_are_named():
    model = Validating()
    model.bad_until = 0
    model.encoder.append(nn.BatchNorm1d(16))
    model.encoder[2].running_var = torch.full((16,), NAN)
    assert only(watch(NonFinite(), model, **OFTEN).findings).subjects == ("encoder.2.running_var",)
