"""Takes the arguments that custom Functions really get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import FrameType

from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import keep
from lightning_gradguard.probing.copying import tensors_in
from lightning_gradguard.probing.limits import Inconclusive, reason_for
from lightning_gradguard.probing.reach import Returned

# A deep model calls one Function from every layer; a few stand for the rest until the next round.
_CALLERS_KEPT = 3


@dataclass
class Use:
    """One call of a Function in training.

    Attributes:
        module: The dotted name of the submodule that makes it; empty if none does.
        name: The name of the Function.
        key: Its ``key_of``.
        call: A copy of the call, unless there is an ``obstacle``.
        caller: A copy of that submodule's call, if it could be kept.
        returned: What the submodule returned.
    """

    module: str
    name: str
    key: str
    call: Call | None = None
    caller: Call | None = None
    returned: Returned | None = None
    obstacle: str = ""

    @property
    def subject(self) -> str:
        return f"{self.name} in {self.module}" if self.module else self.name


def key_of(function: type[Function]) -> str:
    """The same for a class that is defined anew in each step."""
    return f"{function.__module__}.{function.__qualname__}"


class Uses:
    """Collects the first differentiable call of each Function from each of a few submodules.

    Args:
        modules: The model's submodules by name.
        done: Subjects to pass over.
        max_elements: Bounds each Function's arguments, and all that is kept together.
        max_caller_elements: Bounds each submodule's arguments.
        batch_size: A hint for cutting arguments that are too large.

    Attributes:
        found: What was collected, by subject.
        called: The keys of the Functions that were called, whether or not the call was kept.
        crowded: Whether a call was left out to keep the round short.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        done: Collection[str],
        max_elements: int,
        max_caller_elements: int,
        batch_size: int | None,
    ) -> None:
        self.found: dict[str, Use] = {}
        self.called: set[str] = set()
        self.crowded = False
        self._names = {id(module): name for name, module in modules.items()}
        self._done, self._batch_size = done, batch_size
        self._max_elements, self._max_caller_elements = max_elements, max_caller_elements
        self._kept: Counter[str] = Counter()
        self._elements = 0

    def note(self, call: Call, frame: FrameType) -> None:
        """Runs inside the user's forward, so it never raises."""
        if call.function is None or internals.belongs_to_torch(call.function):
            return
        running = (each for each in internals.module_calls(frame) if id(each[1][0]) in self._names)
        outer, (module, args, kwargs) = next(running, (frame, (None, (), {})))
        use = Use(self._names.get(id(module), ""), call.name, key_of(call.function))
        if use.subject in self.found:
            self.called.add(use.key)
            return
        # Nothing requires a gradient there until the second run, which an accelerator makes in another thread.
        hidden = any(each.f_code is CheckpointFunction.forward.__code__ for each in internals.frames_from(frame))
        try:
            with internals.unobserved():
                tensors = tensors_in((call.args, call.kwargs))
                if not any(tensor.requires_grad or (hidden and tensor.is_floating_point()) for tensor in tensors):
                    return
                self.called.add(use.key)
                if use.subject in self._done:
                    return
                if self._kept[use.key] >= _CALLERS_KEPT or self._elements > self._max_elements:
                    self.crowded = True
                    return
                self._kept[use.key] += 1
                self._elements += sum(tensor.numel() for tensor in tensors)
            self.found[use.subject] = use
            use.call = keep(replace(call, may_attach_inputs=hidden), self._max_elements, self._batch_size)
            if module is not None and use.module:
                use.caller = keep(Call(module, args, kwargs, hidden), self._max_caller_elements, self._batch_size)
                use.returned = Returned(outer)
        except (Inconclusive, *OWN_ERRORS) as error:
            use.obstacle = reason_for(error)
