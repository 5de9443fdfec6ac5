"""The interface for calling world models, which run in this process or in Ray actors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

ModelLoaders = Mapping[str, Callable[[], Any]]


class ModelExecutor(Protocol):
    """Runs functions on named world models."""

    def call_models[Result](self, calls: Sequence[tuple[str, Callable[[Any], Result]]]) -> list[Result]:
        """Return `function(world_model)` for each pair of a world model's name and a function in `calls`."""
        ...


class LocalExecutor:
    """A `ModelExecutor` that loads all world models in this process."""

    def __init__(self, loaders: ModelLoaders) -> None:
        self.models = {name: load() for name, load in loaders.items()}

    def call_models[Result](self, calls: Sequence[tuple[str, Callable[[Any], Result]]]) -> list[Result]:
        return [function(self.models[name]) for name, function in calls]
