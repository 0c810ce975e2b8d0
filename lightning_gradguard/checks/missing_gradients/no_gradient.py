"""The rule for a gradient that is None."""

from __future__ import annotations

import numpy as np

from lightning_gradguard.checks.missing_gradients.missing import MissingRule
from lightning_gradguard.evidence.parameters import Mask


class NoGradient(MissingRule):
    """A parameter that an optimizer holds has a `.grad` of None. A traced cut in your code is an error after 5 batches.

    A module that is never called, a dropped result and `no_grad` are warnings after 50, or 100 if it once had a
    gradient.

    - **Usual causes:** `detach`, `.data`, `.item()` or numpy on the way to the loss; `sample()` for `rsample()`;
      `argmax`; a helper that was written for inference.
    - **Fix:** keep the value attached at the [line that is named](tracing.md), or freeze the part with
      `requires_grad_(False)`.
    - **Ignore it** for a part that is used only later or at inference, such as a library model's pooler. Idle experts
      and weights that are kept as a moving average are not reported.

    ```python
    class Broken(Base):
        def forward(self, x):
            return self.head(self.encoder(x).detach())  # blamed


    class Repaired(Base):
        def forward(self, x):
            return self.head(self.encoder(x))
    ```
    """

    code = "no-gradient"

    def own(self, missing: Mask, faint: Mask) -> tuple[Mask, Mask]:
        return missing & self.absent, np.zeros_like(faint)
