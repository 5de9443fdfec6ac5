"""Removing a world model from a run."""

from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.utils.progress import log_message


def remove_world_model(run: RunDirectory, name: str) -> None:
    """Delete the world model `name` from `run`, and report what the run still holds of it."""
    run.remove_world_model(name)
    recipe = run.load_recipe()
    if name not in recipe.all_domains:
        return
    shared_model = run.get_artifact_checks().describe_shared_model(run)
    log_message(
        f"{name} stays removed until you add --restore {name} to `wormi run`. "
        f"The run keeps its episodes in {run.episodes / name}, and the {shared_model} was fitted to them. "
        f"To forget them too, delete {name} from the recipe, `wormi run` it, and delete that directory."
    )
