"""The mean and spread of what the first layer is fed, in training and in validation."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack
from types import FrameType

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from lightning_gradguard.common.devices import Pending, results
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.looks.look import rows_of
from lightning_gradguard.evidence.model import is_compiled, modules_of
from lightning_gradguard.evidence.parameters import Floats
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.watching import obstacle, watching_modules
from lightning_gradguard.source.frames import Stack, stack_from
from lightning_gradguard.tracing.fits import is_plain
from lightning_gradguard.tracing.magnitudes import unobserved

_CHANNELS_FIRST = (_ConvNd, _NormBase)
_CHANNELS_LAST = (nn.Linear, nn.RNNBase)
_ELEMENTS, _CHANNELS, _FEWEST_ROWS = 2**13, 256, 32
_BATCHES = 8
_FIRST_VALIDATIONS, _EVERY = 5, 10


@record
class InputStatistics:
    """A validation has ended.

    Each array has a row for each of a few batches: the channels' means, their variances, and the number of values.

    Attributes:
        layer: The first one with weights that is fed floating-point data.
        stack: Where validation calls it.
        unseen: Why there are no rows, if something stood in the way.
    """

    layer: str = ""
    training: Floats | None = None
    validation: Floats | None = None
    stack: Stack = ()
    unseen: str = ""


class InputReader:
    """Watches a batch until its first layer is called."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._installed = model, ExitStack()
        self._layers: dict[int, tuple[str, nn.Module]] | None = None
        self._training: deque[Pending[Floats]] = deque(maxlen=_BATCHES)
        self._validation: list[Pending[Floats]] = []
        self._stack: Stack = ()
        self._validations, self._validating, self._unseen = 0, False, ""

    def begin_training_batch(self) -> None:
        self._watch(validating=False)

    def begin_validation_batch(self, index: int) -> None:
        """Batches 0, 1, 2, 4, 8 and so on are read, since validation data is seldom shuffled."""
        due = self._validations < _FIRST_VALIDATIONS or not self._validations % _EVERY
        if due and self._training and not index & (index - 1) and len(self._validation) < _BATCHES:
            self._watch(validating=True)

    def release(self) -> None:
        self._installed.close()

    def take(self) -> InputStatistics | None:
        self._validations += 1
        validation, self._validation = self._validation, []
        if not validation or not self._layers:
            return InputStatistics(unseen=self._unseen) if self._unseen else None
        rows = results([*self._training, *validation])
        if len({row.shape for row in rows}) > 1:
            return None
        name, _ = next(iter(self._layers.values()))
        return InputStatistics(
            name, np.array(rows[: -len(validation)]), np.array(rows[-len(validation) :]), self._stack
        )

    def _watch(self, validating: bool) -> None:
        self.release()
        if self._layers is None:
            named = modules_of(self._model).items()
            self._layers = {id(m): (name, m) for name, m in named if isinstance(m, _CHANNELS_FIRST + _CHANNELS_LAST)}
        if not self._layers:
            return
        self._unseen = "compiled code hides the inputs of the first layer" if is_compiled(self._model) else obstacle()
        if not self._unseen:
            self._validating = validating
            self._installed.enter_context(watching_modules([layer for _, layer in self._layers.values()], self._listen))

    def _listen(self, call: Call, frame: FrameType) -> None:
        self.release()
        assert self._layers is not None
        given = next(iter(call.args), None)
        with unobserved():
            usable = isinstance(given, Tensor) and is_plain(given) and given.is_floating_point() and given.ndim > 1
            # What comes out of an embedding is no data.
            if not usable or not isinstance(given, Tensor) or (given.grad_fn is not None and not self._validating):
                self._layers = {}
                return
            self._layers = {id(call.target): self._layers[id(call.target)]}
            reading = _statistics(given.detach().movedim(1 if isinstance(call.target, _CHANNELS_FIRST) else -1, -1))
        if self._validating:
            self._validation.append(reading)
            self._stack = stack_from(frame)
        else:
            self._training.append(reading)


def _statistics(given: Tensor) -> Pending[Floats]:
    given = given[..., :_CHANNELS]
    rows = rows_of(given, max(_FEWEST_ROWS, _ELEMENTS // given.shape[-1]))
    variance, mean = torch.var_mean(rows.float(), dim=0, correction=0)
    return Pending(np.asarray, torch.stack([mean, variance, torch.full_like(mean, len(rows))]))
