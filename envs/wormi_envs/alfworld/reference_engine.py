"""The reference engine (`engine="stock"`): TextWorld's PDDL interpreter, with ALFWorld's display names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wormi_envs.alfworld.game_file import GameFile
from wormi_envs.alfworld.package_data import find_package_directory
from wormi_envs.alfworld.state import State
from wormi_envs.validation import format_error

# Each engine loads a copy of the planner's shared library that is never unloaded, so engines are pooled.
_idle_engines: list[Any] = []


def acquire_engine() -> Any:
    """Take an engine from the pool, or create one."""
    if _idle_engines:
        return _idle_engines.pop()
    find_package_directory()
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True, facts=True)))


def release_engine(engine: Any) -> None:
    """Return `engine` to the pool."""
    _idle_engines.append(engine)


class ReferenceGame:
    """One game on a TextWorld `engine`."""

    def __init__(self, game_file: GameFile, engine: Any) -> None:
        self.task_id = game_file.task_id
        self.task_type = game_file.task.type
        self._task = game_file.task
        self._engine = engine
        self._name = game_file.path or game_file.task_id
        with self._translate_errors("load"):
            engine.load(game_file.source)
            self._state = engine.reset()
        self.opening: str = self._state.feedback

    def step(self, command: str) -> str:
        # A grammar rule is parsed only when a command first uses it.
        with self._translate_errors("play"):
            self._state, _, _ = self._engine.step(command)
        return self._state.feedback

    def get_admissible_commands(self) -> list[str]:
        return list(self._state.admissible_commands)

    def check_subgoals(self) -> list[bool]:
        return State([fact.name, *fact.names] for fact in self._state.facts).check_subgoals(self._task)

    def is_won(self) -> bool:
        return bool(self._state.won)

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        original_argv = sys.argv
        try:
            sys.argv = list(original_argv)  # The planner's translator overwrites sys.argv.
            yield
        # The translator calls sys.exit on some errors.
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {format_error(error)}"
            raise ValueError(f"The stock engine can't {operation} {self._name}: {cause}") from error
        finally:
            sys.argv = original_argv
