"""Healthy runs with tensors that lack some of torch's operations, or that are too large to read whole."""

import lightning as L
import pytest
import torch
from kit import Classifier, ManualClassifier, alerts, fingerprint, fit, loader, marked_line, only
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_gradguard import GradGuard, NonFinite, explain
from lightning_gradguard.evidence.numerics import gradient_norms


class Packed(torch.Tensor):
    """Like a quantised weight, it supports only what a layer and an optimizer need."""

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return "Packed"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name not in ("detach", "add_", "_to_copy", "clone"):
            raise NotImplementedError(name)
        result = Packed(func(*tree_map_only(Packed, lambda each: each.values_, args), **kwargs or {}))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, packed):
        return packed.values_.clone()

    @staticmethod
    def backward(ctx, gradient):
        return Packed(gradient)


def float8():
    return torch.randn(40, 8).to(torch.float8_e4m3fn)


ODD = {
    "float8": float8,
    "int8": lambda: torch.ones(40, 8, dtype=torch.int8),
    "bool": lambda: torch.ones(40, 8, dtype=torch.bool),
    "uint16": lambda: torch.ones(40, 8, dtype=torch.uint16),
    "packed bits": lambda: torch.ones(40, 8, dtype=torch.uint8).view(torch.bits4x2),
    "quantised": lambda: torch.quantize_per_tensor(torch.randn(40, 8), 0.1, 0, torch.qint8),
    "compressed rows": lambda: torch.eye(40).to_sparse_csr(),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged),
    "subclass": lambda: Packed(torch.randn(40, 8)),
    "empty": lambda: torch.zeros(0, 8),
}


def failures(guard):
    return [finding.notes for finding in guard.findings if finding.code == "check-failed"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ODD)
def test_an_odd_weight_buffer_and_part_of_the_batch_hide_no_fault(kind):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder.odd = nn.Parameter(ODD[kind](), requires_grad=False)
            self.register_buffer("kept", ODD[kind]())

        def _apply(self, *_):  # moving would not get past some of them
            return self

        def transfer_batch_to_device(self, batch, *_):
            return [*batch, ODD[kind]()]

        def loss(self, batch):
            hidden = self.encoder(batch[0]) + (-9 if self.global_step == 42 else 9)
            return F.cross_entropy(self.head(hidden.sqrt()), batch[1])  # here

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.01)

    guard = GradGuard(non_finite=NonFinite(skip_step=True))
    fit(Model(), guard, steps=52, logger=TensorBoardLogger("logs"))
    assert failures(guard) == []
    assert [finding.code for finding in alerts(guard)] == ["stale-weights", "non-finite"]
    assert alerts(guard)[1].location.line == marked_line(Model)


@pytest.mark.parametrize("kind", ["float8", "subclass"])
def test_an_odd_gradient_costs_at_most_the_verdict_on_its_own_parameter(kind):
    class Model(ManualClassifier):
        def __init__(self):
            super().__init__()
            self.odd = nn.Parameter(ODD[kind]())
            self.unused = nn.Linear(2, 2)

        def forward(self, x):
            weight = self.odd.float() if kind == "float8" else Unpack.apply(self.odd)
            return super().forward(x) + (x @ weight.t())[:, :3]

        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each is not self.odd], lr=0.1)

        def on_train_batch_end(self, *_):
            self.odd.grad = None

    fit(Model(), guard := GradGuard(), logger=TensorBoardLogger("logs"))
    assert failures(guard) == []
    found = {(finding.code, finding.subjects) for finding in guard.findings}
    of_odd = "stale-weights" if kind == "float8" else "check-skipped"
    assert found == {("no-gradient", ("unused.weight", "unused.bias")), (of_odd, ("odd",))}


class Jagged(Classifier):
    def transfer_batch_to_device(self, batch, *_):
        return torch.nested.nested_tensor([batch[0][:5], batch[0][5:]], layout=torch.jagged), batch[1]

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).values(), batch[1])


class Vmapped(Classifier):
    def loss(self, batch):
        return torch.vmap(super().loss)((batch[0].view(2, 8, 8), batch[1].view(2, 8))).mean()


class PartlyScripted(Classifier):
    def __init__(self):
        super().__init__()
        self.encoder[1] = torch.jit.script(nn.Tanh())


class SparseWeight(Classifier):
    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter((torch.eye(8) + torch.eye(8).roll(1, 0)).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.mixer, x.t()).t())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Skipping(Classifier):
    def on_before_batch_transfer(self, batch, _):
        return None if self.trainer.fit_loop.epoch_loop.batch_idx in (0, 1, 8) else batch


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [Jagged, Vmapped, PartlyScripted, SparseWeight, Skipping])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_unusual_steps_are_silent_and_identical(kind, accumulation):
    def train(*callbacks):
        L.seed_everything(0, verbose=False)
        return fingerprint(fit(kind(), *callbacks, steps=44, accumulate_grad_batches=accumulation))

    guard = GradGuard()
    assert train(guard) == train()
    assert alerts(guard) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_with_a_scripted_part_can_be_run_again():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.encoder.append(torch.jit.script(nn.BatchNorm1d(16)))

        def forward(self, x):
            return self.head((self.encoder(x) + (-9 if self.global_step == 2 else 9)).sqrt())  # here

    model = Model()
    assert explain(model, lambda: model.loss((torch.randn(16, 8), torch.arange(16) % 3))) == []
    fit(model, guard := GradGuard(), steps=3)
    assert only(alerts(guard)).location.line == marked_line(Model)
    assert model.encoder[2].num_batches_tracked == 3


def test_a_loss_that_is_a_distributed_tensor_is_judged():
    from torch.distributed.tensor import DTensor, Partial, init_device_mesh

    class Model(Classifier):
        def loss(self, batch):
            return DTensor.from_local(0 * super().loss(batch) + 2, mesh, [Partial()])

    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        mesh = init_device_mesh("cpu", (1,))
        fit(Model(), guard := GradGuard(missing_gradients=False))
    finally:
        torch.distributed.destroy_process_group()
    assert only(guard.findings).code == "constant-loss"


# Sparse tables

ROWS = 200_000


class Table(Classifier):
    def __init__(self, rate):
        super().__init__()
        self.encoder, self.rate = nn.Embedding(ROWS, 16, sparse=True), rate

    def configure_optimizers(self):
        groups = [{"params": self.encoder.parameters(), "lr": self.rate}, {"params": self.head.parameters()}]
        return torch.optim.SGD(groups, lr=0.1)


def some_rows():
    rows = torch.randint(100, (480,)) * 1999 + 7
    return loader(rows, rows % 3)


def test_no_operation_of_ours_reads_a_whole_sparse_table():
    class Reads(TorchDispatchMode):
        whole = ()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor) and not each.is_sparse]
            looks_up = func.is_view or func.overloadpacket.__name__ in ("index", "embedding", "add_")
            self.whole += (func,) * (not looks_up and any(tensor.numel() >= ROWS for tensor in tensors))
            return func(*args, **kwargs or {})

    model, guard = Table(rate=1.0), GradGuard(gradcheck=False, batch_mixing=False)
    with Reads() as reads:
        fit(model, guard, data=some_rows(), logger=TensorBoardLogger("logs"))
    assert (reads.whole, guard.findings) == ((), [])


def test_a_sparse_table_that_stands_still_is_found():
    fit(Table(rate=1e-30), guard := GradGuard(), data=some_rows(), steps=80)
    assert (only(alerts(guard)).code, only(alerts(guard)).subjects) == ("stale-weights", ("encoder.weight",))


def test_the_norm_of_a_sparse_gradient_adds_up_the_rows_that_repeat():
    table = nn.Embedding(9, 4, sparse=True)
    (table(torch.tensor([7, 1, 7, 3, 1, 7])) * torch.randn(6, 4)).sum().backward()
    assert gradient_norms([table.weight]).total == pytest.approx(table.weight.grad.to_dense().norm().item())
