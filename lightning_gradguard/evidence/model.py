"""What holds for the whole run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field

from torch import nn

from lightning_gradguard.common.names import clean
from lightning_gradguard.common.records import record


@record
class Plan:
    """The limits of the run, which early stopping may cut short. Each is None if it is open or unknown.

    Attributes:
        steps: Optimizer steps in all; under manual optimization, batches.
        per_epoch: The same in one epoch.
        batch_size: That of one rank's loader.
        accumulation: How many batches make a step.
    """

    steps: int | None = None
    per_epoch: int | None = None
    batch_size: int | None = None
    accumulation: int = 1

    @property
    def epochs(self) -> int | None:
        return -(-self.steps // self.per_epoch) if self.steps and self.per_epoch else None


@record
class Model:
    """The model and how it is trained.

    Attributes:
        classes: The class of each module by name, for searches in the source. The root is ``""``.
        manual: Whether the user's step calls backward and steps the optimizers itself.
        planned_steps: How long training is set to last, if that is known.
        world_size: The number of ranks.
        drops_non_finite_updates: Whether an update that holds a NaN is dropped.
        callbacks: The classes of the callbacks, also for searches.
        plan: The limits of the run.
        overfits: Whether the loop is told to repeat a few batches.
        replicated: Whether several ranks are meant to have equal weights.
        data_classes: Those that provide the data, besides the model's.
        loop: Outside a Trainer, a class whose methods are the loop's code and the model's.
    """

    classes: Mapping[str, type] = field(default_factory=lambda: {"": nn.Module})
    manual: bool = False
    planned_steps: int | None = None
    world_size: int = 1
    drops_non_finite_updates: bool = False
    callbacks: Sequence[type] = ()
    plan: Plan = Plan()
    overfits: bool = False
    replicated: bool = False
    data_classes: Sequence[type] = ()
    loop: type | None = None

    @property
    def training(self) -> type:
        """The class whose methods run the training."""
        return self.loop or self.classes[""]

    @property
    def all_classes(self) -> list[type]:
        """Those of the modules, the root's first, and of the callbacks."""
        return [*dict.fromkeys([self.training, *self.classes.values()]), *self.callbacks]


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Submodules by name. A wrapper gives way to the module that it wraps."""
    return {clean(name): module for name, module in model.named_modules()}


def classes_of(model: nn.Module) -> dict[str, type]:
    return {name: type(module) for name, module in modules_of(model).items()}


def has_frozen_tables(model: nn.Module) -> bool:
    """Whether it has embeddings, and none that learns."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return bool(tables) and not any(weight.requires_grad for table in tables for weight in table.parameters())


def is_compiled(model: nn.Module) -> bool:
    """Whether the model or a part of it went through ``torch.compile``."""
    return getattr(model, "_compiler_ctx", None) is not None or any(
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )
