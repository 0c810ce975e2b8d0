"""Warnings about healthy models that are true, each with the reason that the model's source gives. Model-labelled."""

from fnmatch import fnmatch
from typing import NamedTuple

from lightning_gradguard import Finding


class Truth(NamedTuple):
    code: str
    subjects: str
    reason: str

    def concerns(self, finding: Finding) -> bool:
        return finding.code == self.code and any(fnmatch(subject, self.subjects) for subject in finding.subjects)


_TWO_INPUTS = "the weights of two variables pass a `LayerNorm(2)`, which keeps only which of them is larger"
_ONE_INPUT = "without future covariates one variable is left, and a softmax over it is always 1"
_ONE_OUTPUT = "with a point loss the decoder ends in a `LayerNorm(1)`, so that only the linear skip path can learn"
_NO_CONTEXT = "without static covariates the context is `torch.zeros`"
_PAST_THE_CLAMP = "PCEN clamps this parameter in its forward pass, so once a step takes it out of range it stays there"

EXPECTED: dict[str, list[Truth]] = {
    "pytorch-forecasting/tft": [
        Truth("zero-gradient", "encoder_variable_selection.flattened_grn.*", _TWO_INPUTS),
        Truth("zero-gradient", "static_context_variable_selection.*", _TWO_INPUTS),
    ],
    "darts/tft": [Truth("zero-gradient", "static_context_*.fc1.weight", _NO_CONTEXT)],
    "neuralforecast/tide": [
        Truth("zero-gradient", part, _ONE_OUTPUT)
        for part in ("dense_encoder.*", "dense_decoder.*", "temporal_decoder.*")
    ],
    "neuralforecast/tft": [
        Truth("zero-gradient", "temporal_encoder.future_vsn.joint_grn.*", _ONE_INPUT),
        Truth("zero-gradient", "*.lin_c.weight", _NO_CONTEXT),
    ],
    "asteroid-filterbanks/denoiser": [
        Truth("zero-gradient", part, _PAST_THE_CLAMP) for part in ("normalize.alpha", "normalize.ema.weights")
    ],
}


def is_expected(model: str, finding: Finding) -> bool:
    """An error never is, and a warning only if each of its subjects is accounted for."""
    globs = [truth.subjects for truth in EXPECTED.get(model, []) if truth.code == finding.code]
    covered = all(any(fnmatch(subject, glob) for glob in globs) for subject in finding.subjects or [""])
    return finding.severity == "warning" and covered
