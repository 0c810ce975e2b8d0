"""Every field model, as a function that trains it with the callbacks given. It does not import GradGuard."""

from collections.abc import Callable
from functools import partial
from typing import Any

import architectures
import libraries
import second_round
from torch import nn

MODELS: dict[str, Callable[[list[Any]], nn.Module]] = {
    **libraries.MODELS,
    **{name: partial(architectures.train, name) for name in architectures.ARCHITECTURES},
    **second_round.MODELS,
}
