"""Extracts steps from a conversation: chat messages, ShareGPT turns, or a ReAct transcript."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wormi_ray.utils.errors import BadInput

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "observation", "environment", "env"), "user"),
    **dict.fromkeys(("assistant", "gpt", "agent", "model", "ai", "bot"), "assistant"),
}
_LABEL_END = r"(?: ?\d+)?\**[ \t]*:\**"
_OBSERVATION = re.compile(rf"^[ \t*#]*obs(?:ervation)?{_LABEL_END}\s*", re.IGNORECASE | re.MULTILINE)
_AGENT_LINE = re.compile(
    rf"^(?=[ \t*#>]*(?:thought|think|act|action){_LABEL_END})", re.IGNORECASE | re.MULTILINE
)
_THOUGHT = re.compile(
    rf"[\s*#>]*(?:act(?:ion)?{_LABEL_END}\s*)?(?:(?:thought|think){_LABEL_END}|<think>|think\[)",
    re.IGNORECASE,
)
_FENCED = r"```(?:\w*\n)?((?s:.*?))```"
_MULTILINE_JSON = r"([{\[][ \t]*\n(?s:.*?)\n[}\]])"  # up to the bracket that is not indented
_ARGUMENT = rf"\s*Action Input:\s*(?:{_FENCED}|{_MULTILINE_JSON}|(.*))|\s*{_FENCED}"
_COMMAND = rf"\s*(?:{_FENCED}|{_MULTILINE_JSON}|(.*))(?:{_ARGUMENT})?"
_ACTION_PATTERNS = (
    re.compile(r"<action>(?P<block>.*?)</action>", re.IGNORECASE | re.DOTALL),
    re.compile(rf"^[ \t*#>]*act(?:ion)?{_LABEL_END}{_COMMAND}", re.IGNORECASE | re.MULTILINE),
    re.compile(rf"\b(?:Action|ACTION){_LABEL_END}{_COMMAND}"),
)
_ACKNOWLEDGEMENT = re.compile(r"(ok|okay|sure|understood|got it|ready)\b", re.IGNORECASE)
_MAX_UNLABELED_WORDS = 16


@dataclass
class Turn:
    """One message of a conversation."""

    role: str
    """system, user or assistant."""
    text: str
    location: str
    fields: dict[str, Any] = field(default_factory=dict)
    """The message's other fields, such as `loss` or `reward`."""


@dataclass
class Conversation:
    """The steps that a conversation contains, and the turns that are not steps."""

    steps: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Each step's location and fields."""
    system_prompt: str = ""
    """The system turns, and the instructions that the agent only acknowledged."""
    skipped_locations: list[str] = field(default_factory=list)
    """The agent's turns that have no command, or belong to a few-shot example."""


def is_message(value: Any) -> bool:
    """Return whether `value` is an object with a role and content."""
    return isinstance(value, dict) and all(
        any(key in value for key in keys) for keys in (_ROLE_KEYS, _CONTENT_KEYS)
    )


def is_transcript(value: Any) -> bool:
    """Return whether `value` is a string with `Action:` and `Observation:` lines."""
    return isinstance(value, str) and bool(_OBSERVATION.search(value) and _ACTION_PATTERNS[1].search(value))


def parse_conversation(source: Sequence[Any] | str, location: str) -> Conversation:
    """Pair the commands in `source`, messages or a transcript, with the observations around them."""
    turns = list(
        _split_transcript(source, location) if isinstance(source, str) else _read_turns(source, location)
    )
    conversation = Conversation(system_prompt="\n".join(turn.text for turn in turns if turn.role == "system"))
    turns = [turn for turn in turns if turn.role != "system"]
    has_labels = any(turn.role == "assistant" and _find_commands(turn.text) for turn in turns)
    example_end = _find_example_end(turns)
    observations: list[str] = []
    ignore_reply = False
    for index, turn in enumerate(turns):
        if turn.role == "user":
            if not ignore_reply:
                if conversation.skipped_locations and not conversation.steps:
                    observations = []  # the reply that ends a few-shot example
                observations.append(_remove_label(turn.text))
                if conversation.steps:
                    conversation.steps[-1][1].update(turn.fields, next_observation="\n".join(observations))
            continue
        is_closing = has_labels and index == len(turns) - 1
        command = _get_command(
            turn, allow_unlabeled=not is_closing and (not has_labels or bool(conversation.steps))
        )
        ignore_reply = False
        if not (command or conversation.steps or _THOUGHT.match(turn.text)):
            conversation.system_prompt = "\n".join([conversation.system_prompt, *observations]).strip()
            observations = []
        elif index < example_end:
            conversation.skipped_locations.append(turn.location)
            observations = []
        elif command:
            observation = "\n".join(observations) or (
                None if conversation.steps else conversation.system_prompt
            )
            cells = {"observation": observation or None, "action": command, "next_observation": None}
            conversation.steps.append((turn.location, turn.fields | cells))
            observations = []
        else:  # the environment did not move, so its reply is no observation
            conversation.skipped_locations.append(turn.location)
            ignore_reply = bool(observations)
    if not conversation.steps:
        raise BadInput(f"{location} has no command: expected an assistant turn with a line `Action: COMMAND`")
    for _, cells in conversation.steps:
        cells.pop("loss", None)
    return conversation


def _read_turns(messages: Sequence[Any], location: str) -> Iterator[Turn]:
    for index, message in enumerate(messages):
        own_location = f"{location}[{index}]"
        if isinstance(message, dict) and (message.get("tool_calls") or message.get("function_call")):
            raise BadInput(f"{own_location} is a tool call: expected text with a line `Action: COMMAND`")
        if not is_message(message):
            raise BadInput(f"{own_location} is {message!r:.60}: expected a message with role and content")
        name = str(_get_first(message, _ROLE_KEYS))
        if not (role := _ROLES.get(name.strip().lower())):
            raise BadInput(f"{own_location}: role is {name!r:.60}, expected one of {', '.join(_ROLES)}")
        text = _join_parts(_get_first(message, _CONTENT_KEYS), own_location).strip()
        if role == "assistant" and index == len(messages) - 1 and is_transcript(text):
            yield from _split_transcript(text, own_location, first_role="assistant")
        else:
            others = message.keys() - {*_ROLE_KEYS, *_CONTENT_KEYS}
            yield Turn(role, text, own_location, {key: message[key] for key in message if key in others})


def _get_first(message: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((message[key] for key in keys if message.get(key) is not None), "")


def _join_parts(content: Any, location: str) -> str:
    """Return the text of `content`: a string, or a list of parts. Reasoning parts are dropped."""
    if isinstance(content, list):
        return "\n".join(filter(None, (_join_parts(part, location) for part in content)))
    if isinstance(content, dict) and content.get("type") in ("thinking", "reasoning"):
        return ""
    text = content.get("text") if isinstance(content, dict) else content
    if not isinstance(text, str):
        raise BadInput(f"{location}: content is {content!r:.60}, expected text")
    return text


def _split_transcript(text: str, location: str, first_role: str = "user") -> Iterator[Turn]:
    """Yield the turns of a ReAct transcript. An observation ends at the next Thought or Action line."""
    for index, section in enumerate(_OBSERVATION.split(text)):
        is_agent_only = index == 0 and first_role == "assistant"
        parts = ["", section] if is_agent_only else _AGENT_LINE.split(section, maxsplit=1)
        for role, part in zip(("user", "assistant"), parts, strict=False):
            if part.strip():
                yield Turn(role, part.strip(), f"{location}, step {index}")


def _find_example_end(turns: Sequence[Turn]) -> int:
    """Return the number of turns up to the end of a few-shot example, which has `loss: false`, or 0."""
    end = 0
    for index, turn in enumerate(turns):
        if turn.role == "assistant" and turn.fields.get("loss") is not False:
            starts_task = end < index and not _OBSERVATION.match(turns[index - 1].text)
            return end if starts_task else 0
        if turn.role == "assistant":
            end = index + 1
    return 0


def _remove_label(text: str) -> str:
    label = _OBSERVATION.match(text)
    return text[label.end() :] if label else text


def _find_commands(text: str) -> list[str]:
    """Return the distinct commands that `text` labels as actions."""
    text = text.rpartition("</think>")[2]
    for pattern in _ACTION_PATTERNS:
        matches = (filter(None, match.groups()) for match in pattern.finditer(text))
        commands = (" ".join(part.strip().strip("`") for part in parts) for parts in matches)
        if distinct := list(dict.fromkeys(filter(None, commands))):
            return distinct
    return []


def _get_command(turn: Turn, allow_unlabeled: bool) -> str | None:
    """Return the command of `turn`. With `allow_unlabeled`, a short line that is no sentence is one."""
    commands = _find_commands(turn.text)
    if len(commands) > 1:
        raise BadInput(
            f"{turn.location} has {len(commands)} actions, {commands!r:.100}: expected one in a turn"
        )
    if commands and commands[0].endswith(("{", "[", "(", ",")):
        raise BadInput(
            f"{turn.location}: the action {commands[0]!r:.60} continues on later lines: "
            "expected one line, or a fenced block"
        )
    if commands:
        return None if _THOUGHT.match(commands[0]) else commands[0]
    text = turn.text.removeprefix(">").strip()
    is_prose = "\n" in text or text.endswith(tuple(".!?:")) or len(text.split()) > _MAX_UNLABELED_WORDS
    is_remark = _THOUGHT.match(text) or _ACKNOWLEDGEMENT.match(text)
    return text if allow_unlabeled and not (is_prose or is_remark) else None
