"""The serialization of a text episode for a language model."""

import random
import re
from collections.abc import Mapping

from PIL.Image import Image


class Transcript:
    """The text of one episode, unmodified. An environment subclasses this to compress it.

    A subclass reads only observations and commands. It adds no hints, and uses the goal only to drop objects
    that the instruction doesn't name.
    """

    def __init__(self, first_observation: str) -> None:
        self.opening = first_observation

    def record(self, command: str, observation: str) -> str:
        """Advance by one `command`, and return the transcript text for its `observation`."""
        return observation

    def shorten(self, command: str) -> str:
        """Return the transcript text for `command` in the current state. Its first word is the verb."""
        return command

    def expand(self, written: str) -> str:
        """Return the command that `written` denotes in the current state: the inverse of `shorten`."""
        return written

    def shows(self, command: str) -> bool:
        """Return whether `command` names only entities that the transcript retains."""
        return True

    @staticmethod
    def things(observation: str) -> dict[str, str]:
        """Map each entity name in `observation` to its category, within which training may swap names."""
        return {}

    @staticmethod
    def analogy(instruction: str, things: Mapping[str, str], rng: random.Random) -> dict[str, str]:
        """Return phrase substitutions that turn an episode with these `things` into a synthetic task."""
        return {}

    @staticmethod
    def picture(observation: str) -> Image | None:
        """Render `observation` for a vision-language reasoner, or return None if that is unsupported."""
        return None

    @staticmethod
    def instruction(observation: str) -> str:
        """Return the instruction in `observation`, or "". Retrieval embeds its words separately."""
        return ""

    @staticmethod
    def objects(observation: str) -> list[str]:
        """Return the object-wise states in `observation`. Retrieval embeds them separately."""
        return [part.strip() for part in re.split(r"[.,;\n]", observation) if part.strip()]
