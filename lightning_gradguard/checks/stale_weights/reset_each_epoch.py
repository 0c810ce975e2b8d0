"""The rule for weights that lose what they have learned whenever an epoch ends."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_gradguard.common import names
from lightning_gradguard.engine.rule import Rule, Verdict, unsaved
from lightning_gradguard.evidence.epochs import EpochChange
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.source.calls import calls_in

_RESETS = r"load_state_dict|\w*(reset|init)\w*|apply|copy_|\w*(normal|uniform|orthogonal)_"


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
    lost_before: set[str] = unsaved(set)

    def judge(self, change: EpochChange, model: Model) -> Iterator[Verdict]:
        parameters = change.parameters
        lost = change.restored | change.redrawn
        again = lost & parameters.mask(self.lost_before)
        self.lost_before = set(parameters.select(lost))
        # A temperature or a centre may well start afresh.
        layers = {names.parent(name) for name in parameters.select(again & parameters.matrices)}
        if layers:
            how = "put back to the same values" if change.restored[again].all() else "drawn anew"
            calls = [call for call in calls_in(model.classes[""], _RESETS) if ".on_" in call.function]
            yield self.warning(
                f"{{subjects}} {{is|are}} {how} between epochs, and {{loses|lose}} what {{it has|they have}} learned",
                [name for name in parameters.select(again) if names.parent(name) in layers],
                location=calls[0] if len(calls) == 1 else None,
                label="this probably does it",
                hint="initialise or load weights once, in `__init__` or `setup`, not in a hook of each epoch",
                cause="reset each epoch",
            )
