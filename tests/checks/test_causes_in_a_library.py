"""The causes of a loss that does not fall, where transformers computes the loss."""

import lightning as L
import pytest
import torch
from kit import alerts, collector, loader, marked_line, only, watch
from torch import nn

from lightning_gradguard import GradGuard

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 12}
FAULTS, fault = collector()


class Classifier(L.LightningModule):
    kind, settings, steps = "BertForSequenceClassification", {"num_labels": 3}, 10

    def __init__(self):
        super().__init__()
        kind = getattr(transformers, self.kind)
        self.model = kind(kind.config_class(**SIZES | self.settings))

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0][:, 0] % 3).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


@fault
class SoftmaxInTheHead(Classifier):
    code = "loss-input"

    def training_step(self, batch, batch_idx):
        if not batch_idx:
            self.model.classifier = nn.Sequential(self.model.classifier, nn.Softmax(1))
        return self.model(batch[0], labels=batch[0][:, 0] % 3).loss  # here


@fault
class LabelsOfMinusOne(Classifier):
    code = "loss-input"

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=(batch[0][:, :3] % 2 * 2.0) - 1).loss  # here


@fault
class OnlyTheEndIsLeft(Classifier):
    code, kind, settings = "loss-input", "LlamaForCausalLM", {}

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0].masked_fill(batch[0] != 2, -100)).loss  # here


@fault
class ColumnOfLabels(Classifier):
    code, kind, settings = (
        "loss-broadcast",
        "BertForSequenceClassification",
        {"num_labels": 3, "problem_type": "regression"},
    )

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0][:, None, :3].float()).loss  # here


@fault
class SigmoidForScores(Classifier):
    code, settings = "output-range", {"num_labels": 1}

    def __init__(self):
        super().__init__()
        self.model.classifier = nn.Sequential(self.model.classifier, nn.Sigmoid())

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0][:, 0].float()).loss  # here


@fault
class EncoderAsALanguageModel(Classifier):
    code, kind, settings = "target-leak", "BertLMHeadModel", {}

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0]).loss  # here


@fault
class DecoderFedItsLabels(Classifier):
    code, kind = "target-leak", "T5ForConditionalGeneration"
    settings = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}  # noqa: RUF012

    def training_step(self, batch, batch_idx):
        return self.model(batch[0].flip(1), decoder_input_ids=batch[0], labels=batch[0]).loss  # here


@fault
class IntervalForgotten(Classifier):
    code = "learning-rate"

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        total = self.trainer.estimated_stepping_batches
        return [optimizer], [transformers.get_cosine_schedule_with_warmup(optimizer, total // 20, total)]  # here


@fault
class RateTooHigh(Classifier):
    code, steps = "learning-rate", 100

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.5)  # here


@fault
class RateTooLow(Classifier):
    code, steps = "learning-rate", 130

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2e-5)  # here


@fault
class Negated(Classifier):
    code = "rising-loss"

    def training_step(self, batch, batch_idx):
        return -super().training_step(batch, batch_idx)  # here


@fault
class ConstantWeights(Classifier):
    code = "bad-init"

    def __init__(self):
        super().__init__()
        for layer in (self.model.bert.pooler.dense, self.model.classifier):
            nn.init.constant_(layer.weight, 0.02)  # here
        self.model.dropout.p = 0


@fault
class WideInitialisation(Classifier):
    code, kind, settings = "bad-init", "LlamaForCausalLM", {}

    def __init__(self):
        L.LightningModule.__init__(self)
        config = transformers.LlamaConfig(**SIZES | {"hidden_size": 64}, initializer_range=1.0)
        self.model = transformers.LlamaForCausalLM(config)  # here

    def training_step(self, batch, batch_idx):
        return self.model(batch[0], labels=batch[0]).loss


@fault
class RawPixels(Classifier):
    code = "input-scale"

    def __init__(self):
        L.LightningModule.__init__(self)
        config = transformers.ViTConfig(**SIZES, image_size=4, patch_size=2, num_channels=2, num_labels=3)
        self.model = transformers.ViTForImageClassification(config)

    def training_step(self, batch, batch_idx):
        pixels = batch[0][:, :, None].expand(-1, -1, 4).reshape(-1, 2, 4, 4) * torch.tensor([0.1, 3000])[:, None, None]
        return self.model(pixels, labels=batch[0][:, 0] % 3).loss  # here


@fault
class UpdatedByHand(Classifier):
    code = "uncleared-gradient"

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for parameter in self.parameters():
            parameter.data -= 0.01 * parameter.grad  # here


def findings(kind):
    guard, data = GradGuard(gradcheck=False, batch_mixing=False), loader(torch.randint(1, 12, (480, 8)))
    return alerts(watch(guard, kind(), data=data, steps=kind.steps, max_epochs=5))


def test_the_healthy_model_is_quiet():
    assert findings(Classifier) == []


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_blamed_on_the_users_line(kind):
    finding = only([each for each in findings(kind) if each.code == kind.code])
    assert (finding.location.file, finding.location.line) == (__file__, marked_line(kind))
