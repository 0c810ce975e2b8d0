"""Finds where one batch of a plain loop ends and the next begins, and which calls of the model evaluate it.

A batch begins with a call of the model. It ends when, after a backward pass or a step, one of its calls recurs.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gradguard.common.devices import is_capturing
from lightning_gradguard.engine.engine import Engine
from lightning_gradguard.evidence.step_hooks import inside_backward
from lightning_gradguard.hosts.loop.host import LoopHost
from lightning_gradguard.hosts.loop.replay import Course
from lightning_gradguard.hosts.loop.sites import Site, is_in_compiled_function, present_site
from lightning_gradguard.hosts.loop.variables import frames_from, spoilt_loss
from lightning_gradguard.probing.internals import is_symbolic
from lightning_gradguard.source.frames import Frame
from lightning_gradguard.source.loops import names_evaluation
from lightning_gradguard.tracing.graph import leaves_of

Method = TypeVar("Method", bound=Callable[..., None])

_SEARCH_INTERVAL = 256
_MAX_SITES = 1024


class Stop(BaseException):
    """Leaves the block under ``action="stop"``. It is no ``Exception``, so that the loop does not catch it."""


def _contained(method: Method) -> Method:
    @functools.wraps(method)
    def contained(self: BatchFinder, *arguments: Any) -> None:
        if not self._engine.finished:
            self._engine.attempt(method, self, *arguments)

    return cast(Method, contained)


class BatchFinder:
    """See ``intercepts.Listener``.

    A batch is *paused* once its work is done and something else runs, such as a loader or an evaluation. It is *late*
    if it is known only by its backward pass. A call *aside* is followed by a backward pass that is no training.
    """

    def __init__(self, host: LoopHost, engine: Engine) -> None:
        self._host, self._engine = host, engine
        self._root = cast(nn.Module, host.module())
        self.modules: Collection[int] = set(map(id, self._root.modules()))
        self._count, self._trained = 0, False
        self._is_open = self._paused = self._called = self._just_stepped = self._in_backward = self._aside = False
        # Where the batch has called the model or run a backward pass: before its last pass or step, and since.
        self._done: set[Site] = set()
        self._recent: set[Site] = set()
        # Only the first call of a step's closure can begin a batch.
        self._in_step = self._closure_ran = False
        self._last_stepped = self._closing_optimizer = 0
        self._training_code: set[int] = set()
        self._evaluating: dict[Site, bool] = {}
        self._relevant: dict[object, bool] = {}
        self._evaluated, self.in_evaluation = 0, False
        self._ungraded: Site = ()

    @_contained
    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if inside_backward() or is_symbolic() or is_capturing() or not self._is_watched(module):
            return
        site, graded = present_site(), torch.is_grad_enabled()
        if not (self._called and site in self._done) and is_in_compiled_function(site):
            return
        # An attack or a saliency map asks for the gradient of the input.
        for_input = module is self._root and any(isinstance(each, Tensor) and each.requires_grad for each in args)
        self._aside = for_input and graded and self._trained and not module.training
        if self._aside:
            self._pause(self._just_stepped)
        elif not (graded and module.training) and self._is_evaluation(site):
            self._evaluate([*args, *kwargs.values()])
        elif not graded and not self._root.training:
            self._ungraded = site
            self._pause(self._just_stepped)
        else:
            if graded and site in self._recent and self._host.feed.has_fresh:
                self._end_if_spoilt(frames_from(sys._getframe()))
            if self._is_over(site):
                self._begin(site, args, kwargs)
            elif not self._called and not self._done:
                self._note_first_call(site)
            self._recent.add(site)
            self._trained |= module.training
            self._called, self._closure_ran = True, self._in_step

    @_contained
    def after_call(self) -> None:
        self.in_evaluation = False
        self._engine.end_validation_batch(None)

    @_contained
    def before_backward(self, loss: Tensor) -> None:
        aside, self._aside = self._aside, False
        if aside or inside_backward() or is_capturing():
            return
        site = present_site()
        # One forward pass may have several losses, whose backward passes a loop runs.
        goes_on = self._called and not (self._just_stepped or self._paused) and self._is_open
        if not self._recent and not goes_on and self._is_over(site):
            if not self._reaches_model(site, loss):
                self._host.foreign_passes += 1
                return
            self._begin(self._ungraded, (), {}, late=True)
        self._recent.add(site)
        self._closure_ran, self._host.course.backward = self._in_step, site
        self._note_progress(stepped=False)
        self._in_backward = True
        self._engine.before_backward(loss)

    @_contained
    def after_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            self._engine.after_backward()

    @_contained
    def note_step(self, optimizer: Optimizer, begins: bool) -> None:
        self._in_step, self._last_stepped = begins, id(optimizer)
        if begins:
            self._closure_ran = False
        elif self._is_open and not inside_backward() and not is_capturing():
            self._note_progress(stepped=True)
            closes = not self._called and self._host.feed.loader is None and id(optimizer) == self._closing_optimizer
            if closes and not is_in_compiled_function(present_site()):
                self._begin((), (), {})

    def note_scaler(self, scaler: object) -> None:
        self._host.scaler = scaler

    @_contained
    def note_epoch(self, loader: Any, iterator: object) -> None:
        self._host.feed.note_epoch(loader, iterator)

    @_contained
    def note_batch(self, iterator: object, batch: object) -> None:
        for_training = self._host.feed.note_batch(iterator, batch)
        if for_training and self._is_open and self._just_stepped and not self._called:
            self._begin((), (), {})
        else:
            self._pause(self._just_stepped)

    def end(self) -> None:
        self._engine.attempt(self._end_evaluation)
        self._engine.attempt(self._end_if_spoilt, frames_from(sys._getframe()))
        if self._is_open and not self._done and self._count > 1:
            self._engine.drop_batch()
        elif self._is_open:
            self._end_batch()
        self._engine.end_training()

    def interrupt(self) -> None:
        """The batch may still explain the exception."""
        self._engine.pause_batch()

    def _end_if_spoilt(self, frames: list[FrameType]) -> None:
        """A loop may skip the backward pass of a NaN. Others leave it out to add up several losses."""
        if self._is_open and not self._done and (loss := spoilt_loss(frames)) is not None:
            self._end_batch(loss)

    def _is_over(self, site: Site) -> bool:
        return not self._is_open or self._paused or (site in self._done and not self._closure_ran)

    def _note_progress(self, stepped: bool) -> None:
        self._done |= self._recent or {()}
        self._recent, self._just_stepped = set(), stepped
        self._closure_ran &= not stepped

    def _begin(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], late: bool = False) -> None:
        """Where the model is not called, as in a compiled step, it begins as soon as the last batch is done."""
        host = self._host
        self._end_evaluation()
        if self._is_open:
            self._closing_optimizer = self._last_stepped
            self._end_batch()
        if host.stopping:
            raise Stop
        count, self._count = self._count, self._count + 1
        if not count & (count - 1) or not count % _SEARCH_INTERVAL:
            host.search(frames_from(sys._getframe()), self._engine.origins)
            self.modules = set(map(id, self._root.modules()))
            self._training_code = {id(frame.f_code) for frame in frames_from(sys._getframe())}
        batch = host.feed.take(args, kwargs)
        host.sees_batches = batch.whole
        self._is_open, self._paused, self._called, self._just_stepped = True, False, False, False
        self._done, self._recent, self._ungraded = set(), set(), ()
        self._note_first_call(site)
        self._engine.begin_batch(count, False, batch.data, batch.index, batch.last, late)

    def _note_first_call(self, site: Site) -> None:
        kind = self._host.device.type if torch._C._is_any_autocast_enabled() else ""
        if (last := self._host.course).first_call == site:
            caller = last.caller
        else:
            caller = next((id(frame.f_code) for frame in frames_from(sys._getframe())), 0)
        self._host.course = Course(site, caller, torch.get_autocast_dtype(kind) if kind else None)

    def _end_batch(self, loss: Tensor | None = None) -> None:
        """Probes run here, which may be inside the user's ``no_grad`` or ``autocast``."""
        self._is_open = False
        if torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            self._engine.end_batch(loss)
            return
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            self._engine.end_batch(loss)

    def _pause(self, due: bool) -> None:
        """The batch ends only when the next begins, since one rank alone may evaluate while the others wait for it."""
        if due and self._is_open and not self._paused and not self._recent:
            self._paused = True
            self._engine.pause_batch()

    def _evaluate(self, inputs: list[Any]) -> None:
        self._host.feed.forget()
        self._pause(bool(self._done))
        if self._paused:
            if not self._evaluated:
                self._engine.begin_validation()
            self._engine.begin_validation_batch(inputs, self._evaluated, 0)
            self._evaluated, self.in_evaluation = self._evaluated + 1, True

    def _end_evaluation(self) -> None:
        if self._evaluated:
            self._evaluated = 0
            self._engine.end_validation()

    def _is_evaluation(self, site: Site) -> bool:
        """By the names in the source. Pseudo-labels, targets and samples are also computed without gradients."""
        if site not in self._evaluating:
            frames = frames_from(sys._getframe())
            inner = [frame for frame in frames if id(frame.f_code) not in self._training_code]
            # Before the first batch there is no telling which functions also hold the training.
            asked = frames[: len(inner) + 1] if self._count else frames[:1]
            answer = any(
                names_evaluation(Frame(frame.f_code, frame.f_lasti), frame in inner and self._count > 0)
                for frame in asked
            )
            if not self._count or len(self._evaluating) >= _MAX_SITES:
                return answer
            self._evaluating[site] = answer
        return self._evaluating[site]

    def _is_watched(self, module: nn.Module) -> bool:
        if id(module) not in self.modules and id(module) not in self._relevant:
            self._relevant[id(module)] = self._host.adopt(module)
        return id(module) in self.modules or self._relevant[id(module)]

    def _reaches_model(self, site: Site, loss: Tensor) -> bool:
        """The block may also train another model."""
        if not self._relevant.get(site):
            own = set(map(id, self._root.parameters()))
            self._relevant[site] = not loss.requires_grad or not own.isdisjoint(map(id, leaves_of(loss)))
        return self._relevant[site]
