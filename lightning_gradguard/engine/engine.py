"""One run: a host's calls in, evidence to the rules, and what they say to the reports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_gradguard.common import names
from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.common.settings import SettingError
from lightning_gradguard.engine import saved_state
from lightning_gradguard.engine.action import Action
from lightning_gradguard.engine.exchange import Exchange
from lightning_gradguard.engine.failures import Failures, skipped
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.incidents import Incidents
from lightning_gradguard.engine.joint_tracing import JointTracing
from lightning_gradguard.engine.judging import AnyCheck, Judge
from lightning_gradguard.engine.observer import Observer
from lightning_gradguard.engine.options import Options, Requests
from lightning_gradguard.engine.planner import Planner
from lightning_gradguard.engine.readers import FROM_READER, Readers
from lightning_gradguard.engine.reports import Reports
from lightning_gradguard.engine.results import Results
from lightning_gradguard.engine.surroundings import Surroundings
from lightning_gradguard.engine.windows import close_window
from lightning_gradguard.evidence import step_hooks
from lightning_gradguard.evidence.checkpoints import Contents, Restored, Saved, contents_of
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.histograms import merged
from lightning_gradguard.evidence.leftovers import Leftovers
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model, classes_of, is_compiled
from lightning_gradguard.evidence.non_finite import NonFiniteStep
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.outset import Outset, read_outset
from lightning_gradguard.evidence.passes import Passes
from lightning_gradguard.evidence.probes import Probes
from lightning_gradguard.evidence.symmetry import EqualUnits
from lightning_gradguard.evidence.validation import Validation
from lightning_gradguard.evidence.window import Window
from lightning_gradguard.findings import CheckStatus, GradGuardError
from lightning_gradguard.reporting.summary import Ending
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.keeping import keep_sources
from lightning_gradguard.tracing.origins import Origins

_ITSELF = "GradGuard"
_WITHOUT_GRADIENTS = {Losses, Optimizers, Validation}


class Engine:
    """Of its own errors, only ``SettingError`` and ``GradGuardError`` leave it.

    Args:
        host: The loop.
        options: The settings.
        checks: The checks.
        owners: Where results go, each with the check whose findings it takes, or None for all.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        checks: Sequence[AnyCheck],
        owners: Sequence[tuple[AnyCheck | None, Results]],
    ) -> None:
        self.host, self._options = host, options
        self._requests = Requests(**{key: value for check in checks for key, value in check._requests().items()})
        self._failures = Failures(host.device)
        self._planner = Planner(options.every_n_steps, host.manual, self._requests)
        self._judge = Judge(checks, self._planner, self._failures)
        self._ranks = host.ranks()
        self._reports = Reports(host, options, self._judge, self._failures, owners)
        self._exchange = Exchange(self._reports, self._ranks, self._planner, self._failures)
        self._action = Action(host, options, self._reports, self._ranks)
        self._running: tuple[Observer, Readers, Incidents] | None = None
        self._joint: JointTracing | None = None
        self._state: dict[str, Any] = {}
        self._started = self._ended = self.finished = self._cut_short = False
        self._edges: tuple[bool, bool] | None = None
        self._outset = Outset()
        self._resumed_from: Contents | None = None
        self._lost_at: int | None = None
        self.origins, self._setting_up, self._listening = Origins(), ExitStack(), ExitStack()
        if options.trace:
            self._setting_up.enter_context(self.origins.watching())

    def begin_fit(self) -> None:
        """The model is in place, and no hook of the training has run."""
        self.release()
        if (module := self.host.module()) is not None and not self._started:
            self._outset = self._failures.attempt("modes", read_outset, module) or Outset()

    def begin_batch(self, step: int, accumulating: bool, data: Any, index: int, last: bool, late: bool = False) -> None:
        """Begin a batch.

        Args:
            step: Its place on the axis of the curves.
            accumulating: It only adds to the gradients.
            data: What it holds.
            index: Its place in the epoch.
            last: It ends the epoch.
            late: Its forward pass has run unseen.
        """
        self._planner.advance(step, accumulating, late)
        self._reports.batches += 1
        if not self._started:
            self._started = True
            self.release()
            with self._failures.undisturbed():
                self._failures.attempt(_ITSELF, self._start)
        self._edges = (index == 0, last) if last or not index else None
        if self._resumed_from is not None:
            contents, self._resumed_from = self._resumed_from, None
            self._around(Surroundings.examine_resume, contents)
        self._observe(Observer.begin_batch, data, index, last)

    def before_backward(self, loss: Tensor) -> None:
        if not self._planner.resting:
            self._observe(Observer.before_backward, loss)

    def after_backward(self) -> None:
        if not self._planner.resting:
            self._observe(Observer.after_backward)
        if self._edges is not None:
            self._read_edge_of_epoch(*self._edges)

    def before_optimizer_step(self) -> None:
        if self._planner.continues_step:
            self._observe(Observer.before_optimizer_step)

    def end_batch(self, outputs: Any) -> None:
        if self._edges is not None:
            self._read_edge_of_epoch(*self._edges)
        self._observe(Observer.note_loss if self._planner.resting else self._end_batch, outputs)
        if self._planner.closing:
            # Holding signals back once is quicker, but they must get through while a rank waits for others.
            with nullcontext() if self._ranks.connected else self._failures.undisturbed():
                self._close_window(final=False)
            self._act()
        if self._running is not None and self._running[0].around.awaits_step:
            self._around(Surroundings.after_step)

    def pause_batch(self) -> None:
        """What follows is no part of its forward or backward passes."""
        self._observe(Observer.pause)
        self._around(Surroundings.after_step)

    def drop_batch(self) -> None:
        """The batch that has begun never ran."""
        self._reports.batches -= 1
        self.release()

    def attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run a part of the host whose failure ends all reading, and nothing else."""
        if _ITSELF not in self._failures.failed:
            try:
                action(*arguments)
            except (GradGuardError, SettingError):
                raise
            except OWN_ERRORS as error:
                self._failures.fail(_ITSELF, error)
                self._ranks.part()
                self._observe(Observer.release)

    def begin_validation(self) -> None:
        self._around(Surroundings.begin_validation)

    def begin_validation_batch(self, data: Any, index: int, loader: int) -> None:
        self._around(Surroundings.begin_validation_batch, data, index, loader)

    def end_validation_batch(self, outputs: Any) -> None:
        self._around(Surroundings.end_validation_batch, outputs)

    def end_validation(self) -> None:
        self._around(Surroundings.end_validation, self._running is not None and not self._running[2].explain_validation)

    def note_saving(self, checkpoint: Mapping[str, Any]) -> None:
        """Others may yet change it."""
        self._around(Surroundings.note_checkpoint, checkpoint)

    def note_loading(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._started and self._judge.wants(Restored):
            self._resumed_from = self._failures.attempt("checkpoints", contents_of, checkpoint)

    def release(self) -> None:
        """Remove every hook and patch that was meant for the setup or for one batch."""
        self._setting_up.close()
        if self._running is not None:
            self._failures.attempt("cleanup", self._running[0].release)

    def end_training(self) -> None:
        self.release()
        self._around(Surroundings.examine_hooks)
        self._around(Surroundings.examine_checkpoint)
        if self._started and not self._ended:
            self._cut_short = self._action.taken
            self._close_window(final=True)
            self._act()

    def finish(self, exception: BaseException | None = None, even_unstarted: bool = False) -> None:
        """Judge what is left, and give the summary. The other ranks may be gone, so nothing here needs them."""
        self._ranks.part()
        if exception is not None:
            with self._failures.undisturbed():
                self._exchange.say_unshared_errors()
                if self._running is not None:
                    self._failures.attempt(_ITSELF, self._running[0].on_exception, exception)
        self.release()
        if self._running is not None:
            self._running[0].around.release()
        finished, self.finished = self.finished, True
        if finished or not (self._started or exception or even_unstarted):
            return
        if self._started and not self._ended:
            self._close_window(final=True)
        with self._failures.undisturbed():
            # A writer may have failed on the last window.
            self._exchange.deliver(self._exchange.gather(), patient=False)
            self._failures.attempt("summary", self._summarise, exception)
            self._exchange.say([])
        self._reports.close()
        self._ranks.leave()

    def statuses(self) -> list[CheckStatus]:
        """How each check stands; nothing before the first batch."""
        return self._reports.statuses() if self._started else []

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        if self._running is not None:
            with self._failures.undisturbed():
                self._state = self._failures.attempt("saving", saved_state.save, self._judge, self._reports) or {}
                self._exchange.say([])
        return self._state

    def restore(self, state: dict[str, Any]) -> None:
        if not self._started and state:
            with self._failures.undisturbed():
                self._state = saved_state.restore(state, self._judge, self._reports, self.host.rank)

    def _start(self) -> None:
        host, options, missing = self.host, self._options, self._judge.missing
        module, setup, skip_step = host.module(), host.setup(), self._requests.skip_step
        assert module is not None
        self._planner.can_trace = options.trace and not setup.unreadable
        missing.update(setup.unseen)
        if setup.unreadable:
            lost = {kind for kinds in FROM_READER.values() for kind in kinds} - _WITHOUT_GRADIENTS
            missing.update(dict.fromkeys(lost, setup.unreadable))
            self._failures.notices.append(skipped("gradients", f"only the loss is checked: {setup.unreadable}"))
        if setup.sharded:
            for kind in (Leftovers, Passes, EqualUnits, Saved, Restored):
                missing.setdefault(kind, "the model is sharded")
            self._joint = JointTracing(self._planner)
        elif setup.clears_gradients:
            for kind in (Leftovers, Passes):
                missing.setdefault(kind, setup.clears_gradients)
        if setup.clears_gradients:
            self._judge.needless = {Leftovers, Passes}
        drops = skip_step is not None and (skip_step or self._action.ends_on("non-finite"))
        model = Model(classes_of(module), host.manual, setup.planned_steps, host.world_size, drops, setup.callbacks)
        replicated = setup.unreplicated is not None and self._ranks.connected
        model = replace(
            model,
            plan=setup.plan,
            overfits=setup.overfits,
            replicated=replicated,
            data_classes=setup.data_classes,
            loop=setup.loop,
        )
        self._failures.attempt("source", keep_sources, [*model.all_classes, *model.data_classes])
        requests = self._requests if self._reports.takes_histograms else replace(self._requests, histograms=None)
        parts = self._planner, self._failures, requests, self._judge.wants, self.origins, self._outset
        readers = Readers(host, module, setup, model, *parts, may_replay=options.replay)
        diagnosis = self._reports.diagnosis
        readers.buffers_in_doubt = any(finding.code == "non-finite" for finding in diagnosis.inherited)
        ignores = None if skip_step else partial(diagnosis.ignore.drops, "non-finite")
        incidents = Incidents(readers, self._judge_at_once, ignores)
        self._running = Observer(readers, incidents, self._judge_at_once), readers, incidents
        self._listening.callback(self._running[0].around.release)
        self._listening.enter_context(step_hooks.listening(self._running[0]))

    def _read_edge_of_epoch(self, begins: bool, ends: bool) -> None:
        """Once in a batch: after its first backward pass, or at its end if none was announced."""
        self._edges = None
        self._observe(Observer.read_edge_of_epoch, begins, ends)

    def _end_batch(self, observer: Observer, outputs: Any) -> None:
        observer.end_batch(outputs)
        assert self._running is not None
        readers = self._running[1]
        if self._joint is not None and (explained := self._failures.attempt("tracer", self._joint.explained)):
            self._judge_at_once(explained[0], step=explained[1])
        # Pieces of sharded gradients are counted when the ranks next meet.
        if readers.histograms is not None and readers.histograms.samples and not readers.setup.sharded:
            with self._failures.undisturbed(), self._planner.allowance.spending():
                histograms = self._failures.attempt("histograms", merged, readers.histograms.take())
                self._reports.histograms(histograms or [], readers.histograms)

    def _judge_at_once(self, record: object, run_is_ending: bool = False, step: int | None = None) -> bool:
        """Says whether it gave symptoms, and all of them are ignored."""
        assert self._running is not None
        readers = self._running[1]
        if self._joint is not None and isinstance(record, NonFiniteStep):
            record = self._joint.follow_up(record, is_compiled(readers.module))
        with self._failures.undisturbed():
            self._reports.diagnosis.parameters = readers.table.trainable()
            signals = self._judge.judge({Model: readers.model, type(record): record})
            results = [probe.result for probe in record.probes] if isinstance(record, Probes) else []
            (self._exchange.say_before_crash if run_is_ending else self._exchange.say)([*results, *signals], step)
        left = self._reports.diagnosis.ignore.remaining_subjects
        return bool(signals) and all(left(signal) is None for signal in signals if isinstance(signal, Symptom))

    def _close_window(self, final: bool) -> None:
        """With several ranks, the exchanges here take place whatever has failed on any of them."""
        failures, step = self._failures, self._planner.step
        if self._ranks.connected and self.host.reduction_is_unfinished():
            # Others may wait inside their backward pass, where a collective of ours would meet one of DDP's.
            self._ranks.part()
        _, readers, incidents = self._running or (None, None, None)
        evidence, histograms = close_window(readers, incidents, self._ranks, failures, final)
        with failures.undisturbed():
            self._note_missing_evidence()
            if readers is not None and readers.histograms is not None and histograms:
                self._reports.histograms(histograms, readers.histograms)
            if (window := evidence.get(Window)) is not None:
                self._lost_at = window.lost_at
                failures.attempt(_ITSELF, self._reports.measure, window, evidence.get(Graphs), self._planner)
            # Once the weights are NaN, every other symptom is only a consequence.
            if evidence and self._lost_at is None:
                self._exchange.post(step, self._judge.judge(evidence, final))
        outboxes = self._exchange.gather(self._joint)
        with failures.undisturbed():
            self._exchange.deliver(outboxes, patient=not final and len(self._judge.checks) > 1)
            if not final:
                failures.attempt("summary", self._reports.refresh, step)
        if final:
            self.state()  # for checkpoints that are written after training
            self._listening.close()
            self._running, self._ended = None, True

    def _note_missing_evidence(self) -> None:
        failed = self._failures.failed
        for part in FROM_READER.keys() if _ITSELF in failed else FROM_READER.keys() & failed:
            self._judge.missing.update(dict.fromkeys(FROM_READER[part], failed.get(part) or failed[_ITSELF]))
        self._planner.can_trace &= not failed.keys() & {"tracer", _ITSELF}

    def _ending(self, exception: BaseException | None) -> Ending:
        if exception is None:
            return "stopped" if self._cut_short else "finished"
        if isinstance(exception, GradGuardError) and self._action.taken:
            return "stopped"
        # Ctrl-C, a signal and `sys.exit` raise no `Exception`.
        return "crashed" if isinstance(exception, Exception) else "interrupted"

    def _summarise(self, exception: BaseException | None) -> None:
        module, ending = self.host.module(), self._ending(exception)
        remarks = [f"the run ended with `{type(exception).__name__}`"] * (ending == "crashed")
        if module is not None and self._options.ignore and self._started:
            known = [name for named in (module.named_modules(), module.named_parameters()) for name, _ in named]
            codes = [code for check in self._judge.checks for code in check.codes]
            remarks += self._reports.diagnosis.ignore.remarks([names.clean(name) for name in known], codes)
        if self._lost_at is not None:
            remarks.append(f"the weights are not finite since step {self._lost_at}; later steps were not judged")
        self._reports.summarise(self._planner.step, ending, [*remarks, *self.host.remarks()])

    def _observe(self, action: Callable[..., None], *arguments: Any, around: bool = False) -> None:
        if self._running is not None:
            observer = self._running[0]
            self._failures.attempt(_ITSELF, action, observer.around if around else observer, *arguments)
            if _ITSELF in self._failures.failed and self._running is not None:
                self.release()
                self._running[0].around.release()
        if self._failures.notices:
            self._exchange.say([])
        if self._reports.triggers and not self._action.needs_vote:
            self._act()

    def _around(self, action: Callable[..., None], *arguments: Any) -> None:
        self._observe(action, *arguments, around=True)

    def _act(self) -> None:
        error = self._action.take(self._planner.step)
        if error is not None:
            # Spawned workers get no `on_exception`, and some libraries swallow the error.
            self.finish(error)
            raise error
