"""Counts the submodule classes of the architectures that a probe runs unasked, forward and backward."""

from collections import Counter
from contextlib import ExitStack

import torch
from architectures import ARCHITECTURES, Task
from running import quiet_and_seeded

from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture
from lightning_gradguard.probing.experiment import Experiment
from lightning_gradguard.probing.limits import MAX_ELEMENTS, Budget, Inconclusive, NotPure, reason_for
from lightning_gradguard.probing.sandbox import plain_autograd


def first_calls(name: str) -> dict[type, Call]:
    task = Task(name).train()
    with ExitStack() as stack:
        captures = [stack.enter_context(Capture(module, MAX_ELEMENTS)) for module in task.model.modules()]
        task.training_step(next(iter(task.train_dataloader())), 0)
    return {type(capture.call.target): capture.call for capture in reversed(captures) if capture.call}


def obstacle(call: Call) -> str:
    try:
        with plain_autograd():
            Experiment(call, Budget()).derivative({}, torch.ones_like)
    except Exception as error:
        has_no_gradient = isinstance(error, Inconclusive) and not isinstance(error, NotPure)
        return "it has no gradient to check" if has_no_gradient else reason_for(error)
    return "it runs"


def main() -> None:
    outcomes: dict[type, str] = {}
    for name in ARCHITECTURES:
        with quiet_and_seeded():
            outcomes |= {kind: obstacle(call) for kind, call in first_calls(name).items() if kind not in outcomes}
    for outcome, count in Counter(outcomes.values()).most_common():
        print(f"{count:4} of {len(outcomes)}: {outcome}")


if __name__ == "__main__":
    main()
