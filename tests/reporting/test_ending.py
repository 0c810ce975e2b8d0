"""The summary and the report say how the run ended."""

import json
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
from kit import Classifier, ForgottenEncoder, fit
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_gradguard import GradGuard, GradGuardError, StaleWeights


def ending(model, *callbacks, raises=()):
    with pytest.raises(raises) if raises else nullcontext():
        fit(model, *callbacks, steps=12, logger=CSVLogger("logs", name="", version="run"))
    return stored()["ending"]


def stored():
    return json.loads(Path("logs/run/gradguard.json").read_text())


def raising(error):
    def hook(*_):
        raise error

    return hook


def test_there_is_none_until_the_run_has_finished():
    seen = []
    look = LambdaCallback(on_train_batch_end=lambda *_: seen.append(stored()["ending"]))
    assert (ending(Classifier(), GradGuard(), look), set(seen)) == ("finished", {None})


@pytest.mark.parametrize(("action", "raises"), [("stop", ()), ("raise", GradGuardError)])
def test_an_action_stops_it(action, raises, capsys):
    guard = GradGuard(action=action, stale_weights=StaleWeights(patience=3))
    assert ending(ForgottenEncoder(), guard, raises=raises) == "stopped"
    assert "; `action` stopped the run" in capsys.readouterr().err


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end", "on_train_end"])
def test_a_crash_replaces_the_report_of_an_earlier_fit(hook, capsys):
    fit(Classifier(), GradGuard(), steps=1, logger=CSVLogger("logs", name="", version="run"))
    crash = LambdaCallback(**{hook: raising(KeyError())})
    assert ending(Classifier(), GradGuard(), crash, raises=KeyError) == "crashed"
    printed = capsys.readouterr().err
    assert "; the run crashed" in printed
    assert "`KeyError`" in printed


@pytest.mark.parametrize("hook", [raising(KeyboardInterrupt()), lambda *_: signal.raise_signal(signal.SIGTERM)])
def test_a_signal_interrupts_it(hook, capsys):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    try:
        stop = LambdaCallback(on_train_batch_end=hook)
        assert ending(Classifier(), GradGuard(), stop, raises=SystemExit) == "interrupted"
    finally:  # Lightning leaves Ctrl-C ignored
        signal.signal(signal.SIGINT, before[0])
        signal.signal(signal.SIGTERM, before[1])
    assert "; the run was interrupted" in capsys.readouterr().err
