"""The rule for a loss that does not move."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import field
from statistics import median

import numpy as np

from lightning_gradguard.checks.constant_loss.history import FLAT_AFTER, LossHistory
from lightning_gradguard.checks.lines import Lines, at
from lightning_gradguard.checks.rates import compete, crawls, too_few_updates, warming_up
from lightning_gradguard.engine.rule import Rule, Verdict, setting, unsaved
from lightning_gradguard.evidence.losses import Losses
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.evidence.optimizers import Optimizers
from lightning_gradguard.evidence.parameters import Parameters
from lightning_gradguard.evidence.traces import Suspicion, Traces
from lightning_gradguard.evidence.updates import Updates
from lightning_gradguard.signals import Symptom, TooEarly, Unchanged, Undecided
from lightning_gradguard.source.search import definition_of
from lightning_gradguard.tracing.chance import Standing, standing
from lightning_gradguard.tracing.record import Trace

_FEWEST_REPEATS = 5
_SELDOM = 5
_CREEPING, _GENTLE = 1e-5, 1e-3
_REMEMBERED_UPDATES = 5
_TRACED_BATCHES = 3
_NEW_LEVEL = 0.15
_STEPS_BETWEEN_TRACES = 100
_COMPETING = "the loss does not fall, as is normal when optimizers compete"
_SIGNED = "the loss does not fall and changes sign, as a policy's does"
NEED_NOT_FALL = (_COMPETING, _SIGNED)
"""The reasons for no verdict that a longer run would not remove."""


class StuckLoss(Rule):
    """The loss has the same value on 50 batches in a row, or is flat within its noise for 120 steps.

    Sixty steps do if each accumulates eight batches or more. Flatness alone is `info`, and the check passes only if the
    loss beats a constant guess. It is a warning with a second sign: the loss sits at chance (the logarithm of the class
    count, the targets' variance, the margin), the outputs barely depend on the input, or the weights barely move. If
    another finding explains it, it is a note there. Otherwise it says what the model does, and what was looked for.

    - **Usual causes:** labels that do not belong to the inputs; layers without an activation between them; embeddings
      that collapse to a point.
    - **Fix:** follow the second sign, and try to overfit a single batch.
    - **Ignore it** if the task is known to start with a long plateau. A warm-up, competing optimizers, a loss that
      changes sign and the first 60 updates of your own accumulation are not judged, and the summary says so.

    ```python
    class Broken(Base):
        def loss(self, x, y):
            return F.cross_entropy(self(x[torch.randperm(len(x))]), y)  # blamed


    class Repaired(Base):
        def loss(self, x, y):
            order = torch.randperm(len(x))
            return F.cross_entropy(self(x[order]), y[order])
    ```
    """

    code = "constant-loss"
    needs = (Losses, Optimizers, Traces, Model, Updates | None)
    patience: int = setting(50)
    history: LossHistory = field(default_factory=LossHistory)
    update_ratios: list[float] = unsaved(list)
    # The level and step at which the loss came to rest, and how it compares with chance there.
    rest: tuple[float, int] | None = unsaved(lambda: None)
    known: Standing | None = unsaved(lambda: None)

    def judge(
        self, losses: Losses, optimizers: Optimizers, traces: Traces, model: Model, updates: Updates | None
    ) -> Iterator[Verdict]:
        history, losses = self.history, losses.monitored or losses
        history.extend(losses.steps.tolist(), losses.values.tolist())
        if not history.count or not len(losses.values):
            yield Unchanged() if history.count else Undecided(_nothing_seen(losses))
            return
        ratios = np.zeros(0) if updates is None else updates.ratios[updates.applied > 0]
        if len(ratios) and np.isfinite(ratios).all():
            self.update_ratios = [*self.update_ratios[1 - _REMEMBERED_UPDATES :], median(ratios.tolist())]
        if history.count >= self.patience and (reason := too_few_updates(optimizers, model)):
            if not history.keeps_progress(history.level, either_way=bool(losses.monitor)):
                yield Undecided(reason)
            return
        yield from self._compare_with_chance(losses, traces, optimizers)
        moving = updates is not None and bool(updates.moved.any()) and warming_up(optimizers)
        constant = None if moving else self._constant(losses)
        verdict = constant or self._flat(losses, optimizers, model)
        yield from filter(None, [verdict, self._too_early(losses, optimizers.step + 1)])
        if isinstance(verdict, Symptom) and verdict.severity == "info" and not (self.known or Standing()).better:
            yield Undecided(f"{_name(losses)} is flat, and was not seen to beat a constant guess")
        if verdict is None and history.has_risen and not losses.monitor:
            risen = f"the loss is not flat, but has risen to {history.level:.4g}"
            yield Undecided(reason if (reason := _reason_to_decline(optimizers, history)) in NEED_NOT_FALL else risen)
        learning = history.count < FLAT_AFTER or (history.learned and not self._at_chance)
        if history.repeats >= _FEWEST_REPEATS or not learning:
            yield Unchanged()

    @property
    def _at_chance(self) -> bool:
        """Whether a loss that has moved rests at chance all the same, as when only the targets' mean was learned."""
        known, history = self.known or Standing(), self.history
        unmoved = not history.keeps_progress(history.level, either_way=False)
        return bool(known.chance) and (known.close or unmoved) and not self._falling

    @property
    def _falling(self) -> bool:
        """Whether the loss goes down slowly. The outputs say how far that must stand out from the noise."""
        known = self.known or Standing()
        if known.follows_targets:
            return self.history.falls(share=0.001, errors=1)
        if known.chance and known.ignores_input and not known.at_margin:
            return self.history.falls(share=0.001, errors=2)
        # Outputs that differ at random lower the loss just by shrinking, with nothing learned.
        return self.history.falls(share=0.003, errors=4)

    def _compare_with_chance(self, losses: Losses, traces: Traces, optimizers: Optimizers) -> Iterator[Suspicion]:
        history, step = self.history, optimizers.step
        repeating = history.repeats >= max(_FEWEST_REPEATS, self.patience // 2)
        level = history.repeated if repeating else history.level
        if self.rest is not None and self.known is not None:
            change = (level - self.rest[0]) / abs(self.rest[0])
            risen = change > _NEW_LEVEL and step - self.rest[1] > _STEPS_BETWEEN_TRACES
            # A loss that is known to beat chance still does when it falls further.
            if risen or (change < -_NEW_LEVEL and self.known.chance):
                self.rest = self.known = None
        resting = repeating or (history.at_rest and not _reason_to_decline(optimizers, history))
        if self.rest is None and resting and level and not losses.monitor:
            # A first drop within the noise is no progress either: the loss is about to be called flat.
            unmoved = not history.keeps_progress(level, either_way=False) or (history.stalled and not history.learned)
            suspect = losses.beats_chance is False or (unmoved and (repeating or losses.beats_chance is None))
            self.rest, self.known = (
                ((level, step), None) if suspect else (None, Standing(better=bool(losses.beats_chance)))
            )
        if self.rest is None or self.known is not None:
            return
        # One batch is enough to show that a loss which has fallen far beats chance.
        batches = 1 if self.rest[0] < history.first[0] / 2 else _TRACED_BATCHES
        taken: list[Trace] = []
        for count in filter(None, (batches, _TRACED_BATCHES - batches)):
            yield (suspicion := Suspicion(self.rest, deep=True, batches=count))
            if suspicion not in traces.answers:
                return
            taken += traces.answers[suspicion]
            known = standing(taken, level)
            if not (known.chance or known.close):
                break
        self.known = known

    def _constant(self, losses: Losses) -> Symptom | None:
        history, value, known = self.history, self.history.repeated, self.known or Standing()
        lasted = losses.steps[-1] - history.repeats_since + 1
        # A value that is logged once an epoch repeats seldom, but over many steps.
        if history.repeats < self.patience and (history.repeats < _FEWEST_REPEATS or lasted < _SELDOM * self.patience):
            return None
        progressed = history.keeps_progress(value, either_way=bool(losses.monitor)) and not known.chance
        if history.repeats < history.total and (progressed or (value == 0 and not losses.monitor)):
            return None
        return self.warning(
            f"{_name(losses)} has been {value:.6g} on every batch since step {history.repeats_since}",
            notes=[known.chance] if known.chance else [],
            hint="check that it is computed from the model's outputs, and that those depend on the input",
            follows=("*",),
            **at(known.stack, "the loss is computed here"),
        )

    def _flat(self, losses: Losses, optimizers: Optimizers, model: Model) -> Symptom | Undecided | None:
        history = self.history
        if not history.stalled:
            return None
        is_loss = not losses.monitor or "loss" in losses.name.lower()
        known = self.known or Standing(chance=_uniform_guess(optimizers.parameters, history) if is_loss else "")
        if history.learned and not self._at_chance and not known.broadcast:
            return None
        if reason := _reason_to_decline(optimizers, history):
            return Undecided(reason)
        flat = f"{_name(losses)} has stayed near {history.level:.4g} for {history.recent_steps} steps"
        ratio = max(self.update_ratios, default=math.inf)
        creeping = ratio < _CREEPING and not known.better
        pace = f"barely move (by {ratio:.1g} of their size per step)" if ratio else "mostly do not move"
        signs = [f"the weights {pace}"] * creeping + [known.chance] * bool(known.chance)
        signs += ["the outputs barely depend on the input"] * known.ignores_input
        # A collapse also falls steadily, towards the margin.
        if self._falling and not (creeping or known.broadcast or known.at_margin):
            return None
        if not signs:
            usual = "it beats a constant guess, so this is normal for diffusion losses and when fine-tuning"
            hint = usual if known.better else "compare it with what a constant prediction would score"
            return self.info(flat, hint=hint, follows=("*",))
        signs += [f"the model predicts class {known.only_class} for every input"] * (known.only_class is not None)
        rates = optimizers.rates
        crawling = [optimizer for optimizer, rate in rates if crawls(optimizer, rate)]
        if creeping or crawling:
            place = Lines(model, optimizers).rate(next(iter(crawling or optimizers), None))
            signs += [f"the learning rate in effect is {max(rate.value for _, rate in rates):.3g}"] if rates else []
            hint = "check the learning rate; a step usually changes weights by 1e-4 to 1e-2 of their size"
            if crawling:
                hint = 'the warm-up advances once an epoch; return the scheduler with `"interval": "step"`'
        elif known.broadcast:
            place = at(known.stack, f"shapes {known.broadcast} compare every prediction with every target")
            hint = "give predictions and targets the same shape, with `squeeze` or `unsqueeze`"
        elif known.linear and (built := definition_of(known.linear, model.classes)):
            signs += ["its layers have no activation between them, so the model is linear"]
            place = {"location": built, "label": "this follows another layer directly"}
            hint = "put an activation such as `nn.ReLU()` between the layers"
        elif (
            known.chance and not known.at_margin and ratio < _GENTLE and all(each.name != "SGD" for each in optimizers)
        ):
            # Under SGD, small gradients would give such updates too.
            signs += [f"a step changes the weights by about {ratio:.0e} of their size, as in fine-tuning"]
            place = Lines(model, optimizers).rate(next(iter(optimizers), None))
            hint = "if the model is meant to be pretrained, check that its weights were loaded; if not, raise the rate"
        else:
            place = at(known.stack, "the loss is computed here")
            hint = (
                "try to overfit a single batch; if that works, check that inputs and targets belong together\n"
                "if it does not, check the model's activations and normalisation, and the rate"
            )
        return self.warning(f"{flat}, and {signs[0]}", notes=signs[1:], hint=hint, follows=("*",), **place)

    def _too_early(self, losses: Losses, steps: int) -> TooEarly | None:
        history = self.history
        if history.total < self.patience and steps < _SELDOM * self.patience:
            seldom = steps > 2 * history.total
            return TooEarly(steps, _SELDOM * self.patience) if seldom else TooEarly(history.total, self.patience)
        # Clear progress settles the question; otherwise flatness is still to be judged.
        settled = history.count >= FLAT_AFTER or history.keeps_progress(history.level, either_way=bool(losses.monitor))
        return None if settled else TooEarly(history.count, FLAT_AFTER)


def _name(losses: Losses) -> str:
    return f"`{losses.name}`" if losses.name else "the loss"


def _nothing_seen(losses: Losses) -> str:
    if losses.monitor == "name":
        return f"no finite value of `{losses.name}` was logged"
    return "the metric gave no single number" if losses.monitor else "no finite loss was returned or logged"


def _reason_to_decline(optimizers: Optimizers, history: LossHistory) -> str:
    if compete(optimizers):
        return _COMPETING
    if history.changes_sign:
        return _SIGNED
    return "the loss is flat, but the learning rate is still warming up" if warming_up(optimizers) else ""


def _uniform_guess(parameters: Parameters, history: LossHistory) -> str:
    """Without a trace, compare with a guess among as many classes as the last layer has outputs."""
    last = parameters.shapes[-1] if len(parameters) else ()
    classes = max(2, *last[:1]) if last else 2
    chance = math.log(classes)
    if abs(history.level - chance) > 0.02 * chance or history.uncertainty > 0.02 * chance:
        return ""
    return f"it sits at chance for {classes} classes (ln {classes} = {chance:.4g})"
