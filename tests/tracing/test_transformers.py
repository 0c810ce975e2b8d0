"""A Hugging Face GPT-2."""

import gc
import weakref

import lightning as L
import pytest
import torch
from kit import Classifier, alerts, loader, marked_line, only, watch

from lightning_gradguard import GradGuard, explain

transformers = pytest.importorskip("transformers")


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"n_layer": 3, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 20}
        self.gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def training_step(self, batch, batch_idx):
        return self.gpt(batch[0], labels=batch[0]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def counting():
    return loader((torch.randint(20, (320, 1)) + torch.arange(8)) % 20)


def detach_output(module, inputs, output):
    return output.detach()  # here


def test_a_healthy_model_is_quiet():
    assert not alerts(watch(GradGuard(gradcheck=False), Language(), data=counting()))


def test_a_detach_in_one_block_is_found():
    module = Language()
    module.gpt.transformer.h[1].mlp.register_forward_hook(detach_output)
    finding = only(alerts(watch(GradGuard(gradcheck=False), module, data=counting(), steps=20)))
    assert (finding.code, finding.location.line) == ("no-gradient", marked_line(detach_output))
    assert {name.split(".")[4] for name in finding.subjects} == {"ln_2", "mlp"}
    assert all(name.startswith("gpt.transformer.h.1.") for name in finding.subjects)


def activations_alive(run):
    """Which outputs of layers are alive at the end of the forward pass, and after the backward pass."""
    module, storages, alive = Language(), [], []

    def note(layer, inputs, output):
        if isinstance(output, torch.Tensor):
            storages.append(weakref.ref(output.untyped_storage()))

    def count(*_):
        alive.append([storage() is not None for storage in storages])

    for layer in module.gpt.modules():
        layer.register_forward_hook(note)
    module.gpt.register_forward_hook(count)
    module.gpt.transformer.wte.weight.register_post_accumulate_grad_hook(count)
    gc.collect()
    gc.disable()
    try:
        run(module)
    finally:
        gc.enable()
    return alive


def test_a_traced_step_keeps_no_activation_alive():
    batch = next(iter(counting()))
    plain = activations_alive(lambda module: module.training_step(batch, 0).backward())
    assert any(plain[0])
    assert not any(plain[1])
    assert (
        activations_alive(lambda module: watch(GradGuard(gradcheck=False), module, data=counting(), steps=1)) == plain
    )
    assert activations_alive(lambda module: explain(module, lambda: module.training_step(batch, 0))) == plain


def test_a_librarys_schedule_is_blamed_on_the_line_that_calls_it_with_its_arguments():
    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
            schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, self.trainer.max_steps)  # here
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    finding = only(alerts(watch(GradGuard(), Scheduled())))
    assert (finding.location.file, finding.location.line) == (__file__, marked_line(Scheduled))
    assert finding.label.endswith("with num_training_steps=-1")
    assert "get_linear_schedule_with_warmup" in finding.hint
