"""Maps the columns of an imported source to the canonical column names."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from natsort import natsorted

from wormi_ray.data.formats.column_names import (
    ALIASES,
    FALLBACK_ALIASES,
    PARENT_PREFIX,
    RETURN_ALIASES,
    are_values_valid,
    get_leaf_name,
    normalize_name,
)
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

OUTCOME_COLUMNS = ("reward", "terminated", "truncated", "won")
"""If one of these is given for a whole episode, it is assigned to the last step."""
_EPISODE_COLUMNS = ("episode", "instruction", "task_id", "initial_observation", *OUTCOME_COLUMNS)
_COLUMN_BY_ALIAS = {
    alias: column for column, aliases in ALIASES.items() for alias in (column, *aliases.split())
}


class ColumnMapping:
    """Finds the source's name for each canonical column, from aliases and from `overrides`.

    `overrides` maps canonical names to source names. An action may be several comma-separated columns.
    An empty name leaves the column unread. `steps` names the field that holds an episode's steps.
    """

    def __init__(self, overrides: Mapping[str, str]) -> None:
        self.overrides = {normalize_name(column): name for column, name in overrides.items()}
        if unknown := self.overrides.keys() - {*ALIASES, "steps"}:
            raise BadInput(
                f"--column takes OURS=YOURS, and {min(unknown)} is none of {', '.join(ALIASES)}, steps"
            )
        self._mapped = {
            column: [
                normalize_name(name) for name in (value.split(",") if column == "action" else [value]) if name
            ]
            for column, value in self.overrides.items()
            if column != "steps"
        }
        self._unread = set[str]()
        self._messages = set[str]()
        self.find_candidates = lru_cache(1024)(self._find_candidates)

    def has_action(self, names: Iterable[str]) -> bool:
        """Return whether one of the source's `names` may be the action column."""
        return "action" in self.find_candidates(tuple(names))

    def match_columns(
        self, samples: Mapping[str, Any], location: str, has_frames: bool = False
    ) -> dict[str, list[str]]:
        """Return the source's names for each canonical column that it has.

        `samples` maps each of the source's names to a sample of its values, without nulls.
        """
        names = [name for name, values in samples.items() if has_frames or not _are_dicts(values)]
        matches = self._find_exact_matches(names)
        name_list = ", ".join(names)[:300]
        for column, keys in self._mapped.items():
            if len(matches.get(column, ())) < len(keys):
                raise BadInput(f"{location} has no column {self.overrides[column]}, only {name_list}")
        for column in sorted(ALIASES, key=lambda column: column != "frame"):
            is_beside_frames = column in ("observation", "next_observation") and (
                has_frames or "frame" in matches
            )
            if column not in matches and column not in self._mapped and not is_beside_frames:
                unused_samples = {
                    name: samples[name]
                    for name in names
                    if not any(name in matched for matched in matches.values())
                }
                matches |= _choose_fallback(column, unused_samples, matches)
        if "action" not in matches:
            raise BadInput(
                f"{location} has no column action, only {name_list}: name it, "
                "and any other, as in --column action=NAME --column observation=NAME. "
                "If those are values, add a header row"
            )
        for column, source_names in matches.items():
            has_parts = column == "action" and (
                column in self._mapped or re.fullmatch(r"action_?\d+", normalize_name(source_names[0]))
            )
            if len(source_names) > (len({*map(normalize_name, source_names)}) if has_parts else 1):
                raise BadInput(
                    f"{location} has {' and '.join(source_names)}: choose one with --column {column}=NAME"
                )
        description = ", ".join(
            column if source_names == [column] else f"{column} ({', '.join(source_names)})"
            for column, source_names in matches.items()
        )
        self.log_once(f"Read in {location}: {description}", key=description)
        used_prefixes = tuple(f"{name}." for source_names in matches.values() for name in source_names)
        self.log_unread((name for name in names if not f"{name}.".startswith(used_prefixes)), location)
        return matches

    def log_unread(self, names: Iterable[str], location: object) -> None:
        """Log those of the source's `names` that have not been reported as unread before."""
        if unread := set(names).difference(self._unread, [""]):
            log_message(f"Not read in {location}: {', '.join(sorted(unread))[:300]}")
            self._unread |= unread

    def log_once(self, message: str, key: str = "") -> None:
        """Log `message`, unless one with the same `key`, by default its text, has been logged."""
        if (key or message) not in self._messages:
            self._messages.add(key or message)
            log_message(message)

    def _find_exact_matches(self, names: Collection[str]) -> dict[str, list[str]]:
        matches = {
            column: [name for key in keys for name in _find_by_name(key, names)]
            for column, keys in self._mapped.items()
        }
        unmapped_names = [
            name for name in names if not any(name in source_names for source_names in matches.values())
        ]
        for name in unmapped_names:
            column = _COLUMN_BY_ALIAS.get(normalize_name(name))
            if column and column not in self._mapped and column not in ("won", "task_id"):
                matches.setdefault(column, []).append(name)
        parts = [name for name in unmapped_names if re.fullmatch(r"action_?\d+", normalize_name(name))]
        matches.setdefault("action", natsorted(parts, key=normalize_name))
        return {column: source_names for column, source_names in matches.items() if source_names}

    def _find_candidates(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Return the `names` that may be each canonical column, regardless of their values."""
        exact_matches = self._find_exact_matches(names)
        matches = {column: exact_matches.get(column) or _list_fallbacks(column, names) for column in ALIASES}
        return {
            column: source_names
            for column, source_names in matches.items()
            if source_names and (column in exact_matches or column not in self._mapped)
        }


def _are_dicts(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, dict) for value in values)


def _find_by_name(key: str, names: Collection[str]) -> list[str]:
    """Return the step's fields named `key`, or else the episode's."""
    return [name for name in names if normalize_name(name) == key] or [
        name for name in names if normalize_name(name) == PARENT_PREFIX + key
    ]


def _list_fallbacks(column: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that may be `column` by a fallback alias or as nested fields, best first."""
    aliases = [column, *ALIASES[column].split(), *FALLBACK_ALIASES.get(column, "").split()]
    ranks = {}
    for name in names:
        is_parent = name.startswith(PARENT_PREFIX)
        if is_parent and column not in _EPISODE_COLUMNS:
            continue
        # A step's info describes the state after its action, and has separate counters.
        if column != "won" and normalize_name(name).startswith(("info.", "infos.")):
            continue
        column_aliases = aliases + RETURN_ALIASES.split() if is_parent and column == "reward" else aliases
        if (leaf := get_leaf_name(name)) in column_aliases:
            # A step's `success` may only mean that its action was valid, so the episode's comes first.
            ranks[name] = (column == "won" and not is_parent, column_aliases.index(leaf), name.count("."))
    return sorted(ranks, key=ranks.__getitem__)


def _choose_fallback(
    column: str, samples: Mapping[str, Any], matches: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    """Return `column` with the best name in `samples` whose values fit it, or nothing."""
    names = [name for name in _list_fallbacks(column, samples) if are_values_valid(column, samples[name])]
    if column == "instruction":  # a system prompt that all episodes share states no task
        names = [name for name in names if "system_prompt" not in name or len(set(samples[name])) > 1]
    if column == "next_observation" and "state" not in matches.get("observation", ["state"])[0].lower():
        names = [name for name in names if "state" not in name.lower()]
    if names and column in ("observation", "action"):  # `match_columns` rejects a tie
        return {column: [name for name in names if get_leaf_name(name) == get_leaf_name(names[0])]}
    return {column: names[:1]} if names else {}
