"""The rule for a prediction that can read its own target."""

from __future__ import annotations

from collections.abc import Iterator

from typing_extensions import override

from lightning_gradguard.checks.lines import at
from lightning_gradguard.checks.look_rule import LookRule
from lightning_gradguard.evidence.looks.leaks import Leak
from lightning_gradguard.evidence.looks.look import LeakLooks, Look
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.signals import Symptom

_WORDS = {
    "unshifted": (
        "the target at each place is the token that the model is fed there",
        "this compares each output with its own input",
        "shift by one: feed `tokens[:, :-1]`, and predict `tokens[:, 1:]`",
    ),
    "future": (
        "the target is the next token of the input, and the output depends on that token",
        "later places are mixed in here",
        "hide later places: with `is_causal=True`, or with one-sided padding or a one-way recurrence\n"
        "True in a mask means visible to `scaled_dot_product_attention`, and hidden to `MultiheadAttention`",
    ),
    "unmasked": (
        "few places have a target, and the input still holds the target there",
        "this compares each output with its own input",
        "replace the chosen tokens in the input, and keep the originals only in the labels",
    ),
}
_OUTSIDE = {
    "unshifted": "check whether the library shifts the labels itself, and what you feed its decoder",
    "future": "check that the model is set up as a decoder, and any attention mask that you pass",
    "unmasked": "",
}


class TargetLeak(LookRule):
    """The targets of a cross-entropy are tokens of the input, and each prediction depends on its own.

    The loss falls to zero, and generation fails. The gradient of a few predictions is followed back to the embedding,
    once, with torch's own formulas. A source that is read both ways, as by an autoencoder, is not reported, and
    neither is a model that reads one token at a time. The embedding must be trainable.

    - **Usual causes:** labels that are not shifted; a causal mask that is missing or has the wrong sense.
    - **Fix:** predict each token from the earlier ones only.
    - **Ignore it** if each token is meant to be reconstructed from itself.

    ```python
    class Broken(Base):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Embedding(4, 16), nn.Tanh())

        def forward(self, text):
            return self.head(self.encoder(text).cumsum(1)).transpose(1, 2)

        def loss(self, x, y):
            text = torch.stack([y, y + 1, y + 2, y + 3], 1) % 4
            return F.cross_entropy(self(text), text)  # blamed


    class Repaired(Broken):
        def loss(self, x, y):
            text = torch.stack([y, y + 1, y + 2, y + 3], 1) % 4
            return F.cross_entropy(self(text[:, :-1]), text[:, 1:])
    ```
    """

    code = "target-leak"
    needs = (LeakLooks, Traces)

    @override
    def symptoms(self, look: Look) -> Iterator[Symptom]:
        for leak in look.of(Leak):
            note, label, hint = _WORDS[leak.kind]
            yield self.warning(
                "each prediction can read its own target",
                notes=[note],
                hint=hint,
                outside_hint=_OUTSIDE[leak.kind],
                **at(leak.stack, label),
            )
