"""The rule for training that goes on in eval mode."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.modes import InEval, Modes
from lightning_gradguard.signals import Symptom
from lightning_gradguard.source.calls import overrides
from lightning_gradguard.source.locate import locate_function
from lightning_gradguard.source.modes import step_begins_in_train_mode, switches_to_eval

_AFTER_VALIDATION = "on_validation_model_train"
_CAME_SO = "it came so, as from `from_pretrained`, and Lightning leaves it: call `train()` before `fit`"
_WAS_LEFT = "call `train()` when the evaluation is over; Lightning does so only after its own validation"
_RESULTS = {
    "dropout": "dropout is off",
    "batch statistics": "batch normalisation neither uses nor updates the batch's statistics",
    "spectral norm": "the spectral norm is not estimated, so the weights are not bounded",
}


class LeftInEval(Rule):
    """A module with weights that learn is in eval mode during training, which switches off some of its layers.

    It is a warning if the mode was switched after `fit` began, by code that goes on to run the model. A switch that
    does nothing else, and a model that came in eval mode, are `info` where dropout is lost. Single layers in eval mode,
    such as frozen batch normalisations, are not reported, and neither are teachers.

    - **Usual causes:** a hook that calls `eval()` for a preview or a hand-written validation, and not `train()`.
    - **Fix:** call `train()` afterwards. Lightning restores the modes only around its own validation.
    - **Ignore it** if the model is meant to train without dropout, or with fixed statistics.

    ```python
    class Broken(Base):
        def __init__(self):
            super().__init__()
            self.encoder.append(nn.Dropout(0.1))

        def on_train_start(self):
            self.eval()  # blamed
            with torch.no_grad():
                self.preview = self(torch.ones(1, 8, device=self.device))


    class Repaired(Broken):
        def on_train_start(self):
            super().on_train_start()
            self.train()
    ```
    """

    code = "wrong-mode"
    needs = (Modes, Model)
    said: dict[InEval, Symptom | None] = unsaved(dict)

    def judge(self, modes: Modes, model: Model) -> Iterator[Verdict]:
        self.said = {
            each: self.said[each] if each in self.said else self._symptom(each, model) for each in modes.in_eval
        }
        yield from filter(None, self.said.values())

    def _symptom(self, part: InEval, model: Model) -> Symptom | None:
        if step_begins_in_train_mode(model.training, part.name):
            return None
        switches = switches_to_eval(model.all_classes) if part.was_training else []
        named = f".{part.name.rpartition('.')[2]}."
        switches = [each for each in switches if named in each[0].source] or switches
        location, runs_model = max(switches, key=lambda each: each[1], default=(None, False))
        if location is None and part.was_training and overrides(model.training, _AFTER_VALIDATION):
            location, runs_model = locate_function(getattr(model.training, _AFTER_VALIDATION)), True
        forgotten = runs_model or (part.was_training and location is None and "dropout" in part.effects)
        if not forgotten and part.effects == {"batch statistics"}:
            return None
        return self.symptom(
            "warning" if forgotten or "spectral norm" in part.effects else "info",
            f"{'{subjects} {trains|train}' if part.name else 'the model trains'} in eval mode",
            [part.name] * bool(part.name),
            cause="eval",
            notes=[text for effect, text in _RESULTS.items() if effect in part.effects],
            hint=_WAS_LEFT if part.was_training else _CAME_SO,
            location=location,
            label="this probably leaves it so",
        )
