"""Torch iterates over its global step hooks, so a change to their table makes a step that is under way raise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from kit import Classifier, fit
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gradguard import GradGuard


def test_another_threads_step_survives_our_steps():
    inside, go_on, steps = threading.Barrier(3), threading.Event(), []
    before, after = (torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]) for _ in range(2))

    def hold(held):
        def hook(optimizer, *_):
            if optimizer is held:
                inside.wait(60)
                go_on.wait(60)

        return hook

    class Model(Classifier):
        def on_after_backward(self):
            if self.global_step == 25:
                go_on.set()
                assert [step.exception() for step in steps] == [None, None]

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                steps.extend(pool.submit(optimizer.step) for optimizer in (before, after))
                inside.wait(60)

    # The change is noticed only if another hook follows the one that waits.
    with (
        register_optimizer_step_pre_hook(hold(before)),
        register_optimizer_step_pre_hook(lambda *_: None),
        register_optimizer_step_post_hook(hold(after)),
        register_optimizer_step_post_hook(lambda *_: None),
        ThreadPoolExecutor(2) as pool,
    ):
        fit(Model(), GradGuard(), steps=30)
    assert go_on.is_set()
