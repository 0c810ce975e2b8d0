import lightning as L
import pytest
import torch
from kit import QUIET, Classifier, classification, fingerprint, fit, loader, marked_line, only
from probing.subjects import Apply, Cube, OffsetEnergy, PackedEncoder, Reverse
from torch import nn
from torch.nn import functional as F

from lightning_gradguard.checks.gradcheck import GradCheck
from lightning_gradguard.findings import ProbeResult


class Recorded(GradCheck):
    """Keeps every result with its step, where `probes` keeps only the latest."""

    def start(self, run):
        super().start(run)
        self.results = []

    def after_batch(self, batch):
        for signal in super().after_batch(batch):
            if isinstance(signal, ProbeResult):
                self.results.append((batch.step, signal.subject, signal.verdict))
            yield signal


def with_activation(activation):
    model = Classifier()
    model.encoder.append(activation)
    return model


def verdicts(check):
    return {result.subject: result.verdict for result in check.probes}


def test_a_wrong_backward_is_one_error_at_the_deepest_module_and_its_line():
    check = GradCheck(modules=["encoder", "encoder.2", "head"])
    fit(with_activation(Apply(Cube.apply, -1)), check, steps=3)
    finding = only(check.findings)
    assert (finding.code, finding.severity, finding.subjects) == ("wrong-gradient", "error", ("encoder.2",))
    assert finding.location.line == marked_line(Cube)
    assert "the gradient of input `x` has its sign flipped" in finding.notes
    assert verdicts(check) == {"encoder": "failed", "encoder.2": "failed", "head": "passed"}


def test_a_packed_lstm_with_dropout_passes():
    class Tagger(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = PackedEncoder(), nn.Linear(48, 3)

        def loss(self, batch):
            x, lengths, y = batch
            return F.cross_entropy(self.head(self.encoder(x, lengths)), y)

    data = loader(torch.randn(256, 8, 6), torch.randint(1, 9, (256,)), torch.randint(3, (256,)), batch_size=256)
    check = GradCheck(modules="encoder*")
    fit(Tagger(), check, steps=1, data=data)
    assert verdicts(check) == {"encoder": "passed", "encoder.lstm": "passed"}


def test_an_embedding_and_the_linear_that_it_feeds_pass():
    model = Classifier()
    model.encoder = nn.Embedding(20, 16)
    check = GradCheck(modules=["encoder", "head"])
    fit(model, check, steps=1, data=loader(torch.randint(20, (32,)), torch.randint(3, (32,))))
    assert verdicts(check) == {"encoder": "passed", "head": "passed"}


@pytest.mark.parametrize(("wrong", "verdict"), [(False, "passed"), (True, "failed")])
def test_a_function_with_a_large_constant_is_judged_by_its_backward(wrong, verdict):
    class Penalised(Classifier):
        def loss(self, batch):
            return super().loss(batch) + 1e-3 * self.energy(self.encoder(batch[0]))

    model = Penalised()
    model.energy = Apply(OffsetEnergy.apply, 0.8, wrong)
    check = GradCheck(modules="energy")
    fit(model, check, steps=1)
    assert verdicts(check) == {"energy": verdict}
    assert len(check.findings) == wrong


def test_gradient_reversal_is_no_finding_and_no_all_clear():
    check = GradCheck(modules="encoder")
    fit(with_activation(Apply(Reverse.apply)), check, steps=1)
    assert (verdicts(check), check.findings) == ({"encoder": "inconclusive"}, [])
    assert check.skipped() == "no probe reached a verdict"


def test_a_fault_that_comes_and_goes_is_found_and_resolved_at_the_interval():
    class Drifting(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder[2].constants = (2 if 3 <= batch_idx < 7 else 1,)

    model = Drifting()
    model.encoder.append(Apply(Cube.apply, 1))
    check = Recorded(modules="encoder", every_n_steps=4)
    fit(model, check, steps=10)
    assert check.results == [(0, "encoder", "passed"), (4, "encoder", "failed"), (8, "encoder", "passed")]
    finding = only(check.findings)
    assert (finding.step, finding.resolved_step) == (4, 8)


def test_a_module_that_is_not_called_is_tried_again():
    class Late(Classifier):
        def forward(self, x):
            return super().forward(x) if self.global_step >= 2 else self.encoder(x)

    check = Recorded(modules="head")
    fit(Late(), check, steps=8)
    assert check.results == [(0, "head", "inconclusive"), (1, "head", "inconclusive"), (4, "head", "passed")]


def test_a_resumed_run_keeps_the_schedule(tmp_path):
    trainer = fit(Classifier(), Recorded(modules="head", every_n_steps=5), steps=3)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    check = Recorded(modules="head", every_n_steps=5)
    resumed = L.Trainer(**QUIET, max_steps=7, callbacks=[check])
    resumed.fit(Classifier(), classification(), ckpt_path=tmp_path / "last.ckpt")
    assert check.results == [(5, "head", "passed")]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical_with_probes(precision):
    class Logs(nn.Module):
        def __init__(self, owner):
            super().__init__()
            self.owners = [owner]

        def forward(self, x):
            self.owners[0].log("activation", x.mean())
            return x + torch.rand(())

    def run(*callbacks):
        L.seed_everything(0, verbose=False)
        model = Classifier()
        model.encoder.extend([nn.BatchNorm1d(16), nn.Dropout(), Logs(model)])
        return fingerprint(fit(model, *callbacks, steps=5, precision=precision))

    check = GradCheck(modules=["encoder", "head"], every_n_steps=2)
    assert run(check) == run()
    assert verdicts(check) == {"encoder": "passed", "head": "passed"}


def test_a_compiled_model_is_probed():
    model = with_activation(Apply(Cube.apply, 2))
    model.encoder = torch.compile(model.encoder, backend="eager")
    check = GradCheck(modules="encoder")
    fit(model, check, steps=1)
    assert only(check.findings).subjects == ("encoder.2",)


def test_a_limit_is_given_as_the_reason():
    check = GradCheck(modules="encoder", max_elements=100)
    fit(Classifier(), check, steps=1)
    assert "`max_elements=100`" in only(check.probes).reason


def test_without_modules_it_says_that_it_looked_at_nothing():
    check = GradCheck()
    fit(Classifier(), check, steps=1)
    assert (check.probes, check.skipped()) == ([], "no `modules` are named")


def test_a_name_that_matches_nothing_raises_before_the_first_step():
    model = Classifier()
    with pytest.raises(ValueError, match=r"`encodr` in `modules` matches no submodule; did you mean `encoder`"):
        fit(model, GradCheck(modules=["head", "encodr"]))
    assert model.global_step == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("modules", [3]), ("modules", ""), ("every_n_steps", 0), ("max_seconds", -1), ("max_elements", 0.5)],
)
def test_a_bad_setting_raises_at_once(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        GradCheck(**{name: value})
