"""The rule for a gradient that is zero, or mere rounding noise."""

from __future__ import annotations

from lightning_gradguard.checks.missing_gradients.missing import MissingRule
from lightning_gradguard.evidence.parameters import Mask


class ZeroGradient(MissingRule):
    """The gradient is exactly zero, or one operation leaves next to nothing of it, for 50 batches.

    - **Usual causes:** dead ReLUs; a saturated clamp; `round` or `sign`; a softmax or a normalisation over one element;
      a factor of zero; two terms that cancel.
    - **Fix:** change the operation that is named, or bring its input back into range.
    - **Ignore it** for a loss weight that starts at zero on purpose. Adapters that start at zero and biases that a
      normalisation cancels are not reported.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(x).sign())  # blamed


    class Repaired(Base):
        def forward(self, x):
            hidden = self.encoder(x)
            return self.head(hidden + (hidden.sign() - hidden).detach())
    ```
    """

    code = "zero-gradient"

    def own(self, missing: Mask, faint: Mask) -> tuple[Mask, Mask]:
        return missing & ~self.absent, faint
