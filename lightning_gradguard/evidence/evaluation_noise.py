"""Dropout and batch statistics that are on while the model is evaluated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.common import names
from lightning_gradguard.common.records import record
from lightning_gradguard.evidence.model import is_compiled, modules_of
from lightning_gradguard.evidence.modes import effect_of
from lightning_gradguard.evidence.numerics import fetch
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.randomness import device_state
from lightning_gradguard.probing.watching import watching_modules
from lightning_gradguard.source.frames import Stack, stack_from
from lightning_gradguard.tracing.magnitudes import unobserved
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.noise import Effect, NoiseRecorder

_BATCHES = 2
_MAX_CALLS = 2000
_REPEATS = 3


@record
class Noise:
    """One place where it is on.

    Attributes:
        module: The innermost module of the model that was running.
        in_train_mode: Whether that was in train mode.
        singled_out: It was, and the module around it was not.
    """

    effect: Effect
    module: str
    in_train_mode: bool
    singled_out: bool
    stack: Stack


@record
class Evaluated:
    """A validation or a test has ended.

    Attributes:
        noise: What a traced batch has shown, for as long as there is a sign of it.
        repeated: That batch ran one input several times, as for Monte Carlo samples.
        untraced: There is a sign, and no batch has been traced.
    """

    noise: Sequence[Noise] = ()
    repeated: bool = False
    untraced: bool = False


class HookCalls(Evaluated):
    """The same for calls of the model from a hook, between training steps."""


class NoiseReader:
    """Reads whether a batch has drawn random numbers, or met a batch normalisation in train mode.

    Each of the two signs has one batch traced.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._batches, self._before = 0, b""
        self._signs: set[str] = set()
        self._due: set[str] = set()
        self._traced: set[str] = set()
        self._found = Evaluated()
        self._recorder: NoiseRecorder | None = None
        self._installed = ExitStack()

    def begin_batch(self, data: Any, can_trace: bool) -> None:
        self.release()
        self._batches += 1
        if self._batches <= _BATCHES:
            self._before = self._generators()
        if self._due - self._traced and can_trace and not is_compiled(self._model):
            self._traced |= self._due
            self._recorder = NoiseRecorder(self._model, data)
            self._installed.enter_context(recording(self._recorder))

    def end_batch(self) -> None:
        self.release()
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            if recorder.trace.error is not None:
                raise recorder.trace.error
            modules = modules_of(self._model)
            noise = [_noise(effect, site.module or "", modules, site.stack) for effect, site in recorder.noise]
            self._found = Evaluated(noise, recorder.repeats >= _REPEATS)
        if self._batches <= _BATCHES:
            if self._generators() != self._before:
                self._signs.add("random")
            if any(effect_of(each) == "batch statistics" for each in self._model.modules() if each.training):
                self._signs.add("statistics")
            self._due |= self._signs

    def release(self) -> None:
        self._installed.close()

    def take(self) -> Evaluated:
        signs, self._signs, self._batches = self._signs, set(), 0
        if signs - self._traced:
            return Evaluated(untraced=True)
        return self._found if signs else Evaluated()

    def _generators(self) -> bytes:
        states = torch.get_rng_state(), device_state(self._device)
        return b"".join(state.numpy().tobytes() for state in states if state is not None)


class HookReader:
    """Sees the layers that are called in train mode between two training steps."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._installed = model, ExitStack()
        self._watching, self._calls = False, 0
        self._noise: dict[tuple[str, Stack], Noise] = {}
        self._inputs: list[Tensor] = []
        self._evaluates = False

    def watch(self) -> None:
        if not self._watching and self._calls < _MAX_CALLS and not is_compiled(self._model):
            self._watching, modules = True, modules_of(self._model)
            sensitive = {
                id(each): name for name, each in modules.items() if effect_of(each) in ("dropout", "batch statistics")
            }
            listener = partial(self._listen, modules, sensitive)
            self._installed.enter_context(watching_modules((modules[name] for name in sensitive.values()), listener))

    def release(self) -> None:
        self._watching = False
        self._installed.close()

    def take(self) -> HookCalls | None:
        """None if no hook has called the model."""
        self.release()
        noise, evaluates = list(self._noise.values()), self._evaluates
        repeated = len(self._inputs) == _REPEATS and len(set(fetch(self._inputs).tolist())) == 1
        self._noise, self._inputs, self._evaluates, self._calls = {}, [], False, 0
        return HookCalls(noise, repeated) if evaluates else None

    def _listen(
        self, modules: Mapping[str, nn.Module], sensitive: Mapping[int, str], call: Call, frame: FrameType
    ) -> None:
        self._calls += 1
        stack = stack_from(frame) if self._calls < _MAX_CALLS else ()
        if not any(each.code.co_name.startswith("on_") for each in stack):
            return
        layer, given = call.target, next((each for each in call.args if isinstance(each, Tensor)), None)
        assert isinstance(layer, nn.Module)
        name, self._evaluates = sensitive[id(layer)], True
        if layer.training and (effect := effect_of(layer)):
            first = next(iter(self._noise), (name, stack)) == (name, stack)
            self._noise.setdefault((name, stack), _noise(effect, name, modules, stack))
            # Before the first of these layers, nothing is random yet.
            if first and given is not None and type(given) is Tensor and len(self._inputs) < _REPEATS:
                with unobserved():
                    self._inputs.append(given.detach().sum(dtype=torch.float32))


def _noise(effect: Effect, name: str, modules: Mapping[str, nn.Module], stack: Stack) -> Noise:
    in_train_mode = modules[name].training
    singled_out = in_train_mode and bool(name) and not modules[names.parent(name)].training
    return Noise(effect, name, in_train_mode, singled_out and effect_of(modules[name]) is not None, stack)
