"""Compares the CPU time of a traced training step of a small GPT-2 with that of a plain one."""

import statistics
import time
from contextlib import nullcontext

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.recorder import Recorder

LAYERS, WIDTH, VOCABULARY, BATCH, LENGTH = 4, 128, 1000, 8, 64
REPEATS = 21
KINDS = ("plain", "traced", "traced with magnitudes")


def main() -> None:
    torch.manual_seed(0)
    config = GPT2Config(n_layer=LAYERS, n_embd=WIDTH, n_head=4, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))

    def seconds_of_step(kind: str) -> float:
        started = time.process_time()
        recorder = None
        if kind != "plain":
            recorder = Recorder(model, dict(model.named_parameters()), tokens, step=0, deep=kind != "traced")
        with recording(recorder) if recorder else nullcontext():
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        if recorder and recorder.trace.error:
            raise recorder.trace.error
        return time.process_time() - started

    # Taking turns spreads any drift of the machine over all kinds.
    rounds = [[seconds_of_step(kind) for kind in KINDS] for _ in range(REPEATS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s), medians of {REPEATS}")
    for kind, seconds in zip(KINDS, medians, strict=True):
        print(f"{kind:<23} {1000 * seconds:6.1f} ms  {seconds / medians[0]:.2f} times")


if __name__ == "__main__":
    main()
