"""The implementation of `wormi import` and `wormi export`."""

from collections.abc import Mapping
from pathlib import Path

from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.detection import read_source
from wormi_ray.data.formats.minari import write_minari
from wormi_ray.data.formats.writer import write_episodes
from wormi_ray.storage.atomic import create_atomically
from wormi_ray.utils.errors import BadInput
from wormi_ray.utils.progress import open_progress_bar, run_with_progress


def import_episodes(
    source: Path,
    output_directory: Path,
    columns: Mapping[str, str] | None = None,
    actions_path: Path | None = None,
    max_side: int = 256,
) -> None:
    """Convert the file or directory `source` to an episode dataset in `output_directory`.

    `columns` maps canonical column names to the source's. `actions_path` is the action table of a video or of
    images. Frames are downscaled to at most `max_side` pixels on their longer side.
    """
    for path in (source, actions_path):
        if path and not (path.is_file() or path.is_dir()):
            raise BadInput(f"{path} is no file or directory")
    mapping = ColumnMapping(columns or {})
    with create_atomically(output_directory) as staging_directory:
        episodes = read_source(source, actions_path, mapping, staging_directory)
        run_with_progress(
            f"Importing {source.name}", None, write_episodes(episodes, staging_directory, max_side)
        )


def export_episodes(episodes: EpisodeDataset, output_directory: Path) -> None:
    """Validate `episodes`, and write them to `output_directory` as a Minari dataset."""
    episodes.validate()
    with (
        create_atomically(output_directory) as staging_directory,
        open_progress_bar(f"Exporting {episodes.path.name}", len(episodes.get_episode_ids())) as advance,
    ):
        write_minari(episodes, staging_directory, advance)
