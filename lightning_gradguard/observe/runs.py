"""Works out what can be observed in a run."""

from __future__ import annotations

from lightning.pytorch import Trainer

from lightning_gradguard.observe import internals, strategies
from lightning_gradguard.observe.observations import Run
from lightning_gradguard.signals import Symptom, skipped, untraced
from lightning_gradguard.tracing.selftest import why_tracing_fails


def describe_run(trainer: Trainer, trace: bool, replay: bool) -> tuple[Run, list[Symptom]]:
    """The run, and a note on each thing that it does not allow."""
    module = trainer.lightning_module
    unreadable = strategies.why_gradients_are_unreadable(trainer)
    sharded = strategies.is_sharded(trainer)
    untraceable = "the model is sharded" if sharded else trace and not unreadable and why_tracing_fails()
    limits = []
    if unreadable:
        limits.append(skipped("gradients", f"only the loss is checked: {unreadable}"))
    elif trace and untraceable:
        limits.append(untraced(untraceable))
    run = Run(
        module,
        manual=not module.automatic_optimization,
        planned_steps=internals.planned_steps(trainer),
        world_size=trainer.world_size,
        sharded=sharded,
        unreadable=unreadable,
        can_trace=trace and not (untraceable or unreadable),
        can_replay=replay,
    )
    return run, limits
