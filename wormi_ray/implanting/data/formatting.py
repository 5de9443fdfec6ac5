"""The text format in which models read an episode, and its tokenization.

    opening⏎  command⇥  observation⏎  command⇥  observation⏎ ...

Whitespace inside a segment is collapsed, so that no observation or command can contain a separator.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from wormi_envs import Transcript
from wormi_ray.lm.tokenizer import SegmentTokenizer
from wormi_ray.lm.vision import ObservationSegment
from wormi_ray.rollout.agent import DecisionRequest
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import ProgressGenerator

END_OF_COMMAND = "\t"
END_OF_OBSERVATION = "\n"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


class EpisodeFormatter:
    """An episode's text: `segments[2t]` is step t's observation, and `segments[2t + 1]` its command."""

    def __init__(self, transcript: type[Transcript], first_observation: str) -> None:
        self.transcript = transcript(first_observation)
        self.segments = [
            self._format_observation(_collapse_whitespace(self.transcript.opening), first_observation)
        ]
        self.instruction = transcript.instruction(first_observation) or self.transcript.opening

    @classmethod
    def from_history(
        cls, transcript: type[Transcript], observations: Sequence[str], actions: Sequence[str]
    ) -> Self:
        """Format `observations` and the `actions` between them."""
        formatter = cls(transcript, observations[0])
        for action, observation in zip(actions, observations[1:], strict=True):
            formatter.append_step(action, observation)
        return formatter

    def append_step(self, command: str, observation: str | None) -> None:
        """Append `command`, and the `observation` that followed it unless that is None."""
        self.segments.append(self.format_command(command))
        if observation is not None:
            text = _add_leading_space(self.transcript.record(command, observation))
            self.segments.append(self._format_observation(text, observation))

    def format_command(self, command: str) -> str:
        """Return the segment of `command`: its short form and the separator."""
        return _collapse_whitespace(self.transcript.shorten(command)) + END_OF_COMMAND

    def group_by_verb(self, commands: Iterable[str]) -> dict[str, list[str]]:
        """Return the arguments of each verb, among the `commands` whose entities the transcript shows."""
        arguments_by_verb: dict[str, list[str]] = {}
        segments = {self.format_command(command) for command in commands if self.transcript.shows(command)}
        for segment in sorted(segments):
            verb, _, argument = _collapse_whitespace(segment).partition(" ")
            arguments_by_verb.setdefault(verb, []).append(argument)
        return arguments_by_verb

    def _format_observation(self, text: str, observation: str) -> str:
        return ObservationSegment.from_text(text + END_OF_OBSERVATION, self.transcript.picture, observation)


def format_affordance_query(verb: str) -> str:
    """Return the segment that queries the feasible arguments of `verb`."""
    return f"?{verb}{END_OF_COMMAND}"


def format_affordance_answer(arguments: Iterable[str]) -> str:
    """Return the segment that lists the feasible `arguments` after an affordance query."""
    return (
        "".join(_add_leading_space(argument) + END_OF_COMMAND for argument in arguments) + END_OF_OBSERVATION
    )


def _add_leading_space(text: str) -> str:
    # After a space, a name has the same tokens here as in a command, which makes it easy to copy.
    return f" {_collapse_whitespace(text)}".rstrip()


def encode_transcript(
    transcript: type[Transcript],
    request: DecisionRequest,
    tokenizer: SegmentTokenizer,
    max_tokens: int | None,
    get_prompt: Callable[[str], Sequence[str]] = lambda instruction: (),
) -> ProgressGenerator[tuple[EpisodeFormatter, list[int]]]:
    """Return the formatted episode of `request` and its tokens, which begin with those of `get_prompt`.

    Yields the character count of each step. Raises BadInput at the first segment that exceeds `max_tokens`.
    """
    tokens = [tokenizer.start_token]

    def append_segments(segments: Iterable[str], step: int) -> None:
        for segment in segments:
            if not (is_too_long := bool(max_tokens and tokenizer.exceeds_token_limit(segment, max_tokens))):
                tokens.extend(tokenizer.encode(segment))
            if is_too_long or (max_tokens and len(tokens) > max_tokens):
                raise BadInput(
                    f"the transcript has more than {max_tokens} tokens by observation {step + 1} of "
                    f"{len(request.observations)}, but this agent reads at most {max_tokens}: use shorter "
                    "episodes, or give the environment a Transcript that shortens them"
                )

    formatter = EpisodeFormatter(transcript, request.observations[0])
    append_segments([*get_prompt(formatter.instruction), *formatter.segments], 0)
    yield len(request.observations[0])
    for step, action in enumerate(request.actions, start=1):
        formatter.append_step(action, request.observations[step])
        append_segments(formatter.segments[-2:], step)
        yield len(action) + len(request.observations[step])
    return formatter, tokens
