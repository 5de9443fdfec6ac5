"""The layout of a run's directory, and the operations on it that load no model."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from wormi_ray.config.base import check_name
from wormi_ray.config.loader import load_recipe
from wormi_ray.config.recipe import Recipe
from wormi_ray.config.registry import METHODS
from wormi_ray.library.manifest import WorldModelDirectory, read_library
from wormi_ray.storage.atomic import LOCK_FILE, delete_atomically, lock_directory, write_text
from wormi_ray.storage.checksums import verify_checksums
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import log_message

EPISODES_METADATA_FILE = "_episodes.json"  # Parquet readers skip names that start with an underscore
INFERENCE_SETTINGS = (
    "device",
    "precision",
    "placement",
    "resources",
    "env.args",
    "retrieval.k",
    "retrieval.weighting",
    "retrieval.by",
    "retrieval.sharpness",
    "decoding",
    "search",
    "planner",
    "prediction.horizon",
    "prediction.starts",
    "evaluation",
)
"""The settings that may be overridden when a finished run is loaded."""


class ArtifactChecks(Protocol):
    """What the commands that load no model need from a method."""

    def check_artifacts(self, run: RunDirectory, world_models: Mapping[str, WorldModelDirectory]) -> None:
        """Reject `run` unless `world_models` are consistent with its other artifacts."""

    def describe_models(self, recipe: Any) -> dict[str, str]:
        """Return the models of `recipe`, by their role, for `wormi show`."""

    def describe_shared_model(self, run: RunDirectory) -> str:
        """Name the model that was fitted to all of the domains."""


class RunDirectory:
    """The paths of a run's artifacts under `directory`, which need not exist yet."""

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory).expanduser().resolve()
        self.recipe_file = self.directory / "recipe.yaml"
        self.episodes = self.directory / "episodes"
        self.primer = self.directory / "primer"
        self.library = self.directory / "library"
        self.composer = self.directory / "composer"
        self.baseline = self.directory / "baseline"
        self.few_shot_episodes = self.directory / "few_shot" / "episodes"
        self.few_shot_composer = self.directory / "few_shot" / "composer"
        self.removed = self.directory / "removed"
        self.revisions_file = self.directory / "models.json"
        self.held_out = self.directory / "held_out"
        self.encoder = self.directory / "encoder"
        self.planets = self.directory / "planet"
        self.predictions = self.directory / "predictions"
        self.evaluations = self.directory / "evaluations"
        self.metrics_file = self.directory / "metrics.json"
        self.report_file = self.directory / "report.html"
        self.predictions_file = self.directory / "predictions.json"
        self.comparison_file = self.directory / "comparison.json"
        self.summary_files = (
            self.metrics_file,
            self.report_file,
            self.predictions_file,
            self.comparison_file,
        )

    def load_recipe(
        self, overrides: Mapping[str, Any] | None = None, allowed: tuple[str, ...] = INFERENCE_SETTINGS
    ) -> Recipe:
        """Load the stored recipe with `overrides`, whose keys must each be at or under one in `allowed`."""
        if not self.recipe_file.exists():
            raise BadInput(f"{self.directory} is not a run: it has no {self.recipe_file.name}")
        recipe = load_recipe(self.recipe_file, overrides)
        for key in overrides or ():
            if not any(f"{key}.".startswith(f"{prefix}.") for prefix in allowed):
                valid_keys = [prefix for prefix in allowed if hasattr(recipe, prefix.partition(".")[0])]
                raise BadInput(f"only `wormi run` can change {key}; here you can set {', '.join(valid_keys)}")
        if overrides and "retrieval.k" in overrides:
            recipe.check_k(len(self.get_world_models()))
        return recipe

    def get_world_models(self) -> dict[str, WorldModelDirectory]:
        """Return the world models in the library, by name."""
        return read_library(self.library)

    def get_implanted_world_models(self) -> dict[str, WorldModelDirectory]:
        """Return the world models that `wormi implant` added, by name."""
        return {name: model for name, model in self.get_world_models().items() if model.manifest.implanted}

    def create_unfinished_error(self) -> BadInput:
        """Return the error to raise when an artifact of the run is missing or outdated."""
        return BadInput(
            f"{self.directory} is unfinished: `wormi run {self.recipe_file} --out RUN` finishes it"
        )

    def get_artifact_checks(self) -> ArtifactChecks:
        """Return the checks of the stored recipe's method."""
        return resolve_name(METHODS[self.load_recipe().method].artifacts_module)

    def get_validated_world_models(self) -> dict[str, WorldModelDirectory]:
        """Return the world models. Reject a run that is unfinished, inconsistent, damaged or empty."""
        world_models = self.get_world_models()
        self.get_artifact_checks().check_artifacts(self, world_models)
        for world_model in world_models.values():
            verify_checksums(world_model.directory)
            verify_checksums(world_model.memory_directory)
        if not world_models:
            raise BadInput(f"the library of {self.directory} is empty: `wormi implant` adds a world model")
        return world_models

    def get_world_model(self, name: str) -> WorldModelDirectory:
        """Return the world model `name`, or raise `BadInput` if the library lacks it."""
        if check_name(name) not in (world_models := self.get_world_models()):
            raise BadInput(f"no world model is named {name}: there are {', '.join(world_models) or 'none'}")
        return world_models[name]

    def remove_world_model(self, name: str) -> None:
        """Lock the run, and discard the world model `name`."""
        self.load_recipe()  # rejects a directory that is not a run
        with self.lock_for_writing():
            self.discard_world_model(self.get_world_model(name))

    def discard_world_model(self, world_model: WorldModelDirectory) -> None:
        """Delete `world_model`. If it is a domain's, it is not rebuilt until `restore_domains`."""
        if world_model.name in self.load_recipe().all_domains:
            write_text(self.removed / world_model.name, "`wormi run --restore` builds this domain again.\n")
        self._delete_files(world_model)

    def get_removed_domains(self) -> list[str]:
        """Return the sorted names of the domains whose world models were removed."""
        return sorted(marker.name for marker in self.removed.glob("[!.]*"))

    def restore_domains(self, names: Collection[str]) -> None:
        """Let the next build create the world models of the removed domains in `names`."""
        for name in names:
            (self.removed / name).unlink(missing_ok=True)

    def prune_world_models(self, domains: Collection[str]) -> None:
        """Delete the world models of removed domains and of those not in `domains`. Implanted ones stay."""
        removed = self.get_removed_domains()
        for name, world_model in self.get_world_models().items():
            if (name not in domains or name in removed) and not world_model.manifest.implanted:
                log_message(f"Removing {name}, which the recipe no longer has")
                self._delete_files(world_model)

    def _delete_files(self, world_model: WorldModelDirectory) -> None:
        delete_atomically(world_model.directory)
        if (self.planets / world_model.name).exists():
            delete_atomically(self.planets / world_model.name)

    def check_output_directory(self, recipe: Recipe) -> None:
        """Reject a directory that holds unrelated files, or a run of another method than that of `recipe`.

        The lock file identifies a run that was interrupted before it stored its recipe.
        """
        if self.directory.exists() and not self.directory.is_dir():
            raise BadInput(f"{self.directory} is a file, not a directory")
        is_run = self.library.is_dir() and (
            self.recipe_file.exists() or (self.directory / LOCK_FILE).exists()
        )
        if not is_run and any(
            path != self.library or any(path.iterdir()) for path in self.directory.glob("*")
        ):
            raise BadInput(f"{self.directory} holds something other than a run: choose another --out")
        if self.recipe_file.exists() and (method := self.load_recipe().method) != recipe.method:
            raise BadInput(
                f"{self.directory} is a run of the method {method}, not {recipe.method}: choose another --out"
            )

    def lock_for_writing(self) -> AbstractContextManager[None]:
        """Create the directory if needed, and return a context manager that holds its exclusive lock."""
        self.library.mkdir(parents=True, exist_ok=True)
        return lock_directory(self.directory)
