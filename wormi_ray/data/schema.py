"""The columns and metadata of a Parquet file of episodes."""

import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from wormi_ray.storage.atomic import wrap_read_errors
from wormi_ray.storage.metadata import FORMAT_VERSION, check_version
from wormi_ray.utils.errors import BadInput

_VERSION_KEY = b"wormi_format_version"
ENV_KEY = b"wormi_env"
FRAME_SHAPE_KEY = b"wormi_frame_shape"
_NON_NULL_COLUMNS = ("episode", "step", "observation", "action")
_REQUIRED_COLUMNS = (*_NON_NULL_COLUMNS, "reward")
_ALTERNATIVE_TYPES = {"episode": "text", "reward": "whole numbers"}
SCHEMA = pa.schema(
    {
        "episode": pa.int64(),
        "step": pa.int32(),
        "observation": pa.string(),
        "action": pa.string(),
        "reward": pa.float32(),
        "task": pa.string(),
        "next_observation": pa.string(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
        "expert_action": pa.string(),
        "admissible_commands": pa.list_(pa.string()),
        "won": pa.bool_(),
    },
)


def build_file_metadata(env_id: str | None) -> dict[bytes, str]:
    """Return Parquet metadata with the format version, and `env_id` if there is one."""
    return {_VERSION_KEY: str(FORMAT_VERSION)} | ({ENV_KEY: env_id} if env_id else {})


def has_format_version(file: Path) -> bool:
    """Return whether the Parquet `file` carries this project's format version."""
    return _VERSION_KEY in (_read_schema(file).metadata or {})


def check_no_nulls(batch: pa.RecordBatch, file: Path) -> None:
    """Raise BadInput if `batch`, read from `file`, has a null in a column that allows none."""
    columns = {name: batch[name] for name in _NON_NULL_COLUMNS}
    if "admissible_commands" in batch.column_names and pa.types.is_list(batch["admissible_commands"].type):
        columns["admissible_commands"] = batch["admissible_commands"].flatten()
    for name, column in columns.items():
        if column.null_count:
            raise BadInput(f"{file}: column {name} has empty cells")


def set_episode_id_type(schema: pa.Schema, has_integer_ids: bool) -> pa.Schema:
    """Return `schema` with an `episode` column of int64 if `has_integer_ids`, and otherwise of strings."""
    field = pa.field("episode", pa.int64() if has_integer_ids else pa.string())
    return schema.set(schema.get_field_index("episode"), field)


def _describe_type(data_type: pa.DataType) -> str:
    if pa.types.is_dictionary(data_type):
        return _describe_type(data_type.value_type)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return "lists of text" if _describe_type(data_type.value_type) in ("text", "null") else str(data_type)
    if pa.types.is_string(data_type) or pa.types.is_large_string(data_type):
        return "text"
    if pa.types.is_integer(data_type):
        return "whole numbers"
    return "numbers" if pa.types.is_floating(data_type) else str(data_type)


def get_frame_shape(schema: pa.Schema) -> tuple[int, ...]:
    """Return (height, width, 3) from the metadata of `schema`, or () for text episodes."""
    return tuple(map(int, json.loads((schema.metadata or {}).get(FRAME_SHAPE_KEY, "[]"))))


def describe_schema(schema: pa.Schema) -> str:
    """Return "text", or the frame size and action type of `schema`. Compatible files have equal results."""
    shape = get_frame_shape(schema)
    return (
        f"frames of {shape[0]}×{shape[1]} and actions of {schema.field('action').type}" if shape else "text"
    )


def _read_schema(file: Path) -> pa.Schema:
    try:
        return pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{file} is not a whole Parquet file") from error


def read_validated_schema(file: Path) -> pa.Schema:
    """Return the schema of `file`. Raise BadInput if its format version, columns or types are invalid."""
    schema = _read_schema(file)
    with wrap_read_errors(file):
        check_version(int((schema.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION)), file)
        shape = get_frame_shape(schema)
    if missing_names := [name for name in _REQUIRED_COLUMNS if name not in schema.names]:
        raise BadInput(f"{file} lacks the column {', '.join(missing_names)}")
    for name in sorted({"observation", "next_observation"} & {*schema.names}) if shape else ():
        if shape[2:] != (3,) or schema.field(name).type != pa.binary(math.prod(shape)):
            raise BadInput(f"{file}: column {name} doesn't hold RGB frames of the shape {shape}")
    for name in (
        ("episode", "step", "reward") if shape else (name for name in SCHEMA.names if name in schema.names)
    ):
        actual_type = _describe_type(schema.field(name).type)
        expected_type = _describe_type(SCHEMA.field(name).type)
        if actual_type not in (expected_type, _ALTERNATIVE_TYPES.get(name), "null"):
            raise BadInput(f"{file}: column {name} holds {actual_type}, not {expected_type}")
    return schema
