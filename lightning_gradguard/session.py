"""One ``fit``: passes observations to the checks, their symptoms to the diagnosis, and findings to the report."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_gradguard import names
from lightning_gradguard.diagnosis import Diagnosis
from lightning_gradguard.findings import SEVERITY_RANK, Finding, GradGuardError, ProbeResult
from lightning_gradguard.ignore import IgnoreList
from lightning_gradguard.observe.observations import FROZEN, Backward, Incident, Run
from lightning_gradguard.observe.observer import Observer
from lightning_gradguard.options import Options
from lightning_gradguard.panel import Panel, name_of
from lightning_gradguard.plain import from_plain, to_plain
from lightning_gradguard.reporting.report import Report
from lightning_gradguard.reporting.reporter import Reporter
from lightning_gradguard.results import Results
from lightning_gradguard.settings import SettingError
from lightning_gradguard.signals import Histogram, Recovery, Signal, Symptom, failure
from lightning_gradguard.tracing.origins import Origins
from lightning_gradguard.tracing.selftest import why_tracing_fails

if TYPE_CHECKING:
    from lightning_gradguard.checks.base import Check

STATE_FORMAT = 1


class Session:
    """Shared by all our callbacks on one Trainer. Only ``SettingError`` and ``GradGuardError`` leave it.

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
        self._guards, self._checks = guards, checks
        self._options = guards[0][0] if guards else Options()
        self._panel = Panel([check for check, _ in checks])
        self._diagnosis = Diagnosis(IgnoreList(self._options.ignore))
        self._reporter = Reporter(trainer)
        self._observer: Observer | None = None
        self._probes: dict[str, ProbeResult] = {}
        self._saved: dict[str, Any] | None = None
        self._started = self._finished = False
        self._step = self._batches = self._published = 0
        self._lost_at: int | None = None
        self._frozen: Sequence[str] = ()
        self._triggers: list[Finding] = []
        self._share_results()
        self._untraceable = why_tracing_fails() if self._options.trace else ""
        self._origins, self._setting_up = Origins(), ExitStack()
        if self._options.trace and not self._untraceable:
            self._setting_up.enter_context(self._origins.watching())

    def begin_batch(self, data: Any, index: int) -> None:
        if not self._started:
            self.release()
            self._guarded(self._start)
        self._observe(self._begin_batch, data, index)

    def before_backward(self, loss: Tensor) -> None:
        self._observe(Observer.before_backward, loss)

    def after_backward(self) -> None:
        self._observe(Observer.after_backward)

    def before_optimizer_step(self) -> None:
        self._observe(Observer.before_optimizer_step)

    def end_batch(self, outputs: Any) -> None:
        self._observe(self._end_batch, outputs)

    def release(self) -> None:
        """Remove every hook and patch."""
        self._setting_up.close()
        if self._observer is not None:
            self._guarded(self._observer.release)

    def end_training(self) -> None:
        self.release()
        self._observe(self._close_window, True)
        self._stop_observing()

    def finish(self, exception: BaseException | None = None) -> None:
        """Judge what is left and give the summary."""
        if exception is not None and self._observer is not None:
            self._guarded(self._observer.on_exception, exception)
        self.release()
        if self._finished or not self._started:
            return
        self._finished = True
        if self._observer is not None:
            self._guarded(self._close_window, self._observer, True)
        self._stop_observing()
        if self._started:
            self._guarded(self._summarise)
        self._reporter.close()

    def is_continued_by(self, trainer: Trainer, module: LightningModule) -> bool:
        return self._trainer() is trainer and self._module() is module and trainer.global_step > 0

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        if not self._started or self._observer is None:
            return self._saved or {}
        memories, failures = self._panel.memory()
        self._hear(failures)
        return {
            "format": STATE_FORMAT,
            "checks": memories,
            "diagnosis": self._diagnosis.memory(),
            "probes": to_plain(list(self._probes.values())),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Keep a checkpoint's state for the first batch; the checks cannot start before that."""
        if not self._started:
            self._saved = state

    def _start(self) -> None:
        trainer, module = self._trainer(), self._module()
        assert trainer is not None
        assert module is not None
        run = Run(module, manual=not module.automatic_optimization, takes_histograms=self._reporter.takes_histograms)
        run.can_trace = self._options.trace and not self._untraceable
        run.world_size, run.ends_on = trainer.world_size, self._ends_on
        run.can_replay = self._options.replay
        failures = self._panel.ask("start", run)
        if self._untraceable:
            failures.append(_no_tracing(self._untraceable))
        self._started = True
        if self._saved:
            self._recall(self._saved, run)
        self._observer = Observer(
            trainer, run, self._options.every_n_steps, self._on_event, self._guarded, self._origins
        )
        self._step = self._observer.step
        self._hear(failures)

    def _recall(self, state: dict[str, Any], run: Run) -> None:
        try:
            if state["format"] != STATE_FORMAT:
                raise ValueError(f"its format is {state['format']!r}, and this release reads {STATE_FORMAT}")
            self._diagnosis.recall(state["diagnosis"])
            self._probes = {data["subject"]: from_plain(ProbeResult, data) for data in state["probes"]}
            self._panel.recall(state["checks"])
        except Exception as error:
            warnings.warn(
                f"GradGuard cannot read its state in the checkpoint and starts afresh: {error!r}", stacklevel=2
            )
            self._diagnosis, self._probes = Diagnosis(IgnoreList(self._options.ignore)), {}
            self._panel.ask("start", run)

    def _begin_batch(self, observer: Observer, data: Any, index: int) -> None:
        batch = observer.begin_batch(data)
        self._step = batch.step
        self._batches += 1
        self._hear(self._panel.ask("before_batch", batch))
        observer.begin_trace(batch, index)

    def _on_event(self, event: Backward | Incident) -> None:
        if isinstance(event, Incident) or event.crash:
            self._diagnosis.parameters = event.parameters.select(event.norms != FROZEN)
        self._hear(self._panel.ask("on_incident" if isinstance(event, Incident) else "after_backward", event))

    def _ends_on(self, code: str) -> bool:
        return self._options.action != "warn" and not self._diagnosis.ignore.drops_all(code)

    def _end_batch(self, observer: Observer, outputs: Any) -> None:
        self._hear(self._panel.ask("after_batch", observer.end_batch(outputs)))
        if observer.tracer.error is not None:
            error, observer.tracer.error = observer.tracer.error, None
            self._hear([_no_tracing(str(error)) if isinstance(error, OverflowError) else failure("tracer", error)])
        if observer.schedule.closing:
            self._close_window(observer, False)

    def _close_window(self, observer: Observer, final: bool) -> None:
        window = observer.close_window(final)
        if len(window.norms):
            frozen = window.norms.max(axis=0) == FROZEN
            self._diagnosis.parameters = window.parameters.select(~frozen)
            self._frozen = names.outermost(window.parameters.select(frozen), window.parameters.names)
        # Once the weights are NaN, every other symptom is only a consequence.
        self._lost_at = observer.lost_at
        signals = self._panel.ask("examine", window) if self._lost_at is None else []
        signals += self._reporter.measure(window)
        self._hear(signals, patient=not final and len(self._checks) > 1, always=True)

    def _hear(self, signals: Sequence[Signal], patient: bool = True, always: bool = False) -> None:
        if not signals and not always:
            return
        probes = [signal for signal in signals if isinstance(signal, ProbeResult)]
        histograms = [signal for signal in signals if isinstance(signal, Histogram)]
        said = [signal for signal in signals if isinstance(signal, Symptom | Recovery)]
        self._probes.update({probe.subject: probe for probe in probes})
        news = self._diagnosis.hear(said + self._reporter.record(self._step, histograms, probes), self._step, patient)
        threshold = SEVERITY_RANK[self._options.action_on]
        self._triggers += [f for f in news if SEVERITY_RANK[f.severity] >= threshold and f.code != "check-failed"]
        failures = self._reporter.announce(news)
        if probes or self._diagnosis.revision != self._published:
            self._published = self._diagnosis.revision
            self._share_results()
            failures += self._reporter.publish(self._report())
        self._hear(failures)

    def _share_results(self) -> None:
        findings, probes = self._diagnosis.findings, list(self._probes.values())
        for _, results in self._guards:
            results.update(findings, probes)
        for check, results in self._checks:
            own = [f for f in findings if f.code in check.codes or f.subjects == (name_of(check),)]
            results.update(own, probes)

    def _report(self, final: bool = False) -> Report:
        findings, module = self._diagnosis.findings, self._module()
        remarks: list[str] = []
        if final and module is not None and self._options.ignore:
            known = [name for named in (module.named_modules(), module.named_parameters()) for name, _ in named]
            remarks = list(self._diagnosis.ignore.remarks([names.clean(name) for name in known]))
        if self._lost_at is not None:
            remarks.append(f"the weights are not finite since step {self._lost_at}; later steps were not judged")
        return Report(
            step=self._step,
            batches=self._batches,
            final=final,
            findings=findings,
            probes=list(self._probes.values()),
            checks=self._panel.statuses(findings, self._diagnosis.explained),
            frozen=self._frozen,
            remarks=remarks,
        )

    def _summarise(self) -> None:
        self._hear(self._reporter.publish(self._report(final=True)))

    def _stop_observing(self) -> None:
        self._saved = self.state()
        self._observer = None

    def _observe(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._observer is not None:
            self._guarded(action, self._observer, *arguments)
        if self._triggers:
            self._act()

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except SettingError:
            raise
        except Exception as error:
            observer, self._observer, self._started = self._observer, None, True
            if observer is not None:
                self._guarded(observer.release)
            self._panel.fail_all()
            self._hear([failure("GradGuard", error)])

    def _act(self) -> None:
        triggers, self._triggers = self._triggers, []
        trainer = self._trainer()
        if self._options.action == "stop" and trainer is not None:
            trainer.should_stop = True
        elif self._options.action == "raise":
            error = GradGuardError(triggers)
            # Spawned workers get no `on_exception`, and some libraries swallow the error.
            self.finish(error)
            raise error


def _no_tracing(reason: str) -> Symptom:
    message = f"steps are not traced, so findings come without lines: {reason}"
    return Symptom(code="check-skipped", severity="info", message=message, cause="tracing")
