"""A memory's episodes as the columnar Parquet that RLlib's offline algorithms read."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import Space

from wormi_ray.data.action_scale import squash_action
from wormi_ray.data.action_spaces import conform_to_space
from wormi_ray.data.actions import Actions, convert_to_arrow, get_action, get_action_columns, stack_actions
from wormi_ray.data.dataset import get_part_path
from wormi_ray.pipeline.run_directory import RunDirectory
from wormi_ray.rl.environments import compute_observations, get_action_space, open_memory
from wormi_ray.storage.atomic import create_atomically
from wormi_ray.utils.errors import BadInput

_ROWS_PER_FILE = 16_384


def write_transitions(
    run: Path | str,
    world_model: str,
    output_directory: Path | str,
    intended: bool = True,
    *,
    normalize_actions: bool = True,
    action_space: Space[Any] | None = None,
) -> None:
    """Write the steps of the memory `world_model` to `output_directory`, which must be new.

    With `intended` the actions are the expert's, for behavior cloning, and otherwise the executed ones.
    With `normalize_actions`, which must match the algorithm's setting of that name, they are on RLlib's scale
    for `action_space`, which by default is that of the run's environment.
    """
    memory = open_memory(run, world_model)
    output_directory = Path(output_directory).resolve()
    actions = memory.intended if intended else memory.action
    if action_space is None and RunDirectory(run).load_recipe().env.id:
        action_space = get_action_space(run, world_model)
    if action_space is not None:
        actions = conform_to_space(actions, action_space)
        actions = _squash_rows(actions, action_space) if normalize_actions else actions
    elif normalize_actions and get_action_columns(actions, continuous=True):
        raise BadInput(
            f"action_space is None, and {run} names no environment: "
            "continuous actions need its bounds, unless normalize_actions is False"
        )
    # RLlib batches rows in file order.
    shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(memory.steps_left))
    with create_atomically(output_directory) as staging_path:
        for start in range(0, len(shuffled_rows), _ROWS_PER_FILE):
            rows = shuffled_rows[start : start + _ROWS_PER_FILE]
            arrays = {
                "obs": compute_observations(memory, rows),
                "actions": actions[rows],
                "rewards": memory.arrays["reward"][rows],
                "new_obs": compute_observations(memory, rows + 1),
                "terminateds": memory.steps_left[rows] == 1,
            }
            table = pa.table({name: convert_to_arrow(column) for name, column in arrays.items()})
            pq.write_table(table, get_part_path(staging_path, start))


def _squash_rows(actions: Actions, space: Space[Any]) -> Actions:
    return stack_actions([squash_action(space, get_action(actions, row)) for row in range(len(actions))])
