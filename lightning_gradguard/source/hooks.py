"""What the user's methods do with the model's mode, as far as their source says."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from types import CodeType

from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Frame, Stack, origin_of
from lightning_gradguard.source.locate import locate_node, syntax_of
from lightning_gradguard.source.search import functions_of, statement_at

_EVALUATES = re.compile(r"no_grad|inference_mode|eval|valid|test|accura|predict|argmax", re.IGNORECASE)
_RUNS_A_MODEL = re.compile(
    r"no_grad|inference_mode|\bself\(|(model|module|net\w*)\(|generate|sampl|predict|\.forward\("
)
_SCORES = re.compile(
    r"argmax|\.max\(|topk|== \w+\b(?<!\d)|\.eq\(|loss|entropy|accura|metric|criterion|error", re.IGNORECASE
)
_SAMPLES = re.compile(r"\.(std|var)\(|\bmc_|_mc\b|monte|uncertain|update_bn|recalib|reset_running", re.IGNORECASE)
_TO_EVAL = re.compile(r"\.(eval\(\)|train\((mode=)?False\)|freeze\(\))$")
_TO_TRAIN = re.compile(r"\.train\((mode=)?(True)?\)$")
# Lightning puts the modes back after these.
_RESTORED = re.compile("(on_)?(validation|test|predict)_")


def hooks_that_evaluate(kinds: Iterable[type]) -> set[str]:
    """The names of the training hooks that may call the model, by themselves or through a function that they name."""
    found = set()
    for kind in kinds:
        texts = {code: _text(code) for code in functions_of(kind)}
        for code in (code for code in texts if code.co_name.startswith("on_train")):
            reached = [text for other, text in texts.items() if other is code or other.co_name in code.co_names]
            found |= {code.co_name} if _EVALUATES.search(" ".join(reached)) else set()
    return found


def switches_to_eval(kinds: Iterable[type]) -> list[tuple[Location, bool]]:
    """Each call that could leave a module in eval mode, and whether its function goes on to run a model."""
    return [
        (locate_node(code, call), bool(_RUNS_A_MODEL.search(_text(code))))
        for code, call in _calls(kinds, _TO_EVAL)
        if not _RESTORED.match(code.co_name) and code.co_name != "__init__"
    ]


def switches_to_train(kinds: Iterable[type]) -> list[Location]:
    """Each such call that an evaluation by Lightning would pass."""
    calls = _calls(kinds, _TO_TRAIN)
    return [
        locate_node(code, call)
        for code, call in calls
        if _RESTORED.match(code.co_name) or code.co_name in ("train", "eval", "forward")
    ]


def step_begins_in_train_mode(kind: type) -> bool:
    """Whether the step's first switch of the mode is to train, and under no condition."""
    for code in (code for code in functions_of(kind) if code.co_name in ("training_step", "on_train_batch_start")):
        statements = [ast.unparse(each) for each in getattr(syntax_of(code), "body", ())]
        switches = [text for text in statements if re.search(r"\.(train|eval)\(", text)]
        if switches and "\n" not in switches[0] and _TO_TRAIN.search(switches[0]):
            return True
    return False


def scoring_frame(stack: Stack) -> Frame | None:
    """The frame that calls the model and scores its outputs; None if they are only kept, drawn or thrown away."""
    callers = [frame for frame in stack if frame.code.co_name != "forward"]
    statement = statement_at(callers[0]) if callers else None
    is_bare_call = isinstance(statement, ast.Expr) and not re.search(
        r"\(.*\(", ast.unparse(statement).replace("()", "")
    )
    return callers[0] if not is_bare_call and any(_SCORES.search(_text(each.code)) for each in callers[:2]) else None


def draws_samples(stack: Stack) -> bool:
    """Whether the user's code around a call speaks of Monte Carlo samples, or of estimating the statistics anew."""
    own = (frame.code for frame in stack if origin_of(frame.code.co_filename) == "user")
    return any(_SAMPLES.search(_text(code)) for code in own if code.co_name != "forward")


def _calls(kinds: Iterable[type], pattern: re.Pattern[str]) -> Iterator[tuple[CodeType, ast.Call]]:
    for code in dict.fromkeys(code for kind in kinds for code in functions_of(kind)):
        definition = syntax_of(code)
        for node in ast.walk(definition) if definition else ():
            if isinstance(node, ast.Call) and pattern.search(ast.unparse(node)):
                yield code, node


def _text(code: CodeType) -> str:
    definition = syntax_of(code)
    return ast.unparse(definition) if definition else ""
