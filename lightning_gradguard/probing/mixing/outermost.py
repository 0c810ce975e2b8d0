"""Takes the module calls that are not inside another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

from torch import Tensor, nn

from lightning_gradguard.probing import internals
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.copying import tensors_in
from lightning_gradguard.probing.watching import forward_code, watching_modules

MAX_CALLS = 32


@contextmanager
def outermost_calls(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Call]]:
    """Fill a table with the first such call of each module. Its tensors are detached, not copied."""
    calls: dict[str, Call] = {}
    names = {id(module): name for name, module in modules.items()}
    codes = {id(module): forward_code(module) for module in modules.values()}

    def note(call: Call, frame: FrameType) -> None:
        # Told by their code, since a distributed strategy calls the root with `training_step` as its `forward`.
        outer = internals.module_calls(frame.f_back)
        around = (codes.get(id(module)) is each.f_code for each, (module, _, _) in outer)
        name = names[id(call.target)]
        if name not in calls and len(calls) < MAX_CALLS and not any(around):
            with internals.unobserved():
                if not any(map(_cannot_be_copied, tensors_in((call.args, call.kwargs)))):
                    calls[name] = call.with_tensors(lambda tensor, _: tensor.detach())

    with watching_modules(modules.values(), note):
        yield calls


def _cannot_be_copied(tensor: Tensor) -> bool:
    return tensor.is_nested or internals.is_wrapper_tensor(tensor)
