import lightning as L
import pytest
import torch
from kit import CAN_SCRIPT, Classifier, fingerprint, loader, marked_line, only, skipped, status_of, watch
from kit import fit as train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard.checks.batch_mixing import BatchMixing
from lightning_gradguard.checks.batch_mixing.mixing_in_copy import MixingInCopy
from lightning_gradguard.checks.batch_mixing.mixing_in_trace import MixingInTrace
from lightning_gradguard.evidence.graph import Graphs, LossGraph, Operation
from lightning_gradguard.evidence.mixing import MixingTrials
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.signals import TooEarly, Unchanged, Undecided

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


class Scored(nn.Linear):
    def __init__(self):
        super().__init__(8, 16)

    def forward(self, x):
        states = super().forward(x)
        return (states[..., :1].softmax(0) * states).sum(1)  # here


IN_THE_GRAPH = [
    (Viewed, "encoder"),
    (ViewedAtAFixedSize, "encoder"),
    (Unflattened, "encoder"),
    (Scored, "encoder"),
    (Recurrent, "encoder.layer"),
    (Attending, "encoder.layer.self_attn"),
]


class Inline(Classifier):
    """Runs the encoder's code in its step, where no copy is taken of it, and counts the steps under a mode."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.traced = encoder, 0

    def training_step(self, batch, batch_idx):
        self.traced += torch._C._len_torch_function_stack()
        return F.cross_entropy(self.head(self.encoder.forward(batch[0])), batch[1])


@pytest.mark.parametrize("encoder", [Viewed, ViewedAtAFixedSize, Unflattened, Scored])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_mistake_in_the_step_itself_is_found_by_one_trace(encoder, precision):
    model = Inline(encoder())
    finding = only(watch(BatchMixing(), model, steps=60, data=sequences(), precision=precision).findings)
    assert (finding.severity, finding.location.line, model.traced) == ("warning", marked_line(encoder), 1)
    assert (finding.subjects, finding.resolved_step, "traced step" in finding.notes[0]) == ((), None, True)


@pytest.mark.parametrize(("encoder", "subject"), IN_THE_GRAPH)
def test_a_mistake_is_found_where_no_copy_may_run(encoder, subject, tmp_path):
    class Noting(encoder):
        def forward(self, x):
            with open(tmp_path / "calls", "a") as file:
                file.write(".")
            return super().forward(x)

    finding = only(watch(BatchMixing(), around(Noting()), steps=20, data=sequences()).findings)
    assert (finding.subjects, finding.location.line) == ((subject,), marked_line(encoder))
    assert ("traced step" in finding.notes[0], len((tmp_path / "calls").read_text())) == (True, 20)


@pytest.mark.parametrize(("encoder", "subject"), IN_THE_GRAPH)
def test_what_the_copy_and_the_trace_both_see_is_one_finding(encoder, subject):
    finding = only(watch(BatchMixing(), around(encoder()), steps=20, data=sequences()).findings)
    assert (finding.subjects, finding.resolved_step) == ((subject,), None)


def test_a_healthy_step_is_never_traced():
    model = Inline(TimeFirst())
    check = watch(BatchMixing(max_seconds=1e-9), model, steps=20, data=sequences())
    assert (check.findings, model.traced) == ([], 0)
    assert skipped(check).endswith("the graph was read instead")


class Packing(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(8, 16, batch_first=True)

    def training_step(self, batch, batch_idx):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0], [8, 7, 6, 5, 8, 3, 2, 1], True, enforce_sorted=False)
        return F.cross_entropy(self.head(self.encoder(packed)[1][0][-1]), batch[1])


def test_a_packed_sequence_as_long_as_the_batch_is_no_finding():
    assert watch(BatchMixing(), Packing(), steps=3, data=sequences(length=8, batch_size=8)).findings == []


def test_one_step_is_too_few_to_pass():
    assert status_of(watch(BatchMixing(), Classifier(), steps=1)).outcome == "too few steps"


def softmax_between_layers(dim, samples=(BATCH,)):
    weight = Operation("Parameter", (BATCH, BATCH))
    first = Operation("Mm", (BATCH, BATCH), [None, weight])
    softmax = Operation("Softmax", (BATCH, BATCH), [first], dims=(dim,))
    second = Operation("Mm", (BATCH, BATCH), [softmax, weight])
    return Graphs([LossGraph(0, [Operation("Sum", (), [second]), second, softmax, first, weight], samples=samples)])


def test_a_sign_asks_for_a_trace_and_does_not_pass_without_one():
    said = list(MixingInTrace().judge(softmax_between_layers(0), Traces(), None, None))
    assert list(map(type, said)) == [Suspicion, Undecided]


@pytest.mark.parametrize("graphs", [softmax_between_layers(-1), softmax_between_layers(0, samples=())])
def test_another_axis_or_a_single_sample_is_no_sign(graphs):
    assert list(MixingInTrace().judge(graphs, Traces(), None, None)) == []


def test_copies_of_only_some_modules_do_not_pass():
    rule = MixingInCopy()

    def doubts(trials):
        return [each for each in rule.judge(trials, None, Model()) if not isinstance(each, Unchanged)]

    assert doubts(None) == [TooEarly(1, 2)]
    assert doubts(MixingTrials(["head"], obstacle="why")) == doubts(None) == [Undecided("why")]
    assert doubts(MixingTrials(["encoder", "head"])) == doubts(MixingTrials(obstacle="why")) == []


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


@pytest.mark.skipif(not CAN_SCRIPT, reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("sibling", "outcome"), [(Pooled, "found"), (TimeFirst, "skipped")])
def test_the_modules_beside_a_scripted_one_are_judged_and_the_whole_does_not_pass(sibling, outcome):
    model = around(nn.Sequential(torch.jit.script(nn.Tanh()), sibling()))
    status = status_of(watch(BatchMixing(), model, steps=12, data=sequences()))
    assert (status.outcome, "TorchScript" in status.detail) == (outcome, outcome == "skipped")


def test_a_module_whose_copy_raises_is_not_passed_for_the_sake_of_another():
    class TrainingOnly(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 / self.training)

    class Stepwise(Classifier):
        def loss(self, batch):
            return F.cross_entropy(self.head(self.encoder(batch[0])), batch[1])

    model = Stepwise()
    model.encoder = TrainingOnly(8, 16)
    assert skipped(watch(BatchMixing(), model, steps=2)).startswith("`encoder` was not judged, since its copy raises")


def test_a_limit_is_given_as_the_reason():
    assert "`max_seconds=1e-09`" in skipped(watch(BatchMixing(max_seconds=1e-9), Classifier(), steps=2))


@pytest.mark.parametrize("name", ["every_n_steps", "max_seconds"])
def test_a_bad_setting_raises_at_once(name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        BatchMixing(**{name: 0})


def test_equal_samples_do_not_make_time_pass_for_the_batch():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.GRU(8, 3, batch_first=True)

        def forward(self, x):
            return self.rnn(x)[0]

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Recurrent(), torch.nn.Identity()

        def loss(self, batch):
            return self.encoder(batch[0]).square().mean()

    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(1, 16, 8).repeat(64, 1, 1)), 16)
    assert watch(BatchMixing(), Model(), data=data, steps=4).findings == []


def test_a_model_of_thousands_of_modules_is_first_copied_in_its_101st_batch():
    def model():
        crowded = Classifier()
        crowded.encoder.append(nn.Softmax(dim=0))
        crowded.spare = nn.ModuleList(nn.Identity() for _ in range(2001))
        return crowded

    healthy = model()
    del healthy.encoder[-1]
    assert "left for the second round" in str(status_of(watch(BatchMixing(), healthy, steps=20)))
    assert status_of(watch(BatchMixing(), healthy, steps=110)).outcome == "passed"
    assert only(watch(BatchMixing(), model(), steps=110).findings).code == "batch-mixing"
