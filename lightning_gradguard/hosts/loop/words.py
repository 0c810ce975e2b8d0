"""The advice that speaks of Lightning, as it reads in a plain loop."""

from __future__ import annotations

IN_A_LOOP = {
    "under manual optimization, call `self.lr_schedulers().step()` yourself": "call the scheduler's `step()`",
    "; `interval` has no effect": " after each step of the optimizer, or after each epoch",
    "take the length from `self.trainer.estimated_stepping_batches`": "count its length in calls of its `step()`",
    'return it with `"interval": "epoch"`': "step it once an epoch",
    ", and Lightning leaves it: call `train()` before `fit`": ": call `train()` before the loop",
    "; Lightning does so only after its own validation": "",
    "leave the modes to Lightning here": "call `eval()` before the evaluation and `train()` after it",
    "`self.global_rank`": "`torch.distributed.get_rank()`",
    "make the sampler take only this rank's share": "give the loader a `DistributedSampler`",
    "`self.manual_backward(loss)`": "`loss.backward()` before the optimizer's step",
    "set `gradient_clip_val`": "call `clip_grad_norm_` before the optimizer's step",
    "use `bf16-mixed`": "autocast to bfloat16",
    "as `bf16-mixed` and `16-mixed` do": "and compute under `torch.autocast`",
    "that `self.optimizers()` returns": "that was built from this model's parameters",
    "create or replace layers before `configure_optimizers` runs: in `__init__` or `setup`": (
        "build the optimizer from this model's parameters, after its layers are created or replaced"
    ),
    "in `__init__` or `setup`, not in a hook of each epoch": "before the loop",
    "in `__init__` or `setup`": "in `__init__`",
    "log what a scheduler monitors with `sync_dist=True`": "average what a scheduler monitors over the ranks",
    "use `self.manual_backward`": "call the DDP wrapper, not the module in it",
}


def in_a_loop(advice: str) -> str:
    for lightning, plain in IN_A_LOOP.items():
        advice = advice.replace(lightning, plain)
    return advice
