"""The examples of docs/findings.md get the same findings in a plain loop as under a Trainer."""

import re
import runpy
from pathlib import Path

import findings_page
import pytest

# The part of Lightning that the examples use, with no Lightning in it.
PLAIN = """
from types import SimpleNamespace


class Plain(nn.Module):
    automatic_optimization, device, current_epoch, global_step = True, "cpu", 0, 0

    trainer = SimpleNamespace(save_checkpoint=str)

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad()

    def log(self, *args, **kwargs): ...

    def optimizers(self):
        return self.built[0] if len(self.built) == 1 else self.built

    def manual_backward(self, loss):
        loss.backward()

    def on_train_start(self): ...

    def on_train_epoch_start(self): ...

    def on_train_batch_end(self, *_): ...

    def on_train_epoch_end(self): ...


def train(model):
    configured = model.configure_optimizers()
    optimizers, schedulers = configured if isinstance(configured, tuple) else ([configured], [])
    by_step = [each["scheduler"] for each in schedulers if isinstance(each, dict)]
    by_epoch = [each for each in schedulers if not isinstance(each, dict)]
    model.built, loader, guard = optimizers, model.train_dataloader(), model.configure_callbacks()
    epochs = 150 // len(loader)
    with guard.watch(model, log_dir="logs"):
        model.on_train_start()
        for model.current_epoch in range(epochs):
            model.on_train_epoch_start()
            for index, batch in enumerate(loader):
                loss = model.training_step(batch, index)
                if model.automatic_optimization:
                    model.optimizer_zero_grad(model.current_epoch, index, optimizers[0])
                    loss.backward()
                    optimizers[0].step()
                for scheduler in by_step:
                    scheduler.step()
                model.global_step += 1
                model.on_train_batch_end(loss, batch, index)
            for scheduler in by_epoch:
                scheduler.step()
            model.on_train_epoch_end()
            if hasattr(model, "validation_step"):
                validate(model)
    return guard


@torch.no_grad()
def validate(model):
    model.eval()
    for index, batch in enumerate(model.val_dataloader()):
        model.validation_step(batch, index)
    model.train()

"""
UNSEEN = {"constant-metric": "Evaluation", "lost-weights": "WeightIntegrity"}
LIGHTNINGS_WORDS = re.compile(r"Lightning|Trainer|self\.(trainer|optimizers|log)|configure_|interval|`fit`|`setup`")
EXAMPLES = [pytest.param(code, text, id=code) for code, text in findings_page.examples()]


def watched(example, name):
    path = Path("example.py").resolve()
    base = findings_page.BASE.replace("class Base(L.LightningModule)", f"{PLAIN}\nclass Base(Plain)")
    path.write_text(f"{base}\n\n{example}".replace("import lightning as L\n", ""))
    script = runpy.run_path(str(path))
    return script["train"](script[name]())


@pytest.mark.parametrize(("code", "example"), EXAMPLES)
def test_the_broken_example_gets_its_finding_or_its_check_says_that_it_could_not_look(code, example):
    guard = watched(example, "Broken")
    if code in UNSEEN:
        assert guard.findings == []
        assert f"{UNSEEN[code]}: skipped (outside a Trainer" in str(guard.summary())
        return
    assert [finding.code for finding in guard.findings] == [code], guard.summary().in_full()
    (finding,) = guard.findings
    assert "# blamed" not in example or finding.location.source.endswith("# blamed"), str(finding)
    assert not LIGHTNINGS_WORDS.search(" ".join([finding.message, finding.label, finding.hint, *finding.notes]))


@pytest.mark.parametrize(("code", "example"), EXAMPLES)
def test_the_repaired_example_gets_none(code, example):
    guard = watched(example, "Repaired")
    assert guard.findings == [], guard.summary().in_full()
