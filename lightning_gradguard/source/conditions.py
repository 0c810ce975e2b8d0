"""Whether a line runs, or counts, only during one part of training."""

from __future__ import annotations

import ast
import math
import re
from types import CodeType

from lightning_gradguard.source.calls import nodes_in
from lightning_gradguard.source.frames import Frame, Stack
from lightning_gradguard.source.loops import RUNNING
from lightning_gradguard.source.search import functions_of, methods_of
from lightning_gradguard.source.syntax import expression_at, nodes_of

_STEPS = re.compile(r"(?<!sched)(?<!scheduler)(?<!sch)\.step\(")
_UPDATES = re.compile(r"(opt|scaler)[\w.()\[\]]*\.step\(|\.step\(.*\.zero_grad\(", re.I | re.S)
_MICRO_BATCHES = re.compile("accum|micro", re.I)
_COUNTER = re.compile("global_step|current_epoch")
_CLOCK = re.compile(r"(?<![a-z])(epoch|step|it|iter|iteration|(n|num)_(steps|iters|updates))(?![a-z])")


def runs_for_a_while(stack: Stack) -> bool:
    """Whether the line is reached only until some epoch or step, by a test in any of the frames."""
    return any(_ends_with_time(branch, frame.line) for frame in stack for branch in nodes_of(frame.code, ast.If))


def has_scheduled_factor(frame: Frame) -> bool:
    """Whether a factor of the product that the frame computes is switched by the Trainer's epoch or step."""
    product = expression_at(frame)
    if product is None:
        return False
    products = [node for node in ast.walk(product) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
    factors = [side for node in products for side in (node.left, node.right)]
    named = {factor.id for factor in factors if isinstance(factor, ast.Name)}
    assignments = nodes_of(frame.code, ast.Assign)
    factors += [node.value for node in assignments if named.intersection(map(ast.unparse, node.targets))]
    # Arithmetic on the counter is no switch: `step // warm_up` is zero by mistake.
    switches = (node for factor in factors for node in ast.walk(factor) if isinstance(node, ast.Compare | ast.Call))
    return any(_is_switch(node) for node in switches)


def _is_switch(node: ast.Compare | ast.Call) -> bool:
    operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else node.args
    return any(_COUNTER.fullmatch(ast.unparse(operand).rpartition(".")[2]) for operand in operands)


def steps_in_phases(kind: type) -> bool:
    """Whether a test of the epoch or the step decides if a method of the class steps an optimizer."""
    return any(
        _phases(branch.test) and (_STEPS.search(ast.unparse(branch)) or _skips_a_step(code, branch))
        for code, branch in nodes_in(kind, ast.If)
    )


def longest_accumulation(kind: type) -> float:
    """Over how many batches a method of the class may accumulate: 0 if it does not, infinite if a variable says."""
    # A script may hold other loops than the one that runs.
    running = [code for code in vars(kind).get(RUNNING, ()) if code.co_name != "<module>"]
    counts: list[float] = []
    for code in running if any("backward" in code.co_names for code in running) else methods_of(kind):
        counts += [_period(branch.test) for branch in nodes_of(code, ast.If) if _UPDATES.search(ast.unparse(branch))]
        for loop in nodes_of(code, ast.For):
            is_named = _MICRO_BATCHES.search(ast.unparse(loop.target) + ast.unparse(loop.iter))
            if is_named and "backward(" in ast.unparse(loop) and _steps_after(code, loop):
                counts.append(math.inf)
    return max(counts, default=0)


def _period(test: ast.expr) -> float:
    """After how many batches a test such as ``(index + 1) % 4 == 0`` or ``count >= limit`` holds; 0 for any other."""
    if isinstance(test, ast.BoolOp):
        return max(map(_period, test.values))
    value, limit = test.operand if isinstance(test, ast.UnaryOp) else None, None
    if isinstance(test, ast.Compare):
        value, limit = test.left, test.comparators[0] if isinstance(test.ops[0], ast.Eq | ast.GtE) else None
    if isinstance(value, ast.BinOp):
        limit = value.right if isinstance(value.op, ast.Mod) else None
    if isinstance(limit, ast.Constant):
        return limit.value if type(limit.value) is int else 0
    return 0 if limit is None else math.inf


def scheduler_steps_in(kind: type) -> list[bool]:
    """For each function outside the set-up that may step a scheduler, whether it tests the epoch or the step."""
    codes = (code for code in functions_of(kind) if not code.co_name.startswith("configure_"))
    return [
        any(_phases(test) or _COUNTER.search(ast.unparse(test)) for test in nodes_of(code, ast.Compare))
        for code in filter(_may_name_a_step, codes)
        if any(_may_advance(ast.unparse(each)) for each in nodes_of(code, ast.Attribute))
    ]


def _may_name_a_step(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(_may_advance(name) for name in code.co_names) or any(map(_may_name_a_step, inner))


def _may_advance(attribute: str) -> bool:
    owner, _, name = attribute.rpartition(".")
    steps = name in ("step", "step_update") and "opt" not in owner.lower() and owner not in ("self", "super()")
    return steps or name in ("lr_schedulers", "lr_scheduler_configs")


def _skips_a_step(code: CodeType, branch: ast.If) -> bool:
    return isinstance(branch.body[-1], ast.Return) and _steps_after(code, branch)


def _steps_after(code: CodeType, statement: ast.stmt) -> bool:
    later = (call for call in nodes_of(code, ast.Call) if call.lineno > (statement.end_lineno or 0))
    return any(_STEPS.search(ast.unparse(call)) for call in later)


def _ends_with_time(branch: ast.If, line: int) -> bool:
    """Whether the line is in or after the branch, and the side that leads to it is the early one."""
    if line < branch.lineno:
        return False
    if line <= (branch.body[-1].end_lineno or 0):
        return "early" in _phases(branch.test)
    leads_there = line <= (branch.end_lineno or 0) or isinstance(branch.body[-1], ast.Return)
    return leads_there and "late" in _phases(branch.test)


def _phases(test: ast.expr) -> set[str]:
    """When a test of the clock holds: "early", as ``epoch < 3`` and ``epoch == 0`` do, or "late"."""
    if isinstance(test, ast.BoolOp):
        return set().union(*map(_phases, test.values))
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return {"late" if phase == "early" else "early" for phase in _phases(test.operand)}
    if not isinstance(test, ast.Compare) or "%" in ast.unparse(test):
        return set()
    left, right, operator = ast.unparse(test.left), ast.unparse(test.comparators[0]), test.ops[0]
    # In `self.freeze_epochs > epoch`, the limit is the plural.
    on_left = bool(_CLOCK.search(left))
    if not (on_left or _CLOCK.search(right)) or isinstance(operator, ast.Is | ast.IsNot):
        return set()
    if isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        return {"early" if isinstance(operator, ast.Lt | ast.LtE) == on_left else "late"}
    return {"early" if isinstance(operator, ast.Eq | ast.In) else "late"}
