import lightning as L
import pytest
import torch
from kit import Classifier, fingerprint, loader, marked_line, only, skipped, watch
from kit import fit as train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard.checks.batch_mixing import BatchMixing

BATCH = 16


def sequences(length=6, batch_size=BATCH):
    return loader(torch.randn(64, length, 8), torch.randint(3, (64,)), batch_size=batch_size)


def around(encoder):
    model = Classifier()
    model.encoder = encoder
    return model


class Viewed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[1].view(len(x), -1)  # here


class ViewedAtAFixedSize(Viewed):
    def forward(self, x):
        return self.rnn(x)[1].view(BATCH, 16)  # here


class Unflattened(nn.Linear):
    def __init__(self):
        super().__init__(8, 16)

    def forward(self, x):
        rows = super().forward(x.reshape(-1, 8))
        return rows.view(-1, len(x), 16).mean(0)  # here


class Pooled(nn.Linear):
    def __init__(self):
        super().__init__(8, 16)

    def forward(self, x):
        weights = x[..., :1].softmax(0)  # here
        return super().forward((weights * x).sum(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(8, 16)

    def forward(self, x):
        return self.layer(x)[0][:, -1]  # here


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.out = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 16)

    def forward(self, x):
        return self.out(self.layer(x).mean(1))  # here


@pytest.mark.parametrize(
    ("encoder", "subject", "advice"),
    [
        (Viewed, "encoder", "permute"),
        (ViewedAtAFixedSize, "encoder", "permute"),
        (Unflattened, "encoder", "permute"),
        (Pooled, "encoder", "axis"),
        (Recurrent, "encoder.layer", "batch_first"),
        (Attending, "encoder.layer.self_attn", "batch_first"),
    ],
)
def test_a_mistake_is_one_warning_with_its_module_and_line(encoder, subject, advice):
    finding = only(watch(BatchMixing(), around(encoder()), steps=2, data=sequences()).findings)
    assert (finding.code, finding.severity, finding.subjects) == ("batch-mixing", "warning", (subject,))
    assert finding.location.line == marked_line(encoder)
    assert advice in finding.hint


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"data": 2}])
def test_it_is_found_under_autocast_and_in_a_batch_of_two(options):
    options = {**options, "data": sequences(batch_size=options.get("data", BATCH))}
    assert only(watch(BatchMixing(), around(Pooled()), steps=2, **options).findings).subjects == ("encoder",)


def test_a_model_that_returns_its_loss_is_judged_by_its_parts():
    class Whole(Classifier):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y)

        def loss(self, batch):
            return self(*batch)

    model = Whole()
    model.encoder = Pooled()
    assert only(watch(BatchMixing(), model, steps=2, data=sequences()).findings).subjects == ("encoder",)


def test_a_fault_behind_a_gate_that_starts_shut_is_found_later():
    class Gated(Classifier):
        def forward(self, x):
            return super().forward(x + (self.gate * x).softmax(0))  # here

        def on_train_batch_start(self, batch, batch_idx):
            self.gate = float(self.global_step > 20)

    finding = only(watch(BatchMixing(), Gated(), steps=110).findings)
    assert (finding.step, finding.subjects, finding.location.line) == (100, (), marked_line(Gated))


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 16)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


class TimeFirst(Recurrent):
    def forward(self, x):
        return self.layer(x.transpose(0, 1))[0][-1]


CORRECT = {
    "batch norm": lambda: nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout()),
    "batch norm without running statistics": lambda: Then(nn.BatchNorm1d(16, track_running_stats=False)),
    "similarities": lambda: Then(lambda h: (h @ h.T).softmax(0) @ h),
    "mixup": lambda: Then(lambda h: 0.7 * h + 0.3 * h.roll(1, 0)),
    "as many features as samples": lambda: Then(lambda h: h.softmax(1)),
    "heads folded into the batch": lambda: Then(lambda h: h.view(-1, 4).softmax(1).view(len(h), 16)),
}


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_recipe_is_looked_at_and_no_finding(case):
    check = watch(BatchMixing(), around(CORRECT[case]()), steps=2)
    assert (check.findings, skipped(check)) == ([], "")


@pytest.mark.parametrize("length", [6, BATCH])
def test_a_model_that_transposes_for_its_layer_is_no_finding(length):
    check = watch(BatchMixing(), around(TimeFirst()), steps=2, data=sequences(length))
    assert (check.findings, skipped(check)) == ([], "")


@pytest.mark.parametrize("length", [6, BATCH])
@pytest.mark.parametrize("collated", [False, True])
def test_time_first_batches_are_no_finding(collated, length):
    class Tagger(Classifier):
        def forward(self, x):
            return self.head(self.encoder(x)[0])

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def time_first(samples):
        return [torch.stack(field, 1) for field in zip(*samples, strict=True)]

    samples = [(torch.randn(length, 8), torch.randint(3, (length,))) for _ in range(BATCH)]
    data = DataLoader(samples, BATCH, collate_fn=time_first) if collated else [time_first(samples)]
    model = Tagger()
    model.encoder = nn.LSTM(8, 16)
    check = watch(BatchMixing(), model, steps=2, data=data if collated else DataLoader(data, batch_size=None))
    assert (check.findings, skipped(check)) == ([], "")


def test_streams_that_the_loader_cuts_into_chunks_of_time_are_no_finding():
    class Streaming(Classifier):
        def forward(self, x):
            outputs, state = self.encoder(x, self.state)
            self.state = state.detach()
            return self.head(outputs).transpose(1, 2)

    model = Streaming()
    model.encoder, model.state = nn.GRU(8, 16), None
    data = DataLoader(TensorDataset(torch.randn(60, 12, 8), torch.randint(3, (60, 12))), batch_size=6)
    check = watch(BatchMixing(), model, steps=2, data=data)
    assert (check.findings, skipped(check)) == ([], "")


def test_a_statistic_of_the_batch_is_info():
    finding = only(watch(BatchMixing(), around(Then(lambda h: h + h.std(0).mean())), steps=2).findings)
    assert (finding.severity, finding.label) == ("info", "`std` is taken across the samples")


def test_training_is_bit_identical():
    class Restless(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.99)
            return super().forward(x) + torch.rand(())

    def run(*callbacks):
        L.seed_everything(0, verbose=False)
        frozen = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False).eval()
        model = around(nn.Sequential(frozen, Pooled(), nn.BatchNorm1d(16), Restless(16, 16)))
        return fingerprint(train(model, *callbacks, steps=5, data=sequences()))

    check = BatchMixing(every_n_steps=2)
    assert run(check) == run()
    assert only(check.findings).subjects == ("encoder.1",)


def test_a_compiled_model_is_skipped_with_the_reason():
    check = watch(BatchMixing(), around(torch.compile(Pooled(), backend="eager")), steps=2, data=sequences())
    assert check.findings == []
    assert "compiled" in skipped(check)


def test_a_limit_is_given_as_the_reason():
    assert "`max_seconds=1e-09`" in skipped(watch(BatchMixing(max_seconds=1e-9), Classifier(), steps=2))


@pytest.mark.parametrize("name", ["every_n_steps", "max_seconds"])
def test_a_bad_setting_raises_at_once(name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        BatchMixing(**{name: 0})
