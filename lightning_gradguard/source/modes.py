"""What the user's methods do with the model's mode, as far as their source says."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import cast

from lightning_gradguard.common.names import is_within
from lightning_gradguard.findings import Location
from lightning_gradguard.source.frames import Frame, Stack, origin_of
from lightning_gradguard.source.locate import is_script, locate_node, syntax_of
from lightning_gradguard.source.search import functions_of
from lightning_gradguard.source.syntax import enclosing, nodes_of, statement_at

_EVALUATES = re.compile(r"no_grad|inference_mode|eval|valid|test|accura|predict|argmax", re.IGNORECASE)
_RUNS_A_MODEL = re.compile(
    r"no_grad|inference_mode|\bself\(|(model|module|net\w*)\(|generate|sampl|predict|\.forward\("
)
_SCORES = re.compile(
    r"argmax|\.max\(|topk|== \w+\b(?<!\d)|\.eq\(|loss|entropy|accura|metric|criterion|error", re.IGNORECASE
)
_SPREAD, _REPEATS = re.compile(r"\.(std|var)\("), re.compile(r"\brange\(|\.(repeat|expand)\w*\(")
_WITHOUT_GRADIENT = re.compile(r"no_grad|inference_mode|generate|sampl|predict|(?<![a-z])(val|valid\w*|test)(?![a-z])")
_SAMPLES = re.compile(r"\bmc_|_mc\b|monte|uncertain|update_bn|recalib|reset_running", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"^(torch\.|(zip|enumerate|len|range|print|isinstance|min|max|float|int|list)$)"
    r"|(_|\.(log|log_dict|item|detach|items|values|state_dict|(named_)?(parameters|buffers)))$"
)
_TO_EVAL = re.compile(r"\.(eval\(\)|train\((mode=)?False\)|freeze\(\))$")
_TO_TRAIN = re.compile(r"\.train\((mode=)?(True)?\)$")
# Lightning puts the modes back after these.
_RESTORED = re.compile("(on_)?(validation|test|predict)_")


def hooks_that_evaluate(kinds: Iterable[type]) -> set[str]:
    """The names of the training hooks that may call the model, by themselves or through a function that they name."""
    found = set()
    for kind in kinds:
        # Names are at hand, whereas the source of a library's class takes long to parse.
        codes = list(functions_of(kind))
        for code in (code for code in codes if code.co_name.startswith("on_train")):
            reached = [other for other in codes if other is code or other.co_name in code.co_names]
            words = (word for each in reached for word in (each.co_name, *each.co_names, *each.co_varnames))
            if _EVALUATES.search(" ".join([*words, *map(_decorators, reached)])) and _passes_something_on(code):
                found.add(code.co_name)
    return found


def _decorators(code: CodeType) -> str:
    """Their text. A function's code begins at its first decorator, and its body after the last."""
    body = min((line for _, _, line in code.co_lines() if line and line > code.co_firstlineno), default=0)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : body]
    return "".join(line for line in lines if line.lstrip().startswith("@"))


def _passes_something_on(code: CodeType) -> bool:
    """Whether it makes a call that could reach the model, unlike a hook that only averages weights or logs."""
    return any(not _NO_MODEL.search(ast.unparse(call.func)) for call in nodes_of(code, ast.Call))


def switches_to_eval(kinds: Iterable[type]) -> list[tuple[Location, bool]]:
    """Each call that could leave a module in eval mode, and whether it is made to run a model.

    Those that their function undoes count only if there is no other.
    """
    calls = [
        (code, call)
        for code, call in _calls(kinds, _TO_EVAL)
        if not _RESTORED.match(code.co_name) and code.co_name != "__init__"
    ]
    lasting = [(code, call) for code, call in calls if not _is_undone(code, call)]
    return [(locate_node(code, call), _is_for_running(code, call)) for code, call in lasting or calls]


def _is_undone(code: CodeType, call: ast.Call) -> bool:
    owner = ast.unparse(call.func).rpartition(".")[0]
    return any(re.search(rf"(?<![\w.]){re.escape(owner)}\.train\(", text) for text in _following(code, call))


def _is_for_running(code: CodeType, call: ast.Call) -> bool:
    """The training itself always runs the model, so there it takes more."""
    if code.co_name == "training_step" or ".backward(" in _text(code):
        return any(_WITHOUT_GRADIENT.search(text) for text in _following(code, call)[:2])
    return bool(_RUNS_A_MODEL.search(_text(code)))


def _following(code: CodeType, call: ast.Call) -> list[str]:
    """The statements after the call's own, in its block."""
    for node in nodes_of(code, ast.AST):
        for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block if isinstance(block, list) else ()):
                if isinstance(statement, ast.Expr) and statement.value is call:
                    return [ast.unparse(each) for each in cast(list[ast.stmt], block)[index + 1 :]]
    return []


def switches_to_train(kinds: Iterable[type]) -> list[Location]:
    """Each such call that an evaluation by Lightning would pass."""
    calls = _calls(kinds, _TO_TRAIN)
    return [
        locate_node(code, call)
        for code, call in calls
        if _RESTORED.match(code.co_name) or code.co_name in ("train", "eval", "forward")
    ]


def step_begins_in_train_mode(kind: type, part: str) -> bool:
    """Whether the step's first switch of the mode puts a part in train mode, and under no condition."""
    for code in (code for code in functions_of(kind) if code.co_name in ("training_step", "on_train_batch_start")):
        statements = [ast.unparse(each) for each in getattr(syntax_of(code), "body", ())]
        switches = [text for text in statements if re.search(r"\.(train|eval)\(", text)]
        if switches and "\n" not in switches[0] and _TO_TRAIN.search(switches[0]):
            switched = switches[0].rpartition(".train(")[0].partition(".")[2]
            return not part or is_within(part, switched) or is_within(switched, part)
    return False


def outside_model(stack: Stack) -> Stack:
    """From the frame on that calls the outermost ``forward``."""
    inside = [index for index, frame in enumerate(stack) if frame.code.co_name == "forward"]
    return stack[inside[-1] + 1 :] if inside else stack


def scoring_frame(stack: Stack) -> Frame | None:
    """The frame that calls the model and scores its outputs; None if they are only kept, drawn or trained on."""
    callers = [frame for frame in stack if frame.code.co_name != "forward"]
    statement = statement_at(callers[0]) if callers else None
    is_bare_call = isinstance(statement, ast.Expr) and not re.search(
        r"\(.*\(", ast.unparse(statement).replace("()", "")
    )
    texts = [_text(each.code) for each in callers[:2]]
    trains = any(".backward(" in text for text in texts[:1])
    return callers[0] if not is_bare_call and not trains and any(map(_SCORES.search, texts)) else None


def draws_samples(stack: Stack) -> bool:
    """Whether the user's code around a call speaks of Monte Carlo samples, or of estimating the statistics anew."""
    own = (frame for frame in stack if origin_of(frame.code.co_filename) == "user" and frame.code.co_name != "forward")
    texts = list(map(_text_around, own))
    return any(_SAMPLES.search(text) or (_SPREAD.search(text) and _REPEATS.search(text)) for text in texts)


def _text_around(frame: Frame) -> str:
    """A whole script says too much."""
    if not is_script(frame.code):
        return _text(frame.code)
    return " ".join(map(ast.unparse, enclosing(frame, ast.stmt)[:3]))


def _calls(kinds: Iterable[type], pattern: re.Pattern[str]) -> Iterator[tuple[CodeType, ast.Call]]:
    for code in dict.fromkeys(code for kind in kinds for code in functions_of(kind)):
        yield from ((code, call) for call in nodes_of(code, ast.Call) if pattern.search(ast.unparse(call)))


def _text(code: CodeType) -> str:
    definition = syntax_of(code)
    return ast.unparse(definition) if definition else ""
