"""The tracer's findings in a plain PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradguard import ignore as ignoring
from lightning_gradguard.checks import gradient_symptoms as say
from lightning_gradguard.checks.births import account_of, symptom_of
from lightning_gradguard.checks.excuses import cancelled_biases, matrices
from lightning_gradguard.checks.hidden_cuts import cut_terms, cut_uses
from lightning_gradguard.checks.missing_gradients import TINY
from lightning_gradguard.common.snapshot import preserve_buffers, set_gradients_aside
from lightning_gradguard.diagnosis import Diagnosis
from lightning_gradguard.findings import CODES, Finding
from lightning_gradguard.observe.numerics import gradient_norms
from lightning_gradguard.observe.observations import FROZEN, NO_GRADIENT, Floats
from lightning_gradguard.observe.parameters import Parameters
from lightning_gradguard.probing.randomness import preserved_randomness
from lightning_gradguard.signals import Symptom, untraced
from lightning_gradguard.tracing.causes import find_causes
from lightning_gradguard.tracing.graph import leaves_of
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.nonfinite import find_birth
from lightning_gradguard.tracing.record import Trace
from lightning_gradguard.tracing.recorder import Recorder
from lightning_gradguard.tracing.selftest import why_tracing_fails


def explain(model: nn.Module, closure: Callable[[], Tensor], *, ignore: str | Sequence[str] = ()) -> list[Finding]:
    """Trace one forward and backward pass, and say where the gradient stops.

    Every ``.grad``, the model's buffers and the random generators are left as they were found. With no optimizer to
    ask, every parameter that requires a gradient is taken to be meant to learn.

    Args:
        model: The model.
        closure: Computes and returns the loss, without calling ``backward``.
        ignore: Findings to drop, as in ``GradGuard``.

    Returns:
        The findings for missing, zero and non-finite gradients, and detached loss terms. Whether a backward
        is right is a question for ``probe``.

    Raises:
        TypeError: If ``model`` is no module, or ``closure`` does not return a tensor of one element.

    Example::

        import torch
        from lightning_gradguard import explain

        model = torch.nn.Linear(4, 1)
        for finding in explain(model, lambda: model(torch.ones(2, 4)).detach().sum()):
            print(finding)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a `torch.nn.Module`, not {type(model).__name__}")
    if isinstance(closure, Tensor) or not callable(closure):
        raise TypeError("`closure` must be a function that computes the loss, such as `lambda: loss_fn(model(x), y)`")
    diagnosis = Diagnosis(ignoring.IgnoreList(ignoring.parse(ignore, CODES)))
    trace, parameters, norms = _run(model, closure)
    diagnosis.parameters = parameters.select(norms != FROZEN)
    diagnosis.hear(_symptoms(trace, model, parameters, norms), step=0, patient=False)
    return diagnosis.findings


def _run(model: nn.Module, closure: Callable[[], Tensor]) -> tuple[Trace, Parameters, Floats]:
    parameters = Parameters(model)
    recorder = Recorder(model, dict(zip(parameters.names, parameters.tensors, strict=True)), None, step=0, deep=True)
    with ExitStack() as undo:
        undo.enter_context(preserved_randomness())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        preserve_buffers(model, undo)
        set_gradients_aside(parameters.tensors, undo)
        with ExitStack() as tracing:
            if obstacle := why_tracing_fails():
                recorder.trace.error = RuntimeError(obstacle)
            else:
                tracing.enter_context(recording(recorder))
            loss = closure()
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                raise TypeError(f"`closure` must return the loss as a tensor of one element, not {found}")
            if recorder.trace.passes:
                raise TypeError("`closure` must return the loss without calling `backward`")
            set_gradients_aside(leaves_of(loss), undo)
            recorder.run_backward(loss)
        return recorder.trace, Parameters(model), gradient_norms(parameters.tensors).each


def _symptoms(trace: Trace, model: nn.Module, parameters: Parameters, norms: Floats) -> Iterator[Symptom]:
    if not np.isfinite(norms).all():
        account = account_of(find_birth(trace), None)
        subjects = parameters.select(~np.isfinite(norms))
        yield symptom_of(account, "error", f"{account.what} reaches the gradient of {{subjects}}", subjects)
        return
    sizes = parameters.per_element(np.maximum(norms, 0))
    missing = (norms == NO_GRADIENT) | (norms == 0)
    tiny = (norms > 0) & (sizes < TINY * sizes.max(initial=0))
    missing &= ~cancelled_biases(parameters, norms == 0, norms > 0)
    if len(norms) and (norms == FROZEN).all():
        yield say.all_frozen()
    if trace.error is not None:
        yield untraced(trace.error)
    else:
        trainable = trace.mask(parameters.select(norms != FROZEN))
        yield from (*cut_terms(trace, trainable), *cut_uses(trace, trainable))
        suspects, deciding = missing.copy(), missing | matrices(parameters)
        bits = trace.mask(parameters.select(suspects)), trace.mask(parameters.select(tiny))
        for cause in find_causes(trace, *bits):
            caused = np.isin(parameters.names, trace.names(cause.parameters))
            missing &= ~caused
            # Weights that start at zero hold back the others for one step only, unless they get no gradient either.
            passing = cause.kind == "zero weights" and not cause.factor & bits[0]
            if (caused & deciding).any() and cause.kind != "routed" and not passing:
                yield say.explained(cause, parameters.select(caused))
    for absent in (True, False):
        if (chosen := missing & ((norms == NO_GRADIENT) == absent)).any():
            yield say.unexplained(absent, parameters.select(chosen))
