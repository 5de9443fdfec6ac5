"""Reads the Parquet files that RLlib records. Each row is a chunk of an episode, packed by msgpack."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wormi_ray.data.actions import stack_actions
from wormi_ray.data.formats.arrays import build_episode, build_rows, select_observations
from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.records import ImportedEpisode
from wormi_ray.data.formats.rllib_actions import ActionDecoder, parse_space
from wormi_ray.utils.errors import BadInput

_PACKED_COLUMN = "item"


def read_rllib(
    files: Sequence[Path], columns: ColumnMapping, scratch_directory: Path
) -> Iterator[ImportedEpisode]:
    """Yield the episodes of `files`.

    An episode's chunks may be in any file, and RLlib writes some more than once, so they are deduplicated
    into a temporary file in `scratch_directory`.
    """
    chunk_spans: dict[str, dict[int, tuple[int, int, Path]]] = defaultdict(dict)
    decoder = ActionDecoder(columns.overrides.get("action"))
    columns = ColumnMapping(
        {column: source_name for column, source_name in columns.overrides.items() if column != "action"}
    )
    with TemporaryFile(dir=scratch_directory) as spill_file:
        for file in files:
            for packed in _iter_packed_chunks(file):
                state = _unpack_chunk(packed, file)
                if state["t"] > state["t_started"] and state["t_started"] not in chunk_spans[state["id_"]]:
                    chunk_spans[state["id_"]][state["t_started"]] = (
                        spill_file.tell(),
                        spill_file.write(packed),
                        file,
                    )
                    decoder.observe(state)
        for name, spans in chunk_spans.items():
            states = []
            for _, (offset, size, file) in sorted(spans.items()):
                spill_file.seek(offset)
                state = _unpack_chunk(spill_file.read(size), file)
                states.append(state | {"actions": decoder.decode(state)})
            yield _join_chunks(name, states, columns, f"{file}, episode {name}")


def _iter_packed_chunks(file: Path) -> Iterator[bytes]:
    try:
        with pq.ParquetFile(file) as parquet_file:
            if (names := parquet_file.schema_arrow.names) != [_PACKED_COLUMN]:
                raise BadInput(
                    f"{file} needs no import: `wormi implant` and a recipe's `imported` read it as it is"
                    if "observation" in names
                    else f"{file} has the columns {', '.join(names)}, not RLlib's episodes: record with "
                    "output_write_episodes=True, since its other form holds pickles"
                )
            for batch in parquet_file.iter_batches(1):
                yield batch[_PACKED_COLUMN][0].as_py()
    except pa.ArrowInvalid as error:
        raise BadInput(f"{file} is not a whole Parquet file") from error


def _unpack_chunk(packed: bytes, file: Path) -> dict[str, Any]:
    try:
        state = msgpack.unpackb(packed, object_hook=_decode_array, strict_map_key=False)
        flags = {key: state[key] for key in ("id_", "t", "t_started", "is_terminated", "is_truncated")}
        buffers = {key: state[key] for key in ("observations", "actions", "rewards")}
        return {
            **flags,
            **{key: buffer["data"][buffer["lookback"] :] for key, buffer in buffers.items()},
            "action_space": parse_space(state.get("_action_space")),
            "output_names": set(state.get("extra_model_outputs") or ()),
        }
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise BadInput(f"{file} holds something other than RLlib's episodes: {error!r}") from error


def _decode_array(packed: dict[Any, Any]) -> Any:
    """Decode an array, or return None for one that would be unpickled. RLlib's are in the unread infos."""
    if b"nd" in packed and (packed.get(b"kind") or np.dtype(packed[b"type"]).hasobject):
        return None
    return msgpack_numpy.decode(packed)


def _join_chunks(
    name: str, states: Sequence[Mapping[str, Any]], columns: ColumnMapping, location: str
) -> ImportedEpisode:
    observations = states[0]["observations"][:1]
    end_step = states[0]["t_started"]
    for state in states:
        if state["t_started"] != end_step:
            raise BadInput(f"{location} lacks the steps from {end_step} to {state['t_started']}")
        observations = observations + state["observations"][1:]
        end_step = state["t"]
    if any(observation is None for observation in observations):
        raise BadInput(f"{location} observes pickled Python objects, which aren't read")
    actions = [action for state in states for action in state["actions"]]
    rewards = [reward for state in states for reward in state["rewards"]]
    end_flags = {
        key: [False] * (len(actions) - 1) + [states[-1][f"is_{key}"]] for key in ("terminated", "truncated")
    }
    if isinstance(observations[0], dict):
        observations = {key: [observation[key] for observation in observations] for key in observations[0]}
    observations, instructions = select_observations(observations, len(actions), columns, location)
    rows = build_rows(
        {"action": stack_actions(actions), "reward": np.asarray(rewards), **end_flags, **instructions},
        location,
    )
    return build_episode(name, rows, observations, location)
