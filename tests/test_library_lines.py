"""A fault inside a library is blamed on the user's line that chose or called it."""

import runpy

import pytest
import torch
from kit import marked_line, only
from torch import nn

from lightning_gradguard import explain

LIBRARY = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Layer(nn.Module):
    def __init__(self, scale=1.0, fixed=False):
        super().__init__()
        self.inner, self.scale, self.fixed, self.saving = nn.Linear(8, 8), scale, fixed, False

    def forward(self, x, mask=None):
        x = checkpoint(self.inner, x, use_reentrant=True) if self.saving else self.inner(x)
        x = x.detach() if self.fixed else x
        return x * self.scale if mask is None else x.masked_fill(mask, 0)

    def encode(self, x):
        with torch.no_grad():
            return self(x)

    def gradient_checkpointing_enable(self):
        self.saving = True

class Encoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.depth, self.stem = depth, nn.Linear(8, 8)
        self.low = nn.Linear(8, 8)
        self.middle = nn.Sequential(nn.Linear(8, 8))
        self.high = Layer()

    def forward(self, x):
        for stage in [self.stem, self.low, self.middle, self.high][: self.depth]:
            x = stage(x)
        return x

def create(depth):
    return Encoder(depth)
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "site-packages" / "layers.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    return type("Library", (), runpy.run_path(str(path)))


class Own(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.head = nn.Linear(8, 1)
        self.build(library)

    def build(self, library):
        self.body = library.Layer()

    def forward(self, x):
        return self.body(x)


class ZeroScale(Own):
    def build(self, library):
        self.body = nn.Sequential(
            nn.Identity(),
            library.Layer(scale=0.0),  # here
        )


class Fixed(Own):
    def build(self, library):
        self.body = library.Layer(fixed=True)  # here


class Masked(Own):
    def forward(self, x):
        return self.body(x, mask=torch.ones(8, dtype=torch.bool))  # here


class Serving(Own):
    def forward(self, x):
        return self.body.encode(x)  # here


class Checkpointed(Own):
    def build(self, library):
        self.body = library.Layer()
        self.body.gradient_checkpointing_enable()  # here


class Shallow(Own):
    def build(self, library):
        encoder = library.create(depth=1)  # here
        self.body = encoder


def findings_of(model):
    return explain(model, lambda: model.head(model(x := torch.randn(4, 8)) + x).square().mean())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("kind", "advice", "inside"),
    [
        (ZeroScale, "the arguments on this line", "multiplied by zero"),
        (Fixed, "the arguments on this line", "x.detach()"),
        (Masked, "check the mask", "masked_fill"),
        (Serving, "call the module itself", "no_grad"),
        (Checkpointed, "use_reentrant=False", "use_reentrant=True"),
        (Shallow, "have it left out", "self.low = "),
    ],
)
def test_the_users_line_is_blamed_and_the_librarys_is_a_note(library, kind, advice, inside):
    finding = only(findings_of(kind(library)))
    assert (finding.location.file, finding.location.line) == (__file__, marked_line(kind))
    assert advice in finding.hint
    assert ("freeze" in finding.hint) == (kind is Shallow)
    assert "layers.py" in finding.notes[0]
    assert inside in finding.notes[0]


def test_two_layers_of_one_class_each_get_their_line(library):
    class Both(Own):
        def build(self, library):
            self.left = library.Layer(fixed=True)
            self.right = library.Layer(fixed=True)

        def forward(self, x):
            return self.left(x) + self.right(x)

    found = {finding.subjects[0]: finding.location.source for finding in findings_of(Both(library))}
    assert found == {f"{side}.inner.weight": f"self.{side} = library.Layer(fixed=True)" for side in ("left", "right")}


def test_a_layer_that_was_built_out_of_sight_is_blamed_where_it_is_called(library):
    model = Own(library)
    model.extra = library.Layer(scale=0.0)
    finding = only(explain(model, lambda: model.head(model.extra(x := torch.randn(4, 8)) + model(x)).sum()))
    assert "model.extra(x" in finding.location.source
