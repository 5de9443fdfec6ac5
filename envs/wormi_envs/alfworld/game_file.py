"""The `game.tw-pddl` format: JSON with a PDDL domain, a PDDL problem and a grammar."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import from_json

from wormi_envs.alfworld.observation_parser import TASK_PREFIX
from wormi_envs.alfworld.pddl_parser import extract_group, parse_problem
from wormi_envs.alfworld.state import Fact
from wormi_envs.alfworld.tasks import Task
from wormi_envs.validation import open_json

_MAX_TEMPLATE_LENGTH = 200


class _GameSchema(BaseModel):
    """The JSON schema of a game file."""

    pddl_domain: str
    grammar: str
    pddl_problem: str


@dataclass(frozen=True)
class TextTemplates:
    """The text templates that differ between games and between ALFWorld's releases."""

    task: str
    put_command: str
    put_feedback: str
    arrival: str
    help: str | None

    def __post_init__(self) -> None:
        if not self.task.startswith(TASK_PREFIX) or not self.instruction.strip():
            raise ValueError(f"its rule task must be {TASK_PREFIX!r} and an instruction")
        if "{o}" not in self.put_command or "{r}" not in self.put_command:
            raise ValueError("its action PutObject must name {o} and {r}")
        # The fast engine passes these templates to str.format.
        for template, fields in (
            (self.put_command, "o|r"),
            (self.put_feedback, "o|r"),
            (self.arrival, "r|lend"),
        ):
            if len(template) > _MAX_TEMPLATE_LENGTH or not re.fullmatch(
                rf"(?:[^{{}}]|\{{(?:{fields})\}})*", template
            ):
                raise ValueError(
                    f"its grammar has a template with over {_MAX_TEMPLATE_LENGTH} characters or "
                    f"unknown fields (expected {fields}): {template!r}"
                )

    @classmethod
    def from_grammar(cls, grammar: str) -> TextTemplates:
        def parse_rule(name: str) -> str:
            quoted = extract_group(
                rf'"{re.escape(name)}": \[\s*\{{\s*"rhs": (".*")', grammar, f"the rule {name}"
            )
            try:
                return from_json(quoted.encode()).lstrip().replace(".name}", "}")
            except ValueError as error:
                raise ValueError(f"its rule {name} is not one JSON string") from error

        if grammar.count('"""') % 2 or not grammar.rstrip().endswith(("}", ";")):
            raise ValueError("its grammar is truncated")
        return cls(
            task=parse_rule("task"),
            put_command=extract_group(
                r'action PutObject \{\s*template :: "(.*)"', grammar, "the action PutObject"
            ),
            put_feedback=parse_rule("PutObject.feedback"),
            arrival=parse_rule("GotoLocation.feedback").partition("#")[0],
            help=parse_rule("help.feedback") if "action help" in grammar else None,
        )

    @property
    def instruction(self) -> str:
        return self.task.removeprefix(TASK_PREFIX)


@dataclass(frozen=True)
class GameFile:
    """A parsed game."""

    task_id: str
    path: Path | None  # None for a generated game.
    source: dict[str, str]  # The input of the reference engine.
    task: Task
    templates: TextTemplates
    facts: list[Fact]  # Arguments are display names, such as `mug 1`.
    rank: dict[str, int]  # The index of each display name in listings.

    @classmethod
    def read(cls, path: Path, task_id: str) -> GameFile:
        """Read and validate the game at `path`."""
        with open_json(path, _GameSchema, "an ALFWorld game") as source:
            return cls.parse(source.model_dump(), task_id, path)

    @classmethod
    def parse(cls, source: dict[str, str], task_id: str, path: Path | None = None) -> GameFile:
        """Parse and validate `source`, the JSON content of a game file."""
        task, facts, rank = parse_problem(source["pddl_problem"], source["pddl_domain"])
        templates = TextTemplates.from_grammar(source["grammar"])
        if Task.from_instruction(templates.instruction) not in (None, task):
            raise ValueError(f"its goal is not that of its instruction, {templates.instruction!r}")
        return cls(task_id, path, source, task, templates, facts, rank)
