"""Models of libraries that the rules had not met, each with its own loss, optimizer, schedule and validation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from . import graphs, images, recommendation, reinforcement, science, speech, state_space
from .recipe import train

MODELS: dict[str, Callable[[list[Any]], nn.Module]] = {
    name: partial(train, make)
    for domain in (speech, reinforcement, recommendation, state_space, science, graphs, images)
    for name, make in domain.RECIPES.items()
}
