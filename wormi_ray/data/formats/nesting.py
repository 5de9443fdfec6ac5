"""Flattens nested values to steps: wrappers, collections of episodes, step lists and parallel lists."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from natsort import natsorted

from wormi_ray.data.formats.chats import is_message, is_transcript, parse_conversation
from wormi_ray.data.formats.column_mapping import OUTCOME_COLUMNS, ColumnMapping
from wormi_ray.data.formats.column_names import PARENT_PREFIX, normalize_name
from wormi_ray.data.formats.literals import parse_literal
from wormi_ray.utils.errors import BadInput

_STEP_LIST_KEYS = (
    *("steps", "trajectory", "traj", "history", "transcript", "text", "turns"),
    *("messages", "conversations", "conversation", "chosen", "rejected"),
)
_WRAPPER_KEYS = ("data", "rows", "records", "items", "results", "transitions", "train")
"""A list of steps under one of these may span episodes."""
_OBSERVATION_COLUMNS = ("observation", "next_observation", "frame")
_INDEX_KEY = re.compile(r"(step[_ ]?)?\d+")


@dataclass(slots=True)
class SourceStep:
    """One step of a source, before its fields are mapped to canonical columns."""

    location: str
    fields: dict[str, Any]
    """Keyed by the source's names, with dotted names for nested objects."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Fields of `ImportedStep` that the file's structure implies."""
    is_last: bool = False
    """Whether it is the last step of a nested list."""


@dataclass(frozen=True)
class Scope:
    """The context that steps inherit from the values that enclose them."""

    location: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    episode_name: str | None = None
    is_table: bool = False
    """Whether a list of steps in this scope may span episodes."""


def flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `fields`, and those of the objects inside under dotted names, all with `prefix`."""
    flat = {}
    for name, value in fields.items():
        flat[f"{prefix}{name}"] = value
        if isinstance(value, dict):
            flat |= flatten_fields(value, f"{prefix}{name}.")
    return flat


class StepFinder:
    """Finds steps by the names that `columns` knows.

    With `allows_batches`, an `observation` and an `action` in lists of one are a step, and not an episode.
    """

    def __init__(self, columns: ColumnMapping, allows_batches: bool = True) -> None:
        self._columns = columns
        self._allows_batches = allows_batches
        self._steps_key = normalize_name(columns.overrides.get("steps", ""))

    def find_steps(self, value: Any, scope: Scope) -> Iterator[SourceStep]:
        """Yield the steps in `value`: a step, an episode, or any collection of them."""
        if self._is_plain_step(value):
            yield SourceStep(scope.location, flatten_fields(value))
            return
        value = self._decode_lists(value)
        if is_transcript(value) or (isinstance(value, list) and self._is_conversation(value)):
            yield from self._read_conversation(value, scope)
        elif isinstance(value, list) and any(
            is_transcript(element) or self._contains_steps(element) for element in value
        ):
            for index, element in enumerate(value):
                name = scope.episode_name and f"{scope.episode_name}/{index}"
                yield from self.find_steps(element, self._enter_scope(scope, f"[{index}]", name))
        elif isinstance(value, list):
            steps = [(f"{scope.location}[{index}]", step) for index, step in enumerate(value)]
            yield from self._build_episode(steps, scope)
        elif not isinstance(value, dict):
            raise BadInput(f"{scope.location} is not one JSON object")
        elif self._has_parallel_lists(value):
            yield from self._read_parallel_lists(flatten_fields(value), scope)
        elif keys := self._find_step_keys(value):
            yield from self._read_children(value, keys, scope)
        else:
            yield SourceStep(scope.location, flatten_fields(value))

    def _find_columns(self, fields: Mapping[str, Any], *columns: str) -> list[str]:
        candidates = self._columns.find_candidates(tuple(fields))
        return [name for column in columns for name in candidates.get(column, ())]

    def _is_plain_step(self, value: Any) -> bool:
        """Return whether `value` has one command and an observation: the common case, tested first."""
        if not isinstance(value, dict) or self._steps_key:
            return False
        candidates = self._columns.find_candidates(tuple(value))
        action = "observation" in candidates and "action" in candidates and value[candidates["action"][0]]
        return isinstance(action, str) and parse_literal(action) is action

    def _is_step(self, value: Any) -> bool:
        return isinstance(value, dict) and self._columns.has_action(flatten_fields(value))

    def _is_conversation(self, values: Sequence[Any]) -> bool:
        return any(map(is_message, values)) and not all(map(self._is_step, values))

    def _decode_lists(self, value: Any) -> Any:
        """Return `value` with its encoded lists, as text or as objects keyed by index, decoded."""
        if not (isinstance(value, dict) and value):
            return value
        if value.keys() - {"index"} == {"columns", "data"} and _are_lists(value["data"], [value["columns"]]):
            return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in value["data"]]
        if _is_indexed(value) and all(
            self._is_step(cell) and not self._contains_steps(cell) for cell in value.values()
        ):
            return _list_by_index(value)
        names = self._find_columns(value, "action")[:1] + self._find_columns(value, *_OBSERVATION_COLUMNS)[:1]
        if len(names) == 2 and all(_is_indexed(value[name]) for name in names):
            return {name: _list_by_index(cell) if _is_indexed(cell) else cell for name, cell in value.items()}
        if len(names) == 2 and all(isinstance(parse_literal(value[name]), list) for name in names):
            return {name: parse_literal(cell) for name, cell in value.items()}
        return value

    def _contains_steps(self, value: Any) -> bool:
        """Return whether `value` contains a sequence of steps. A single step does not."""
        value = self._decode_lists(value)
        if isinstance(value, list):
            tests = (is_message, self._is_step, self._contains_steps)
            return any(test(element) for element in value for test in tests)
        return isinstance(value, dict) and (
            self._has_parallel_lists(value) or bool(self._find_step_keys(value))
        )

    def _has_parallel_lists(self, fields: Mapping[str, Any]) -> bool:
        actions = [name for name in self._find_columns(fields, "action") if isinstance(fields[name], list)]
        if not actions:
            return False
        flat = flatten_fields({name: cell for name, cell in fields.items() if not isinstance(cell, dict)})
        for name in self._find_columns(fields, *_OBSERVATION_COLUMNS):
            if isinstance(fields[name], dict):
                flat |= flatten_fields(fields[name], f"{name}.")
        observations = [flat[name] for name in self._find_columns(flat, *_OBSERVATION_COLUMNS)]
        lengths = [len(cell) for cell in observations if isinstance(cell, list)]
        is_batch_of_one = lengths[:1] == [1] == [len(fields[actions[0]])] and not actions[0].endswith("s")
        return bool(lengths) and not (is_batch_of_one and self._allows_batches)

    def _find_step_keys(self, fields: Mapping[str, Any]) -> list[str]:
        """Return the keys of `fields` that hold steps. A step has none, whatever history it carries."""
        if selected := [key for key in fields if self._steps_key and normalize_name(key) == self._steps_key]:
            return selected
        if self._find_columns(fields, "action") and self._find_columns(fields, *_OBSERVATION_COLUMNS):
            return []
        known_keys = [
            key
            for key, cell in fields.items()
            if normalize_name(key) in _STEP_LIST_KEYS
            and (self._contains_steps(parse_literal(cell)) or is_transcript(cell))
        ]
        return known_keys or [key for key, cell in fields.items() if self._contains_steps(cell)]

    def _enter_scope(self, scope: Scope, path: str, episode_name: str | None) -> Scope:
        """Return the scope of one member of a collection, which does not share the collection's outcome."""
        excluded = self._find_columns(scope.fields, "episode", *OUTCOME_COLUMNS)
        fields = {name: cell for name, cell in scope.fields.items() if name not in excluded}
        return Scope(scope.location + path, fields, episode_name)

    def _read_children(self, value: Mapping[str, Any], keys: list[str], scope: Scope) -> Iterator[SourceStep]:
        if len(keys) > 1 and normalize_name(keys[0]) in _STEP_LIST_KEYS:
            raise BadInput(f"{scope.location} has {' and '.join(keys)}: choose one with --column steps=NAME")
        step_keys = set(keys)
        other_fields = {key: cell for key, cell in value.items() if key not in step_keys}
        scope = replace(scope, fields={**scope.fields, **flatten_fields(other_fields, PARENT_PREFIX)})
        for key in keys:
            if len(keys) > 1:
                inner_scope = self._enter_scope(
                    scope, f", {key}", "/".join(filter(None, [scope.episode_name, key]))
                )
            elif scope.is_table and key in _WRAPPER_KEYS:
                inner_scope = replace(self._enter_scope(scope, f", {key}", scope.episode_name), is_table=True)
            else:
                inner_scope = replace(scope, location=f"{scope.location}, {key}", is_table=False)
            yield from self.find_steps(parse_literal(value[key]), inner_scope)

    def _read_parallel_lists(self, fields: Mapping[str, Any], scope: Scope) -> Iterator[SourceStep]:
        action = self._find_columns(fields, "action")[0]
        step_count = len(fields[action]) if isinstance(fields[action], list) else 0
        counters = [name for name in self._find_columns(fields, "step") if isinstance(fields[name], int)]
        if counters and not action.endswith("s"):
            raise BadInput(
                f"{scope.location} has one {counters[0]} and {step_count} actions, as a batch of "
                "environments does: expected a row for each environment"
            )
        lists = {name: cell for name, cell in fields.items() if isinstance(cell, list)}
        for name in self._find_columns(lists, *_OBSERVATION_COLUMNS, "reward", "terminated", "truncated"):
            if len(lists[name]) - step_count not in (0, 1):
                raise BadInput(
                    f"{scope.location} has {step_count} actions and {len(lists[name])} of {name}: "
                    f"expected {step_count} or {step_count + 1}"
                )
        lists = {name: cell for name, cell in lists.items() if len(cell) - step_count in (0, 1)}
        observation_counts = [len(lists[name]) for name in self._find_columns(lists, *_OBSERVATION_COLUMNS)]
        row_count = max([step_count, *observation_counts])
        # Beside one observation for each action, the first element of a longer list is that of the reset.
        lists = {name: cell[max(len(cell) - row_count, 0) :] for name, cell in lists.items()}
        steps = [
            (
                f"{scope.location}, step {index}",
                {name: cell[index] for name, cell in lists.items() if index < len(cell)},
            )
            for index in range(row_count)
        ]
        other_fields = {PARENT_PREFIX + name: cell for name, cell in fields.items() if name not in lists}
        return self._build_episode(steps, replace(scope, fields={**scope.fields, **other_fields}))

    def _read_conversation(self, source: Any, scope: Scope) -> Iterator[SourceStep]:
        conversation = parse_conversation(source, scope.location)
        for location in conversation.skipped_locations[:1]:
            message = f"Not read: few-shot examples and turns without a command, such as {location}"
            self._columns.log_once(message, key="skipped turns")
        prompt = (
            {f"{PARENT_PREFIX}system_prompt": conversation.system_prompt}
            if conversation.system_prompt
            else {}
        )
        scope = replace(scope, fields={**scope.fields, **prompt}, is_table=False)
        return self._build_episode(conversation.steps, scope)

    def _build_episode(self, steps: Sequence[tuple[str, Any]], scope: Scope) -> Iterator[SourceStep]:
        for index, (location, step) in enumerate(steps):
            if not isinstance(step, dict):
                raise BadInput(f"{location} is {step!r:.60}: expected an object with observation and action")
            implied = {"begins": index == 0, "is_nested": not scope.is_table, "episode": scope.episode_name}
            yield SourceStep(
                location, {**scope.fields, **flatten_fields(step)}, implied, index == len(steps) - 1
            )


def _are_lists(*collections: Any) -> bool:
    return all(isinstance(rows, list) and all(isinstance(row, list) for row in rows) for rows in collections)


def _is_indexed(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(_INDEX_KEY.fullmatch(str(key)) for key in value)


def _list_by_index(value: Mapping[str, Any]) -> list[Any]:
    return [value[key] for key in natsorted(value)]
