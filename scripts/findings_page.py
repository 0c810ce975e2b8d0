"""Writes docs/findings.md from the docstrings of the rules: python scripts/findings_page.py"""

import inspect
import re
from pathlib import Path

from lightning_gradguard.engine import failures
from lightning_gradguard.guard import CHECKS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "findings.md"

BASE = """\
import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gradguard import Check, GradGuard, GradientHistograms


class Base(L.LightningModule):
    rows = 4800

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.encoder(x))

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, index):
        return self.loss(*batch)

    def train_dataloader(self):
        x = torch.randn(self.rows, 8)
        return DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=32, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def configure_callbacks(self):
        return GradGuard()
"""

_OPENING = """\
# Findings

<!-- Made by scripts/findings_page.py from the docstrings of the rules. Edit those. -->

| Severity | Meaning |
|---|---|
| `error` | Proven, and hardly ever meant |
| `warning` | A statistical verdict, a guess, or something that is sometimes meant |
| `info` | What correct recipes commonly do |

One cause gives one finding: symptoms that follow from it become its notes. A finding that stops being true gets a
`resolved_step`, and is reported anew if it returns. Each can be [ignored](configuration.md#ignoring-findings). The
waits below are the defaults, in batches, and are rounded up to the end of a
[window](architecture.md#what-is-read-when).

Each example changes [one small model](#the-model-in-the-examples). Within 150 batches `Broken` gets the finding, on the
line marked `# blamed`, and `Repaired` gets none.
"""
_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def explanations() -> dict[str, list[str]]:
    """The docstrings for each code, that with the example first."""
    texts: dict[str, list[str]] = {}
    for rule in (rule for check in CHECKS for rule in check.rules):
        texts.setdefault(rule.code, []).append(inspect.cleandoc(rule.__doc__ or ""))
    for code, function in zip(failures.CODES, (failures.skipped, failures.failure), strict=True):
        texts[code] = [inspect.cleandoc(function.__doc__ or "")]
    return {code: sorted(each, key=lambda text: not _EXAMPLE.search(text)) for code, each in texts.items()}


def examples() -> list[tuple[str, str]]:
    """Each code with each of its examples."""
    return [(code, one) for code, texts in explanations().items() for text in texts for one in _EXAMPLE.findall(text)]


def page() -> str:
    sections = [f"## {code}\n\n" + "\n\n".join(texts) + "\n" for code, texts in explanations().items()]
    return "\n".join([_OPENING, *sections, f"## The model in the examples\n\n```python\n{BASE}```\n"])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
