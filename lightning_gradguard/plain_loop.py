"""The rules' findings in a plain PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from lightning_gradguard.checks.missing_gradients import MissingGradients
from lightning_gradguard.checks.non_finite import NonFinite
from lightning_gradguard.engine import ignore as ignoring
from lightning_gradguard.findings import Finding
from lightning_gradguard.guard import CODES
from lightning_gradguard.hosts.single_pass import judge_one_pass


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
    entries = ignoring.parse(ignore, CODES)
    return judge_one_pass(model, closure, [MissingGradients(patience=1), NonFinite()], entries)
