"""What models and habits of installed libraries ask of the guard."""

import ast
import copy
import pickle
import pickletools
import re
import runpy

import lightning as L
import pytest
import torch
from kit import Classifier, ForgottenEncoder, alerts, fit, loader, marked_line, only, watch
from lightning.pytorch.loggers import TensorBoardLogger
from probing.subjects import Cube
from torch import nn

from lightning_gradguard import GradCheck, GradGuard, GradGuardError, GradientScale, MissingGradients, explain, probe

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LIBRARY = """
from torch import nn

class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stopped = Tower()
        self.dropped = Tower()
        self.spare = Tower()
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.stopped(x).detach()), self.dropped(x)
"""


def findings_in(path):
    path.parent.mkdir()
    path.write_text(LIBRARY)
    net = runpy.run_path(str(path))["Net"]()
    findings = explain(net, lambda: net(torch.randn(4, 8))[0].square().mean())
    return {only(list({name.split(".")[0] for name in finding.subjects})): finding for finding in findings}


def test_in_a_library_each_cause_is_a_warning_and_tells_where_unused_modules_are_built(tmp_path):
    found = findings_in(tmp_path / "site-packages" / "net.py")
    call = "findings = explain(net, lambda: net(torch.randn(4, 8))[0].square().mean())"
    assert "self.dropped = Tower()" in found["dropped"].notes[0]
    assert {name: (finding.severity, finding.location.source) for name, finding in found.items()} == {
        "stopped": ("warning", call),
        "dropped": ("warning", call),
        "spare": ("warning", "self.spare = Tower()"),
    }
    assert [len(finding.subjects) for finding in found.values()] == [4, 4, 4]


@pytest.mark.parametrize(("folder", "is_editable"), [("project", True), ("site-packages", False)])
def test_the_help_asks_for_an_edit_only_in_the_users_own_code(tmp_path, folder, is_editable):
    found = findings_in(tmp_path / folder / "net.py")
    edits = {"stopped": "keep the value attached", "dropped": "remove the layer", "spare": "remove it"}
    assert [edit in found[name].hint for name, edit in edits.items()] == [is_editable] * 3
    assert found["dropped"].severity == "warning"


def test_for_an_optimizer_that_a_library_builds_the_help_says_how_to_replace_it(tmp_path):
    path = tmp_path / "site-packages" / "task.py"
    path.parent.mkdir()
    path.write_text(
        "import torch\n\ndef configure_optimizers(self):\n    return torch.optim.Adam(self.head.parameters())\n"
    )
    method, guard = runpy.run_path(str(path))["configure_optimizers"], GradGuard()
    fit(type("Task", (Classifier,), {"configure_optimizers": method})(), guard)
    finding = only(alerts(guard))
    assert finding.location.file == str(path)
    assert "override this method" in finding.hint
    assert "stale-weights:encoder" in finding.hint


class Tagger(L.LightningModule):
    """BERT computes its pooled output, which a tagger has no use for."""

    def __init__(self):
        super().__init__()
        self.bert, self.head = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=9)), nn.Linear(16, 9)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.head(self.bert(batch[0]).last_hidden_state).mT, batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def test_the_ignore_list_in_the_help_can_be_pasted():
    def findings(ignore):
        guard = GradGuard(ignore=ignore, missing_gradients=MissingGradients(patience=5), gradcheck=False)
        return alerts(watch(guard, Tagger(), data=loader(torch.randint(9, (64, 4))), steps=10))

    finding = only(findings([]))
    assert finding.location.source.startswith("self.bert, self.head = ")
    assert "self.pooler = " in finding.notes[0]
    entries = ast.literal_eval(re.search(r"GradGuard\(ignore=(.*)\)`", finding.hint)[1])
    assert entries == ["no-gradient:bert.pooler"]
    assert not findings(entries)


def test_small_gradients_of_queries_and_keys_that_adam_follows_are_quiet():
    class Vision(Classifier):
        def __init__(self):
            super().__init__()
            sizes = {**SIZES, "image_size": 2, "patch_size": 1, "num_channels": 2, "initializer_range": 1e-4}
            self.encoder = transformers.ViTModel(transformers.ViTConfig(**sizes), add_pooling_layer=False)
            self.shares = []

        def forward(self, x):
            return self.head(self.encoder(x.view(-1, 2, 2, 2)).last_hidden_state[:, 0])

        def on_after_backward(self):
            sizes = [weight.grad.norm() for weight in self.parameters() if weight.ndim == 2]
            self.shares.append(min(sizes) / max(sizes))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-6)

    module = Vision()
    assert not alerts(watch(GradientScale(), module, steps=80))
    assert max(module.shares) < 1e-5


@pytest.mark.parametrize("bypassed", [True, False])
def test_on_a_plateau_a_small_gradient_that_adam_follows_is_a_fault_only_if_none_gets_past(bypassed):
    class Deep(Classifier):
        def __init__(self):
            super().__init__()
            self.branch = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.Sigmoid())))

        def forward(self, x):
            hidden = self.encoder(x)
            return self.head(self.branch(hidden) + hidden if bypassed else self.branch(hidden))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-5, eps=1e-16)

    codes = [finding.code for finding in alerts(watch(GradientScale(), Deep(), steps=90))]
    assert codes == ([] if bypassed else ["vanishing-gradient"])


class Recurrence(Classifier):
    """As in Mamba, the decay has a small gradient, to which the first state of zeros adds nothing."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        state, decay = torch.zeros(len(x), 16), self.decay.flatten() * 1e-6
        for _ in range(3):
            state = decay * state + self.encoder(x)
        return self.head(state)


def test_a_first_state_of_zeros_does_not_make_a_small_gradient_a_zero_one():
    assert not alerts(watch(MissingGradients(patience=10), Recurrence(), steps=30))


def test_a_small_penalty_on_the_weights_does_not_hide_that_the_data_gives_them_nothing():
    class Penalised(Classifier):
        def loss(self, batch):
            dead = torch.relu(self.encoder(batch[0]) - 2)  # here
            penalty = 1e-9 * self.encoder[0].weight.square().sum()
            return nn.functional.cross_entropy(self.head(dead + batch[0].repeat(1, 2)), batch[1]) + penalty

    finding = only(alerts(watch(MissingGradients(patience=10), Penalised(), steps=30)))
    assert (finding.code, finding.location.line) == ("zero-gradient", marked_line(Penalised))
    assert "encoder.0.weight" in finding.subjects


def without_grad(layer, x):
    with torch.no_grad():  # here
        return layer(x)


def through_numpy(layer, x):
    return torch.from_numpy(layer(x).detach().numpy().clip(-9, 9))  # here


@pytest.mark.parametrize("cut", [without_grad, through_numpy])
def test_layer_drop_does_not_pass_a_cut_layer_off_as_an_idle_expert(cut):
    class Dropping(Classifier):
        def __init__(self):
            super().__init__()
            self.block = nn.ModuleDict({"up": nn.Linear(16, 16), "down": nn.Linear(16, 16)})

        def forward(self, x):
            hidden = self.encoder(x)
            if self.global_step % 2:
                return self.head(hidden)
            wide = cut(self.block["up"], hidden)
            return self.head(hidden + self.block["down"](wide))

    finding = only(alerts(watch(MissingGradients(patience=20), Dropping(), steps=40)))
    assert (finding.subjects, finding.location.line) == (("block.up.weight", "block.up.bias"), marked_line(cut))


def test_a_guard_has_the_findings_of_a_copy_of_a_copy_that_was_trained():
    guard = GradGuard()
    fit(ForgottenEncoder(), *copy.deepcopy(copy.deepcopy([guard])))
    assert only(guard.findings).code == "stale-weights"


def test_a_guard_that_is_pickled_during_a_run_is_small_and_needs_only_its_own_package(tmp_path):
    class Saving(ForgottenEncoder):
        def on_train_epoch_end(self):
            self.saved = pickle.dumps(guard)

    guard, module = GradGuard(), Saving()
    fit(module, guard, logger=TensorBoardLogger(tmp_path))
    texts = [argument for _, argument, _ in pickletools.genops(module.saved) if isinstance(argument, str)]
    assert not [text for text in texts if re.match(r"(torch|numpy|tensorboard|lightning|pytorch_lightning)\b", text)]
    assert len(module.saved) < 7000
    twin = pickle.loads(module.saved)
    assert twin.findings == guard.findings != []
    assert not alerts(watch(twin, Classifier(), steps=5))


def test_a_finding_is_printed_though_the_library_swallows_the_exception(capsys):
    with pytest.raises(GradGuardError):
        fit(ForgottenEncoder(), GradGuard(action="raise"))
    assert "error[stale-weights]" in capsys.readouterr().err


def padded(x):
    return nn.functional.embedding(torch.arange(len(x)), x, padding_idx=0)


@pytest.mark.parametrize(
    ("fault", "codes"), [(torch.detach, []), (padded, []), (lambda x: Cube.apply(x, -1), ["wrong-gradient"])]
)
def test_one_mismatch_in_a_deep_model_does_not_cost_a_probe_of_every_weight(fault, codes):
    class Deep(nn.Sequential):
        forwards = 0

        def forward(self, x):
            type(self).forwards += 1
            return x.repeat(1, 2) + fault(super().forward(x)) + self[0](x)

    module = Classifier()
    module.encoder = Deep(nn.Linear(8, 16), *(nn.Linear(16, 16) for _ in range(10)))
    assert [finding.code for finding in alerts(watch(GradCheck(), module, steps=3))] == codes
    assert Deep.forwards < 30


@pytest.mark.parametrize(
    ("slope", "verdict"), [(lambda y: 1 + y * y, "failed"), (lambda y: 1.0003 * (1 - y * y), "passed")]
)
def test_small_activations_do_not_hide_a_wrong_backward_and_a_rounded_constant_is_none(slope, verdict):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.tanh())
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(*ctx.saved_tensors)

    assert probe(Tanh.apply, 0.005 * torch.randn(8, 8, requires_grad=True)).verdict == verdict
