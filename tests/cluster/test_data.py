"""Sharded processing of Parquet files with Ray Data."""

import pandas as pd
import pyarrow as pa
import pytest
import ray

from wormi_envs import Transcript
from wormi_ray.cluster.shards import map_shards
from wormi_ray.data.dataset import EpisodeDataset
from wormi_ray.implanting.config import TextRetrievalConfig
from wormi_ray.implanting.embedder import get_embedder
from wormi_ray.implanting.pipeline.prototypes import build_prototypes
from wormi_ray.library.prototypes import compute_wasserstein


def test_map_shards_yields_each_row_once_in_order_on_a_gpu(cluster, tmp_path):
    files = [tmp_path / f"{file_index}.parquet" for file_index in range(3)]
    for file, rows in zip(files, (range(70), range(0), range(70, 100)), strict=True):
        pd.DataFrame({"row": rows}).to_parquet(file, row_group_size=10)

    def process_shard(shard):
        rows = [row for _, batch in shard for row in batch["row"].to_pylist()]
        return pa.table({"rows": [rows], "gpus": [len(ray.get_gpu_ids())]})

    shards = [
        row for table in map_shards(process_shard, files, ["row"], 40, gpus=1) for row in table.to_pylist()
    ]
    assert shards == [{"rows": list(range(100))[start : start + 40], "gpus": 1} for start in (0, 40, 80)]


@pytest.mark.parametrize(("prototype_count", "is_exact"), [(400, True), (2, False)])
def test_sharded_prototypes_are_within_radius_of_full_dataset(
    cluster, models, tmp_path, monkeypatch, prototype_count, is_exact
):
    monkeypatch.setattr("wormi_ray.implanting.pipeline.prototypes._ROWS_PER_SHARD", 50)
    observations = {"wide": [f"box {n}, hay" for n in range(360)], "narrow": ["rope. fish"] * 40}
    for name, texts in observations.items():
        (tmp_path / f"site={name}").mkdir()
        rows = pd.DataFrame(
            {"episode": 0, "step": range(len(texts)), "observation": texts, "action": "a", "reward": 0}
        )
        for file_index in range(2):
            rows[file_index::2].to_parquet(tmp_path / f"site={name}" / f"{file_index}.parquet", index=False)
    config = TextRetrievalConfig(embedder=models["embedder"], prototypes=prototype_count)
    actual = build_prototypes(
        {name: EpisodeDataset(tmp_path / f"site={name}") for name in observations}, Transcript, config
    )
    for name, texts in observations.items():
        expected = get_embedder(models["embedder"]).embed(
            entity for text in texts for entity in Transcript.objects(text)
        )
        assert actual[name].mass.sum() == 2 * len(texts) and len(actual[name].points) <= prototype_count
        assert compute_wasserstein(actual[name], expected) <= actual[name].radius + 1e-5
    assert (actual["wide"].radius == 0) == is_exact
