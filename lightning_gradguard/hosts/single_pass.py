"""The host behind ``explain``: one traced forward and backward pass is all the evidence there is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradguard.engine.diagnosis import Diagnosis
from lightning_gradguard.engine.failures import untraced
from lightning_gradguard.engine.ignore import Entry, IgnoreList
from lightning_gradguard.engine.judging import AnyCheck
from lightning_gradguard.engine.running_rule import RunningRule
from lightning_gradguard.evidence.crashes import Crash
from lightning_gradguard.evidence.gradients import Gradients
from lightning_gradguard.evidence.graph import Graphs
from lightning_gradguard.evidence.model import Model, classes_of
from lightning_gradguard.evidence.non_finite import NonFiniteStep
from lightning_gradguard.evidence.numerics import FROZEN, gradient_norms
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Floats, Parameters, ParameterTable
from lightning_gradguard.evidence.traces import Traces
from lightning_gradguard.findings import Finding
from lightning_gradguard.hosts.snapshot import preserve_buffers, set_gradients_aside
from lightning_gradguard.probing.randomness import preserved_randomness
from lightning_gradguard.tracing.eager import eager
from lightning_gradguard.tracing.graph import leaves_of
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.nonfinite import find_birth
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.recorder import Recorder


def judge_one_pass(
    model: nn.Module, closure: Callable[[], Tensor], checks: Sequence[AnyCheck], ignore: Sequence[Entry]
) -> list[Finding]:
    trace, parameters, norms = _run(model, closure)
    diagnosis = Diagnosis(IgnoreList(ignore))
    diagnosis.parameters = parameters.select(norms != FROZEN)
    records = [Model(classes_of(model)), *_evidence(trace if trace.error is None else None, parameters, norms)]
    evidence = {type(record): record for record in records}
    rules = [RunningRule(*named) for check in checks for named in check._rules().items()]
    signals = [signal for rule in rules if rule.is_due(evidence) for signal in rule.judge(evidence)]
    diagnosis.hear([*([untraced(trace.error)] if trace.error else []), *signals], step=0, patient=False)
    return diagnosis.findings


def _evidence(trace: Trace | None, parameters: Parameters, norms: Floats) -> list[Any]:
    if not np.isfinite(norms).all():
        reached = parameters.select(~np.isfinite(norms))
        return [NonFiniteStep("unused", reached, None if trace is None else find_birth(trace))]
    if len(norms) and (norms == FROZEN).all():
        return [Crash("", [], trace)]
    # With no optimizer to ask, every parameter that requires a gradient is taken to be meant to learn.
    gradients = Gradients(0, parameters, np.zeros(1, np.int64), np.ones(1), norms[None], norms != FROZEN, final=True)
    return [gradients, Optimizers(0, parameters, ()), Graphs(), Traces(only=trace)]


def _run(model: nn.Module, closure: Callable[[], Tensor]) -> tuple[Trace, Parameters, Floats]:
    table = ParameterTable(model)
    recorder = Recorder(model, table.named(), None, step=0, deep=True)
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(eager())
        preserve_buffers(model, undo)
        set_gradients_aside(table.tensors, undo)
        with recording(recorder):
            loss = closure()
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                raise TypeError(f"`closure` must return the loss as a tensor of one element, not {found}")
            if recorder.trace.passes:
                raise TypeError("`closure` must return the loss without calling `backward`")
            set_gradients_aside(leaves_of(loss), undo)
            recorder.run_backward(loss)
        return recorder.trace, ParameterTable(model).parameters, gradient_norms(table.tensors).each
