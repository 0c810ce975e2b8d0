"""The tracer changes nothing, and leaves nothing behind."""

import threading

import lightning as L
import pytest
import torch
from kit import Classifier, alerts, classification, fingerprint, fit, marked_line, only, watch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import GradGuard, MissingGradients


def installed(module):
    """All that GradGuard ever puts into torch or on a model."""
    patched = [
        torch.overrides.has_torch_function,
        vars(type(nn.Parameter)).get("__call__"),
        vars(type(torch.autograd.Variable)).get("__call__"),
        torch.optim.Optimizer.__init__,
        torch.optim.lr_scheduler.LRScheduler.__init__,
    ]
    hooks = [hook for part in module.modules() for hook in (*part._forward_hooks, *part._forward_pre_hooks)]
    hooks += [hook for parameter in module.parameters() for hook in parameter._backward_hooks or ()]
    return patched, torch.overrides._get_current_function_mode_stack(), hooks


class Cut(Classifier):
    def forward(self, x):
        return self.head(self.encoder(x).detach())  # here


class Dead(Classifier):
    def forward(self, x):
        return self.head(torch.relu(self.encoder(x) - 2))


class Snapshots(L.Callback):
    """Comes after the guard."""

    def __init__(self):
        self.during, self.after = [], []

    def on_before_backward(self, trainer, module, loss):
        self.during.append(installed(module)[:2])

    def on_train_batch_end(self, trainer, module, *_):
        optimizer = trainer.optimizers[0]
        assert not optimizer._optimizer_step_pre_hooks
        assert not optimizer._optimizer_step_post_hooks
        self.after.append(installed(module))


@pytest.mark.parametrize("kind", [Classifier, Cut, Dead])
def test_nothing_is_left_after_any_step(kind):
    module, seen = kind(), Snapshots()
    clean = installed(module)
    fit(module, GradGuard(), seen)
    assert seen.after == [clean] * 60
    assert seen.during.count(clean[:2]) == (60 if kind is Classifier else 59)


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("hook", ["configure_optimizers", "on_train_start", "forward", "on_after_backward"])
def test_the_users_exception_passes_and_nothing_is_left(hook, error):
    def fail(*_):
        raise error

    module = type("Failing", (Classifier,), {hook: fail})()
    clean = installed(module)
    # Lightning turns an interrupt into an exit.
    with pytest.raises((ValueError, SystemExit)) as caught:
        fit(module, GradGuard())
    assert error in (caught.value, caught.value.__context__)
    assert installed(module) == clean


def test_an_error_of_torch_keeps_its_words():
    class Misshapen(Classifier):
        def forward(self, x):
            return self.head(x)

    messages = []
    for callbacks in ([], [GradGuard()]):
        with pytest.raises(RuntimeError, match="shapes") as caught:
            fit(Misshapen(), *callbacks)
        messages.append((str(caught.value), caught.value.__context__))
    assert messages[0] == messages[1]


def test_nothing_is_left_when_a_batch_is_refused():
    class Refusing(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return -1

    module = Refusing()
    clean = installed(module)
    fit(module, GradGuard(), max_epochs=2)
    assert installed(module) == clean


def test_trace_false_installs_nothing_and_gives_no_line():
    module, seen, guard = Cut(), Snapshots(), GradGuard(trace=False)
    clean = installed(module)
    fit(module, guard, seen)
    assert seen.during == [clean[:2]] * 60
    assert only(alerts(guard)).location is None


def test_another_thread_is_not_traced():
    seen = []

    def work(h):
        seen.append((torch.overrides._get_current_function_mode_stack(), type(nn.Parameter(h.detach()))))

    class Threaded(Cut):
        def forward(self, x):
            thread = threading.Thread(target=work, args=[self.encoder(x)])
            thread.start()
            thread.join()
            return super().forward(x)

    assert only(alerts(watch(MissingGradients(), Threaded(), steps=20))).location.line == marked_line(Cut)
    assert seen == [([], nn.Parameter)] * 20


class Slopes(TensorDataset):
    def __getitem__(self, index):
        row = nn.Parameter(super().__getitem__(index)[0])
        row.square().sum().backward()
        return row.grad


def test_a_loader_worker_forked_inside_a_traced_step_is_unaffected():
    x, seen = torch.randn(4, 8), []

    class Forking(Classifier):
        def training_step(self, batch, batch_idx):
            seen.extend(DataLoader(Slopes(x), batch_size=4, num_workers=1, multiprocessing_context="fork"))
            return self.loss(batch)

    assert not alerts(watch(GradGuard(), Forking(), steps=1))
    assert torch.equal(only(seen), x * 2)


class CompiledHelper(Classifier):
    def __init__(self):
        super().__init__()
        self.helper = torch.compile(lambda h: nn.functional.gelu(h) * 2, fullgraph=True, backend="aot_eager")

    def forward(self, x):
        return self.head(self.helper(self.encoder(x)))


class FrozenTransformer(Classifier):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.frozen = nn.TransformerEncoder(layer, 2).requires_grad_(False)

    def forward(self, x):
        tokens = torch.stack([x, x.flip(1), x.square()], 1)
        padding = torch.tensor([False, False, True]).expand(len(x), 3)
        h = self.frozen.eval()(tokens)[:, 0] + self.frozen(tokens, src_key_padding_mask=padding)[:, 0]
        return super().forward(h)


class OwnModes(Classifier):
    def forward(self, x):
        with torch.device("cpu"), torch.autocast("cpu"):
            return super().forward(nn.functional.dropout(x, 0.1))


class Vectorised(Classifier):
    def forward(self, x):
        slopes = torch.vmap(torch.func.grad(lambda row: self.encoder(row).sum()))(x)
        return super().forward(x + slopes)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("kind", [CompiledHelper, FrozenTransformer, OwnModes, Vectorised, Dead])
def test_traced_steps_give_the_same_bits(kind):
    prints, guard = [], GradGuard()
    for callbacks in ([guard], []):
        L.seed_everything(0, verbose=False)
        prints.append(fingerprint(fit(kind(), *callbacks, data=classification())))
    assert prints[0] == prints[1]
    assert [finding.code for finding in alerts(guard)] == ["zero-gradient"] * (kind is Dead)


def test_a_cut_inside_a_compiled_helper_is_found():
    def helper(h):
        kept = h.detach()  # here
        return kept * 2

    module = CompiledHelper()
    module.helper = torch.compile(helper, fullgraph=True, backend="aot_eager")
    assert only(alerts(watch(GradGuard(), module, steps=100))).location.line == marked_line(helper)
