"""Proves on a tiny example that this version of torch can be traced, before anything in it is patched."""

from __future__ import annotations

from functools import cache

import torch
from torch import nn

from lightning_gradguard.common.failures import OWN_ERRORS
from lightning_gradguard.tracing.mode import recording
from lightning_gradguard.tracing.recorder import Recorder

# Compiled under a name of its own, because the tracer passes over the operations of this package.
_EXAMPLE = compile("(used * 2 + cut.detach()).sum().backward()", "<gradguard self-test>", "exec")


@cache
def why_tracing_fails() -> str:
    """Empty if tracing works."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {name: torch.ones(2, device="cpu", requires_grad=True) for name in ("used", "cut")}
            recorder = Recorder(nn.Module(), tensors, (), step=0, deep=True)
            with recording(recorder, patch=False):
                exec(_EXAMPLE, dict(tensors))
            trace, count = recorder.trace, len(recorder.trace.values)
            exec(_EXAMPLE, dict(tensors))
        if trace.error is not None:
            raise trace.error
        (loss,) = (backward.loss for backward in trace.passes)
        if (loss.real, loss.flow) != (trace.mask(["used"]), trace.mask(tensors)) or len(trace.values) != count:
            return "a test trace gave a wrong result"
    except OWN_ERRORS as error:
        return f"a test trace raised {error!r}"
    return ""
