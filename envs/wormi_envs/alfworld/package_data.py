"""Data files of the `alfworld` package, read without importing it, which creates a directory in `$HOME`."""

import importlib.util
import runpy
from dataclasses import dataclass
from functools import cache
from pathlib import Path


def find_package_directory() -> Path:
    """Return the directory of the installed `alfworld` package, or raise ModuleNotFoundError."""
    spec = importlib.util.find_spec("alfworld")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            "Generated games and the stock engine need alfworld: pip install 'wormi-ray[alfworld]'",
            name="alfworld",
        )
    return Path(spec.origin).parent


@dataclass(frozen=True)
class DomainRules:
    """The PDDL domain, the grammar and the object affordances."""

    domain: str
    grammar: str
    can_contain: dict[str, set[str]]  # Object classes, by fixed receptacle class.
    classes_by_predicate: dict[str, set[str]]  # By unary predicate, such as `heatable`.


@cache
def load_domain_rules() -> DomainRules:
    """Load the domain rules from the package."""
    directory = find_package_directory()
    constants = runpy.run_path(str(directory / "gen" / "constants.py"))

    def lowercase_table(table: dict[str, set[str]]) -> dict[str, set[str]]:
        return {key.lower(): {name.lower() for name in names} for key, names in table.items()}

    items_by_receptacle = lowercase_table(constants["VAL_RECEPTACLE_OBJECTS"])
    classes_by_predicate = lowercase_table(
        constants["VAL_ACTION_OBJECTS"]
        | {
            "openable": constants["OPENABLE_CLASS_SET"],
            "isReceptacleObject": constants["MOVABLE_RECEPTACLES_SET"],
        }
    )
    classes_by_predicate["openable"] -= classes_by_predicate["isreceptacleobject"]
    classes_by_predicate["pickupable"] = set().union(*items_by_receptacle.values())
    return DomainRules(
        domain=(directory / "data" / "alfred.pddl").read_text(),
        grammar=(directory / "data" / "alfred.twl2").read_text(),
        can_contain={
            receptacle: items
            for receptacle, items in items_by_receptacle.items()
            if receptacle not in classes_by_predicate["isreceptacleobject"]
        },
        classes_by_predicate=classes_by_predicate,
    )
