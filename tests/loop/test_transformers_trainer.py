"""`watch` around `transformers.Trainer.train()`."""

import random
from contextlib import nullcontext

import pytest
import torch
import transformers
from kit import alerts, marked_line, only
from loop.subjects import state_of

from lightning_gradguard import GradGuard

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def cut(module, inputs, output):
    return output.detach()  # here


def train(guard, hook=None):
    transformers.set_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=16))
    if hook:
        model.bert.pooler.register_forward_hook(hook)
    rows = [{"input_ids": row, "labels": int(row[0] > 10)} for row in torch.randint(1, 20, (480, 6))]
    steps = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "learning_rate": 5e-3, "warmup_steps": 5}
    arguments = transformers.TrainingArguments(
        "out", **steps, use_cpu=True, report_to=[], eval_strategy="epoch", save_strategy="epoch", disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32])
    with guard.watch(model) if guard else nullcontext():
        trainer.train()
    random.seed(0)
    return state_of(model)


def test_a_healthy_run_is_quiet_and_ends_with_the_same_bits():
    guard = GradGuard()
    assert train(None) == train(guard)
    assert alerts(guard) == [], guard.summary().in_full()
    passed = {status.check for status in guard.summary().checks if status.outcome == "passed"}
    assert guard.summary().batches == 120
    assert {"MissingGradients", "StaleWeights", "UnclearedGradients", "LossInputs", "TrainingData"} <= passed


def test_a_cut_gets_its_line():
    train(guard := GradGuard(), cut)
    finding = only(alerts(guard))
    assert (finding.code, finding.location.line) == ("no-gradient", marked_line(cut))
