"""One ``fit``: passes observations to the checks, and what they say to the casebook."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_gradguard.action import Action
from lightning_gradguard.casebook import Casebook
from lightning_gradguard.common import names
from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.consensus import Said
from lightning_gradguard.findings import CheckStatus
from lightning_gradguard.interruptions import pass_on_interruption
from lightning_gradguard.observe import strategies
from lightning_gradguard.observe.observations import FROZEN, Backward, Incident, Window
from lightning_gradguard.observe.observer import Observer
from lightning_gradguard.observe.ranks import Pool, Ranks
from lightning_gradguard.observe.runs import describe_run
from lightning_gradguard.observe.schedule import Schedule
from lightning_gradguard.options import Options
from lightning_gradguard.panel import Panel
from lightning_gradguard.relay import Relay
from lightning_gradguard.reporting.reporter import Reporter
from lightning_gradguard.results import Results
from lightning_gradguard.saved_state import SavedState
from lightning_gradguard.signals import failure
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.selftest import why_tracing_fails

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check

Result = TypeVar("Result")


class Session:
    """Shared by our callbacks on a Trainer. Of its own errors, only ``SettingError`` and ``GradGuardError`` leave it.

    Args:
        trainer: The Trainer.
        module: Its module.
        guards: The options of each ``GradGuard``, and where it keeps its results.
        checks: Each check, and where it keeps its results.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        guards: Sequence[tuple[Options, Results]],
        checks: Sequence[tuple[Check, Results]],
    ) -> None:
        if len(guards) > 1:
            raise SettingError(f"`GradGuard` is on this Trainer {len(guards)} times; one takes all the checks")
        # Weak, so that a callback kept for its findings does not keep the model.
        self._trainer, self._module = weakref.ref(trainer), weakref.ref(module)
        self._options = guards[0][0] if guards else Options()
        self._panel = Panel([check for check, _ in checks])
        self._reporter = Reporter(trainer)
        self._ranks = Ranks(trainer)
        owners = [*((None, results) for _, results in guards), *checks]
        in_child = strategies.runs_in_child_process(trainer)
        self._casebook = Casebook(self._options, self._panel, self._reporter, owners, self._ranks.count, in_child)
        if in_child:
            strategies.at_worker_exit(self.finish)
        self._schedule = Schedule(self._options.every_n_steps)
        self._observer: Observer | None = None
        self._relay = Relay(self._casebook, self._reporter, self._ranks, self._schedule)
        self._say = self._relay.say
        self._action = Action(trainer, self._options, self._casebook, self._ranks)
        self._saved = SavedState(self._panel, self._casebook, self._reporter.speaks)
        self._started = self._ended = self._finished = self._sharded = False
        self._lost_at: int | None = None
        self._origins, self._setting_up = Origins(), ExitStack()
        if self._options.trace and not why_tracing_fails():
            self._setting_up.enter_context(self._origins.watching())

    def begin_batch(self, trainer: Trainer, data: Any, index: int) -> None:
        self._schedule.advance(trainer, self._panel.wakes_at if self._started else 0)
        self._casebook.batches += 1
        if not self._started:
            self.release()
            self._sharded = strategies.is_sharded(trainer)
            self._guarded(self._start, trainer)
        if not self._schedule.dozing:
            self._observe(self._begin_batch, data, index)

    def before_backward(self, loss: Tensor) -> None:
        if not self._schedule.dozing:
            self._observe(Observer.before_backward, loss)

    def after_backward(self) -> None:
        if not self._schedule.dozing:
            self._observe(Observer.after_backward)

    def before_optimizer_step(self) -> None:
        if self._schedule.continues_step:
            self._observe(Observer.before_optimizer_step)

    def end_batch(self, outputs: Any) -> None:
        self._observe(Observer.note_loss if self._schedule.dozing else self._end_batch, outputs)
        if self._schedule.closing:
            self._close_window(final=False)
            self._act()

    def release(self) -> None:
        """Remove every hook and patch."""
        self._setting_up.close()
        if self._observer is not None:
            self._guarded(self._observer.release)

    def end_training(self) -> None:
        self.release()
        if self._started and not self._ended:
            self._close_window(final=True)
            self._act()

    def finish(self, exception: BaseException | None = None) -> None:
        """Judge what is left, and give the summary. The other ranks may be gone, so nothing here needs them."""
        self._ranks.part()
        if exception is not None:
            self._guarded(self._relay.say_unshared_errors)
        if exception is not None and self._observer is not None:
            self._guarded(self._observer.on_exception, exception)
        self.release()
        if self._finished or not self._started:
            return
        self._finished = True
        if not self._ended:
            self._close_window(final=True)
        elif self._relay.outbox:  # a writer failed on the last window
            self._guarded(self._hear_window, self._relay.exchange(), True)
        self._guarded(self._summarise)
        self._reporter.close()
        self._ranks.leave()

    def statuses(self) -> list[CheckStatus]:
        """How each check stands; nothing before the first batch."""
        return self._casebook.statuses() if self._started else []

    def is_continued_by(self, trainer: Trainer, module: LightningModule) -> bool:
        return self._trainer() is trainer and self._module() is module and trainer.global_step > 0

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        if self._observer is not None:
            self._guarded(lambda: self._say(self._saved.update()))
        return self._saved.state

    def restore(self, state: dict[str, Any]) -> None:
        if not self._started and state:
            self._saved.restore(state)

    def _start(self, trainer: Trainer) -> None:
        run, limits = describe_run(trainer, self._options.trace, self._options.replay)
        run.takes_histograms, run.ends_on = self._reporter.takes_histograms, self._action.ends_on
        if run.unreadable:
            self._panel.skip_those_that_need_gradients(run.unreadable)
        signals = self._panel.ask("start", run)
        if not self._saved.recall_checks():
            self._panel.ask("start", run)
        self._started = True
        self._observer = Observer(trainer, run, self._schedule, self._on_event, self._guarded, self._origins)
        self._say([*limits, *signals])

    def _begin_batch(self, observer: Observer, data: Any, index: int) -> None:
        batch = observer.begin_batch(data)
        if self._schedule.awake:
            self._say(self._panel.ask("before_batch", batch))
        observer.tracer.begin_batch(batch, index)

    def _on_event(self, event: Backward | Incident) -> None:
        if isinstance(event, Backward) and not event.crash:
            self._say(self._panel.ask("after_backward", event))
            return
        self._casebook.diagnosis.parameters = event.parameters.select(event.norms != FROZEN)
        if isinstance(event, Incident):
            say = self._relay.say_before_crash if event.kind == "exception" else self._say
            say(self._panel.ask("on_incident", event))
        elif event.ran and self._reduction_is_unfinished() is False:
            # DDP does not know of a parameter that was unfrozen after it wrapped the model.
            self._on_event(replace(event, crash=""))
        else:
            self._relay.say_before_crash(self._panel.ask("after_backward", event))

    def _reduction_is_unfinished(self) -> bool | None:
        trainer = self._trainer()
        return None if trainer is None else strategies.reduction_is_unfinished(trainer.strategy.model)

    def _end_batch(self, observer: Observer, outputs: Any) -> None:
        batch = observer.end_batch(outputs)
        if self._schedule.awake:
            self._say(self._panel.ask("after_batch", batch))
        if observer.tracer.complaints:
            self._say([observer.tracer.complaints.pop()])

    def _close_window(self, final: bool) -> None:
        window = self._guarded(self._observer.close_window, final) if self._observer is not None else None
        if self._ranks.connected and self._reduction_is_unfinished():
            # Others may wait inside their backward pass, where a collective of ours would meet one of DDP's.
            self._ranks.part()
        pool = self._ranks.pool(window, self._sharded) if self._ranks.connected else None
        # One rank's shards alone would look like faults.
        if window is not None and (window.shard is None or pool is not None or self._ranks.count == 1):
            self._guarded(self._examine, window, pool)
        self._guarded(self._hear_window, self._relay.exchange(), final)
        if final:
            self.state()  # for checkpoints that are written after training
            self._observer, self._ended = None, True

    def _examine(self, window: Window, pool: Pool | None) -> None:
        window = window if pool is None else pool.widen(window)
        if len(window.norms):
            frozen = window.norms.max(axis=0) == FROZEN
            self._casebook.diagnosis.parameters = window.parameters.select(~frozen)
            self._casebook.frozen = names.outermost(window.parameters.select(frozen), window.parameters.names)
        # Once the weights are NaN, every other symptom is only a consequence.
        self._lost_at = window.lost_at
        if window.lost_at is None:
            self._relay.post(window.step, self._panel.ask("examine", window))
        self._say(self._reporter.measure(window))

    def _hear_window(self, outboxes: Sequence[Sequence[Said]], final: bool) -> None:
        self._relay.deliver(outboxes, patient=not final and len(self._panel.checks) > 1)
        if not final:
            self._say(self._casebook.refresh(self._schedule.step))

    def _summarise(self) -> None:
        module = self._module()
        remarks: list[str] = []
        if module is not None and self._options.ignore:
            known = [name for named in (module.named_modules(), module.named_parameters()) for name, _ in named]
            remarks += self._casebook.diagnosis.ignore.remarks([names.clean(name) for name in known])
        if self._lost_at is not None:
            remarks.append(f"the weights are not finite since step {self._lost_at}; later steps were not judged")
        self._say(self._casebook.summarise(self._schedule.step, remarks))

    def _observe(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._observer is not None:
            try:
                action(self._observer, *arguments)
            except Exception as error:
                self._give_up(error)
        if self._casebook.triggers and not self._action.needs_vote:
            self._act()

    def _guarded(self, action: Callable[..., Result], *arguments: Any) -> Result | None:
        try:
            return action(*arguments)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        """Stop observing, and say why."""
        if isinstance(error, SettingError):
            raise error
        pass_on_interruption(error)
        observer, self._observer, self._started = self._observer, None, True
        if observer is not None:
            self._guarded(observer.release)
        if self._panel.fail_all():
            self._guarded(self._say, [failure("GradGuard", error)])

    def _act(self) -> None:
        error = self._action.take(self._schedule.step)
        if error is not None:
            # Spawned workers get no `on_exception`, and some libraries swallow the error.
            self.finish(error)
            raise error
