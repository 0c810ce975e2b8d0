"""The rule for weights that lose what they have learned whenever an epoch ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import field

from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.epochs import EpochChange
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.findings import Location
from lightning_gradguard.source.calls import calls_in

# A plain `reset` is a metric's.
_RESETS = r"load_state_dict|\w*reset_(param|weight|model|layer|head)\w*|\w*init\w*|apply|copy_|\w*(normal|uniform)_"
_HOOK = re.compile(r"\bon_\w*(epoch|batch|validation)")
_FUNCTION = re.compile(r"\b[A-Z]\w*\.apply\(")


class ResetEachEpoch(Rule):
    """Weights that are put back or drawn anew between two epochs, twice in a row, are a warning.

    ```python
    class Broken(Base):
        rows = 960

        def on_train_epoch_start(self):
            self.encoder[0].reset_parameters()  # blamed


    class Repaired(Broken):
        def on_train_epoch_start(self):
            if self.current_epoch == 0:
                self.encoder[0].reset_parameters()
    ```
    """

    code = "stale-weights"
    needs = (EpochChange, Model)
    lost_before: list[str] = field(default_factory=list)

    def judge(self, change: EpochChange, model: Model) -> Iterator[Verdict]:
        parameters = change.parameters
        lost = change.restored | change.redrawn
        again = lost & parameters.mask(self.lost_before)
        self.lost_before = list(parameters.select(lost))
        # A temperature or a centre may well start afresh.
        layers = {names.parent(name) for name in parameters.select(again & parameters.matrices)}
        if layers:
            how = "put back to the same values" if change.restored[again].all() else "drawn anew"
            yield self.warning(
                f"{{subjects}} {{is|are}} {how} between epochs, and {{loses|lose}} what {{it has|they have}} learned",
                [name for name in parameters.select(again) if names.parent(name) in layers],
                location=_resetting_call(model),
                label="this probably does it",
                hint="initialise or load weights once, in `__init__` or `setup`, not in a hook of each epoch",
                cause="reset each epoch",
            )


def _resetting_call(model: Model) -> Location | None:
    """The only one in a hook or, if those have none, in the step."""
    calls = [call for kind in (model.training, *model.callbacks) for call in calls_in(kind, _RESETS)]
    in_hooks = [call for call in calls if _HOOK.search(call.function)]
    found = in_hooks or [c for c in calls if c.function.endswith("training_step") and not _FUNCTION.search(c.source)]
    return found[0] if len(found) == 1 else None
