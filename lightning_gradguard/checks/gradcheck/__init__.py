"""Does each backward compute the derivative of its forward?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_gradguard.checks.base import Check, rules_in
from lightning_gradguard.common import settings
from lightning_gradguard.common.settings import Count, Names, Unset
from lightning_gradguard.evidence.probes import ProbeSettings
from lightning_gradguard.findings import ProbeResult
from lightning_gradguard.probing.api import Extent, probe_with
from lightning_gradguard.probing.limits import MAX_ELEMENTS, MAX_SECONDS, Budget


class GradCheck(Check):
    """Compares backward passes with float64 finite differences, on a copy and at their real inputs.

    With no modules named it finds the custom ``autograd.Function`` classes and operators in the graph, and probes them
    and the modules that call them. Each round also probes one other submodule. A compiled model is then skipped,
    and so is code that is not plainly pure.

    A named module is probed in the first batch that calls it and then at the interval. A compiled model runs those
    batches uncompiled.

    Args:
        modules: Names as in ``named_modules``, or globs over them such as ``"blocks.*.attn"``.
        every_n_steps: How often to probe. With no modules named, rounds also begin in the first and the 101st batch.
            By default every 1,000 steps, but only new Functions while the budget for unasked work has no room.
        second_order: Whether to check second derivatives. By default, where training takes them through a Function.
        exhaustive: Also run ``torch.autograd.gradcheck`` on the copy, where the Jacobian has at most ``max_elements``
            entries. It takes two forwards for every input and weight, and two backwards for every output.
        max_seconds: A probe that takes longer ends as inconclusive.
        max_elements: A probe of more weights and inputs than this, or with intermediate results of more than eight
            times as many, ends as inconclusive.
        max_routine_elements: The same limit for submodules that are not named.

    Raises:
        ValueError: If a setting is out of range or, when training starts, an entry of ``modules`` matches nothing.

    Example::

        >>> from lightning.pytorch import Trainer
        >>> check = GradCheck(modules=["encoder", "blocks.*.attn"], every_n_steps=500)
        >>> trainer = Trainer(callbacks=[check])
    """

    rules = rules_in(__name__)
    second_order: bool | None = None  # a check that 0.1.0 has pickled lacks it

    def __init__(
        self,
        *,
        modules: Names = (),
        every_n_steps: Count | Unset = None,
        second_order: bool | Unset = None,
        exhaustive: bool = False,
        max_seconds: float = MAX_SECONDS,
        max_elements: Count = MAX_ELEMENTS,
        max_routine_elements: Count = 1_000_000,
    ) -> None:
        self.modules = settings.strings("modules", modules)
        self.every_n_steps = settings.optional_int("every_n_steps", every_n_steps)
        self.second_order = None if settings.is_unset(second_order) else settings.flag("second_order", second_order)
        self.exhaustive = settings.flag("exhaustive", exhaustive)
        self.max_seconds = settings.positive_number("max_seconds", max_seconds)
        self.max_elements = settings.positive_int("max_elements", max_elements)
        self.max_routine_elements = settings.positive_int("max_routine_elements", max_routine_elements)

    def probe(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ProbeResult:
        """``lightning_gradguard.probe`` with this check's ``second_order``, ``exhaustive`` and limits."""
        extent = Extent(self.exhaustive, bool(self.second_order))
        return probe_with(extent, Budget(self.max_seconds, self.max_elements), target, args, kwargs)

    @override
    def _requests(self) -> dict[str, Any]:
        limits = self.max_seconds, self.max_elements, self.max_routine_elements
        return {"probes": ProbeSettings(self.modules, self.every_n_steps, self.second_order, self.exhaustive, *limits)}
