"""Prototypes of whole datasets (equation 3), with Ray Data: each shard is reduced, and the results merged."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from wormi_envs import Transcript
from wormi_ray.cluster.shards import ShardBatches, map_shards
from wormi_ray.cluster.tasks import set_thread_count
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.data.failures import list_demonstrations
from wormi_ray.implanting.config import TextRetrievalConfig
from wormi_ray.implanting.embedder import get_embedder, merge_parts
from wormi_ray.library.prototypes import Prototypes
from wormi_ray.utils.progress import open_progress_bar

_ROWS_PER_SHARD = 8192
_INTERMEDIATE_POINTS_PER_PROTOTYPE = 16


def build_prototypes(
    datasets: Mapping[str, EpisodeDataset], transcript: type[Transcript], config: TextRetrievalConfig
) -> dict[str, Prototypes]:
    """Return at most `config.prototypes` prototypes of the observations in each of `datasets`, by name."""
    name_by_file = {file.resolve(): name for name, dataset in datasets.items() for file in dataset.files}
    # A world model must not be retrieved for states of episodes that it wasn't trained on.
    failed_ids = {
        name: set(dataset.get_episode_ids()).difference(list_demonstrations(dataset))
        for name, dataset in datasets.items()
    }
    intermediate_count = _INTERMEDIATE_POINTS_PER_PROTOTYPE * config.prototypes

    def reduce_shard(shard: ShardBatches) -> pa.Table:
        set_thread_count(1)
        observations_by_name: dict[str, list[str]] = defaultdict(list)
        for file, batch in shard:
            name = name_by_file[file]
            for row in batch.to_pylist():
                # A dataset whose files mix integer and text ids reads them all as text.
                if failed_ids[name].isdisjoint((row["episode"], str(row["episode"]))):
                    observations_by_name[name].append(row["observation"])
        rows = []
        for name, observations in observations_by_name.items():
            for part, embeddings in (
                get_embedder(config.embedder).embed_parts(transcript, observations).items()
            ):
                reduced = embeddings.reduce_k_center(intermediate_count)
                rows.append(
                    {
                        "name": name,
                        "part": part,
                        "steps": len(observations) if part == "objects" else 0,
                        "points": reduced.points.tobytes(),
                        "mass": reduced.mass.tobytes(),
                        "radius": reduced.radius,
                    }
                )
        return pa.Table.from_pylist(rows)

    parts_by_name: dict[str, dict[str, Prototypes]] = defaultdict(dict)
    step_count = sum(
        dataset.count_steps()
        - (dataset.select_episodes(list(failed_ids[name])).count_rows() if failed_ids[name] else 0)
        for name, dataset in datasets.items()
    )
    with open_progress_bar("Building prototypes", step_count) as advance:
        tables = map_shards(reduce_shard, list(name_by_file), ["episode", "observation"], _ROWS_PER_SHARD)
        for row in (row for table in tables for row in table.to_pylist()):
            mass = np.frombuffer(row["mass"])
            points = np.frombuffer(row["points"], np.float32).reshape(len(mass), -1)
            shard_prototypes = Prototypes(points, mass, row["radius"])
            parts = parts_by_name[row["name"]]
            part = row["part"]
            merged = Prototypes.merge(
                [parts[part], shard_prototypes] if part in parts else [shard_prototypes]
            )
            parts[part] = (
                merged.reduce_k_center(intermediate_count)
                if len(merged.points) > 8 * intermediate_count
                else merged
            )
            advance(row["steps"])
    return {
        name: merge_parts(parts_by_name[name], config.instruction_share).reduce_k_center(config.prototypes)
        for name in datasets
    }
