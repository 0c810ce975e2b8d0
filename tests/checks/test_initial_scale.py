"""The first weights, and the size of the inputs."""

import lightning as L
import pytest
import torch
from kit import QUIET, Classifier, alerts, classification, fit, marked_line, only, status_of, watch
from torch import nn
from torch.nn import functional as F

from lightning_gradguard import GradGuard, InitialScale


class Rectified(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16), nn.ReLU())


def fill(module):
    if isinstance(module, nn.Linear):
        module.bias.data.fill_(0.1)
        module.weight.data.fill_(0.1)  # here


class Constant(Classifier):
    def __init__(self):
        super().__init__()
        self.apply(fill)


class Zeros(Rectified):
    def __init__(self):
        super().__init__()
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # here


class OwnMatrices(Classifier):
    def __init__(self):
        super().__init__()
        del self.encoder, self.head
        self.first, self.second = nn.Parameter(torch.ones(8, 5) / 9), nn.Parameter(torch.ones(5, 3) / 9)  # here

    def forward(self, x):
        return (x @ self.first).tanh() @ self.second


class UnitNormal(Rectified):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.head.bias, std=0.01)
        for layer in self.encoder[::2]:
            nn.init.normal_(layer.weight, std=2.0)  # here


@pytest.mark.parametrize(
    ("kind", "owner", "subjects"),
    [
        (Constant, fill, ("encoder.0.weight",)),
        (Zeros, Zeros, ("encoder.0.weight", "encoder.2.weight", "head.weight")),
        (OwnMatrices, OwnMatrices, ("first",)),
        (UnitNormal, UnitNormal, ("encoder.0.weight", "encoder.2.weight")),
    ],
)
def test_a_bad_start_is_one_finding_at_its_line(kind, owner, subjects):
    finding = only(alerts(watch(GradGuard(), kind(), steps=60)))
    assert (finding.code, finding.subjects, finding.location.line) == ("bad-init", subjects, marked_line(owner))


class ZeroHead(Classifier):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)


class ConstantHiddenLayer(Classifier):
    """The random head tells the units apart."""

    def __init__(self):
        super().__init__()
        fill(self.encoder[0])


class ScaledAtRunTime(Rectified):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.encoder[2].weight)

    def forward(self, x):
        return self.head(self.encoder(x) / 8)


class CosineHead(Classifier):
    def forward(self, x):
        return 64 * F.linear(F.normalize(self.encoder(x)), F.normalize(self.head.weight))


class NormalisedPixels(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder.insert(1, nn.BatchNorm1d(16))

    def forward(self, x):
        return super().forward(128 + 40 * x)


class ScaledBehindTheLayer(Classifier):
    def forward(self, x):
        return self.head((self.encoder[0](40 * x) / 40).tanh())


class SmallWeightsForPixels(Classifier):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.encoder[0].weight, std=1e-3)

    def forward(self, x):
        return super().forward(100 * x)


@pytest.mark.parametrize(
    "kind",
    [
        ZeroHead,
        ConstantHiddenLayer,
        ScaledAtRunTime,
        CosineHead,
        NormalisedPixels,
        ScaledBehindTheLayer,
        SmallWeightsForPixels,
    ],
)
def test_a_start_that_only_looks_bad_passes(kind):
    assert str(status_of(watch(InitialScale(), kind(), steps=20))) == "passed"


def fed(change, base):
    class Model(base):
        def forward(self, x):
            return self.head(self.encoder(change(x)))  # here

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-4)

    return Model()


@pytest.mark.parametrize(
    ("model", "words", "steps"),
    [
        (lambda: fed(lambda x: 128 + 40 * x, Classifier), "no slope", 10),
        (lambda: fed(lambda x: 1000 * x, Rectified), "times chance", 10),
        (lambda: fed(lambda x: x + 2000 * (torch.arange(8) == 5), Rectified), "column 5", 10),
        (lambda: fed(lambda x: x / 1000, Rectified), "vary by only", 130),
    ],
)
def test_inputs_of_a_harmful_size(model, words, steps):
    finding = only(alerts(watch(InitialScale(), model(), steps=steps)))
    assert (finding.code, finding.subjects, finding.location.line) == ("input-scale", ("encoder.0",), marked_line(fed))
    assert words in str(finding)


def test_the_first_loss_of_a_resumed_run_is_not_judged():
    fit(UnitNormal(), steps=2).save_checkpoint("early.ckpt")
    check = InitialScale()
    trainer = L.Trainer(**QUIET, max_steps=12, callbacks=[check])
    trainer.fit(UnitNormal(), classification(), ckpt_path="early.ckpt")
    assert alerts(check) == []
