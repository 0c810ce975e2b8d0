"""The rules for weights that a checkpoint or a resume loses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lightning_gradguard.common.names import listing
from lightning_gradguard.engine.rule import Rule, Verdict
from lightning_gradguard.evidence.checkpoints import Restored, Saved
from lightning_gradguard.evidence.model import Model
from lightning_gradguard.findings import Location
from lightning_gradguard.signals import Undecided
from lightning_gradguard.source.calls import statements_in
from lightning_gradguard.source.search import definition_of

_SAVING = "on_save_checkpoint|state_dict"
_LOADING = "on_load_checkpoint|load_state_dict"
_STARTING = "on_(fit|train)_start|configure_optimizers|on_train_epoch_start"
_EDITS = r"\bdel |\.pop\(| for .* in |\['state_dict'\] = "
_INITIALISES = (
    r"reset_param|init\.|init\w*\(|load_state_dict|\.apply\(|\.(normal|uniform|copy|zero|fill)_\(|^self\.\w+ = nn"
)


class NotSaved(Rule):
    """A checkpoint lacks parameters or buffers that training has changed.

    They are looked for by memory, name and value, after all hooks have run. Unchanged weights may be left out. A hook
    that writes a file of its own, or stores the weights in another form, is not judged.

    - **Usual causes:** a hook that keeps only what was trainable at the start; running statistics in a frozen part.
    - **Fix:** choose what to keep when saving, and keep buffers too.
    - **Ignore it** for parts that serve only in training, if you never resume.

    ```python
    class Broken(Base):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("last.ckpt")

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["head.weight"]  # blamed


    class Repaired(Broken):
        def on_save_checkpoint(self, checkpoint):
            pass
    ```
    """

    code = "lost-weights"
    needs = (Saved, Model)

    def judge(self, saved: Saved, model: Model) -> Iterator[Verdict]:
        if saved.absent and _line(model, _SAVING, r"\bsave\w*\(|\.dump\("):
            yield Undecided(f"the checkpoint lacks {listing(saved.absent)}, and a hook may save that elsewhere")
        elif saved.absent:
            yield self.warning(
                "training has changed {subjects}, and the checkpoint lacks {it|them}",
                saved.absent,
                cause="saving",
                notes=["a model that is loaded from it has other values there"],
                hint="keep all that changes: parameters that are unfrozen later, and running statistics",
                location=_line(model, _SAVING, _EDITS)
                or definition_of(saved.absent[0], model.classes, unregistered=True),
                label="this probably leaves them out",
            )


class NotRestored(Rule):
    """Or, at the first batch after a resume, parameters that an optimizer holds have values that are not in it."""

    code = "lost-weights"
    needs = (Restored, Model)

    def judge(self, restored: Restored, model: Model) -> Iterator[Verdict]:
        if restored.different:
            yield self.warning(
                "{subjects} {does|do} not have the values of the checkpoint that the run resumed from",
                restored.different,
                cause="overwritten",
                notes=["the checkpoint has them under these names; they were not loaded, or were overwritten since"],
                hint="initialise in `__init__` or `setup`: later hooks run after the checkpoint is loaded",
                location=_line(model, _STARTING, _INITIALISES) or _line(model, _LOADING, _EDITS),
                label="this probably loses them",
            )
        if restored.absent and not _line(
            model, f"{_LOADING}|{_STARTING}", r"\bload(_adapter|_file)?\(|from_pretrained"
        ):
            yield self.warning(
                "the resume has not restored {subjects}",
                restored.absent,
                cause="skipped",
                notes=[
                    "what was loaded has nothing under these names, so they start afresh, with the old optimizer state"
                ],
                hint="look for names that have changed, or that a hook drops; `strict_loading = False` hides both",
                location=_line(model, _LOADING, _EDITS) or _line(model, ".*", r"strict_loading = "),
                label="this probably lets them go missing",
            )


def _line(model: Model, methods: str, pattern: str) -> Location | None:
    found = (each for kind in model.all_classes for each in statements_in(kind, re.compile(pattern)))
    return next((each for each in found if re.search(rf"(^|\.)({methods})(\.|$)", each.function)), None)
