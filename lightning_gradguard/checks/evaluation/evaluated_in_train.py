"""The rules for an evaluation that runs with dropout or batch statistics on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from lightning_gradguard.checks.lines import Place, at
from lightning_gradguard.common.names import listing
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.evaluation_noise import Evaluated, HookCalls, Noise
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.signals import Undecided
from lightning_gradguard.source.modes import draws_samples, outside_model, scoring_frame, switches_to_train
from lightning_gradguard.source.syntax import text_at

_RESULTS = {
    "dropout": "the results are random, and worse than the model is",
    "batch statistics": "each result depends on its batch, and the running statistics take in the held-out data",
}
_ALWAYS_ON = re.compile(r"(train(ing)?=|, )True\)")


class NoisyValidation(Rule):
    """Validation or a test runs with dropout or batch statistics on.

    A batch that draws random numbers has the next one traced, once. Monte Carlo dropout is not reported: one input that
    is run several times, dropout layers that alone are switched on, and a written-out `training=True`.
    """

    code = "wrong-mode"
    needs = (Evaluated, Model)

    def judge(self, evaluated: Evaluated, model: Model) -> Iterator[Verdict]:
        if evaluated.untraced:
            yield Undecided("validation draws random numbers or uses batch statistics, and no batch of it was traced")
        noise = _unmeant(evaluated)
        if by_mode := [each for each in noise if each.in_train_mode]:
            switches = switches_to_train(model.all_classes)
            place: Place = (
                {"location": switches[0], "label": "this probably switches to train mode"} if switches else {}
            )
            if model.loop and not switches:
                place = at(outside_model(by_mode[0].stack), "this calls the model in train mode")
            yield self.warning(
                f"evaluation runs with {_effects(by_mode)} on",
                dict.fromkeys(each.module for each in by_mode if each.module),
                cause="train",
                notes=[
                    f"{listing(list(dict.fromkeys(each.module or 'self' for each in by_mode)))} ran in train mode",
                    *_results(by_mode),
                ],
                hint="leave the modes to Lightning here; an override of `train` must pass its `mode` on",
                **place or at(by_mode[0].stack, "this runs in train mode"),
            )
        for each in (each for each in noise if not each.in_train_mode):
            yield self.warning(
                f"evaluation runs with {each.effect} on{' in {subjects}' * bool(each.module)}",
                [each.module] * bool(each.module),
                cause="always",
                notes=_results([each]),
                hint="pass `training=self.training`, or a rate of 0 in eval mode; make a layer an attribute",
                outside_hint="set the library's rate of this dropout to 0, or tell its authors",
                **at(each.stack, "this does not follow the module's mode"),
            )


class NoisyHook(Rule):
    """A hook of the first three epochs calls the model in train mode, and scores the outputs.

    Calls whose outputs are only drawn or thrown away, as to estimate the statistics anew, are not reported.
    """

    code = "wrong-mode"
    needs = HookCalls

    def judge(self, calls: HookCalls) -> Iterator[Verdict]:
        noise = [each for each in _unmeant(calls) if scoring_frame(each.stack)]
        if noise and (frame := scoring_frame(noise[0].stack)):
            yield self.warning(
                f"a hand-written evaluation runs with {_effects(noise)} on",
                cause="hook",
                notes=[
                    f"{listing(list(dict.fromkeys(each.module for each in noise)))} ran in train mode",
                    *_results(noise),
                ],
                hint="call `eval()` before it and `train()` after it, or move it to `validation_step`",
                **at(noise[0].stack[noise[0].stack.index(frame) :], "this calls the model in train mode"),
            )


def _unmeant(evaluated: Evaluated) -> list[Noise]:
    def is_meant(noise: Noise) -> bool:
        written_out = bool(noise.stack) and not noise.in_train_mode and _ALWAYS_ON.search(text_at(noise.stack[0]))
        sampled = noise.effect == "dropout" and (evaluated.repeated or written_out)
        return bool(sampled) or noise.singled_out or draws_samples(noise.stack)

    return [each for each in evaluated.noise if not is_meant(each)]


def _effects(noise: Sequence[Noise]) -> str:
    return " and ".join(dict.fromkeys(each.effect for each in noise))


def _results(noise: Sequence[Noise]) -> list[str]:
    return list(dict.fromkeys(_RESULTS[each.effect] for each in noise))
