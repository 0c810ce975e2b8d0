"""A trace of an evaluation, which notes only where dropout or batch statistics are on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn
from typing_extensions import override

from lightning_gradguard.tracing.operations import tensors_of_batch
from lightning_gradguard.tracing.record import Site, Value
from lightning_gradguard.tracing.recorder import Recorder

Effect = Literal["dropout", "batch statistics", "spectral norm"]

# The position and the name of a function's rate, and the same for its flag, if it has one.
_DROPOUTS = {
    "scaled_dot_product_attention": ((4, "dropout_p"), None),
    "multi_head_attention_forward": ((10, "dropout_p"), (13, "training")),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), ((5, "dropout"), (6, "train"))),
}
_PLAIN_DROPOUT = ((1, "p"), (2, "training"))
_SELECTING = ("getitem", "select", "narrow", "index_select")
_MAX_SITES = 100


class NoiseRecorder(Recorder):
    """It follows no values.

    Attributes:
        noise: What is on, and where.
    """

    def __init__(self, model: nn.Module, data: Any) -> None:
        super().__init__(model, {}, (), step=0, deep=False)
        self.noise: list[tuple[Effect, Site]] = []
        self._batch = {
            id(tensor): tensor for tensor in tensors_of_batch(data) if tensor.is_floating_point() or tensor.ndim > 1
        }
        self._uses: Counter[object] = Counter()

    @property
    def repeats(self) -> int:
        """How often one line has been given the same tensor of the batch, at most."""
        return max(self._uses.values(), default=0)

    @override
    def inputs_of(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], site: Site) -> list[Value]:
        return []

    @override
    def record(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Value], result: Any, site: Site
    ) -> None:
        if args and id(args[0]) in self._batch and isinstance(result, Tensor) and name not in _SELECTING:
            self._uses[id(args[0]), name, site.module, site.stack] += 1
        if (effect := _effect(name, args, kwargs)) and len(self.noise) < _MAX_SITES:
            self.noise.append((effect, site))


def _effect(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effect | None:
    def given(position: int, key: str) -> Any:
        return (
            args[position]
            if position < len(args)
            else kwargs.get(key, kwargs.get("train") if key == "training" else None)
        )

    if name == "batch_norm":
        has_statistics = isinstance(given(1, "running_mean"), Tensor)
        return "batch statistics" if has_statistics and given(5, "training") is True else None
    rate, flag = _DROPOUTS.get(name) or (_PLAIN_DROPOUT if "dropout" in name else (None, None))
    if rate is not None and name in _DROPOUTS and flag == (6, "train") and isinstance(given(4, ""), bool):
        rate, flag = (6, "dropout"), (7, "train")  # a packed sequence adds an argument
    is_on = rate is not None and isinstance(given(*rate), float) and given(*rate) > 0
    return "dropout" if is_on and (flag is None or given(*flag) is True) else None
