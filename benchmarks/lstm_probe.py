"""Times one probe of a packed three-layer LSTM with dropout against five of its training steps."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_gradguard import probe

BATCH, LENGTH, FEATURES, WIDTH, CLASSES = 256, 50, 64, 128, 10
REPEATS = 5


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, WIDTH, num_layers=3, dropout=0.5, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        last_layer: Tensor = hidden[-1]
        return last_layer


def median_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main() -> None:
    torch.manual_seed(0)
    encoder, head = Encoder(), nn.Linear(WIDTH, CLASSES)
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
    x = torch.randn(BATCH, LENGTH, FEATURES, requires_grad=True)
    lengths, labels = torch.randint(1, LENGTH + 1, (BATCH,)), torch.randint(CLASSES, (BATCH,))

    def five_steps() -> None:
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(encoder(x, lengths)), labels).backward()
            optimizer.step()

    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s), medians of {REPEATS}")
    print(probe(encoder, x, lengths))
    print(f"one probe:           {median_seconds(lambda: probe(encoder, x, lengths)):.2f} s")
    print(f"five training steps: {median_seconds(five_steps):.2f} s")


if __name__ == "__main__":
    main()
