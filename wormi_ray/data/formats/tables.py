"""Reads the rows of a CSV, JSON, JSON Lines or Parquet file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from wormi_ray.data.formats.column_mapping import OUTCOME_COLUMNS, ColumnMapping
from wormi_ray.data.formats.column_names import PARENT_PREFIX, unwrap_batch
from wormi_ray.data.formats.csv_tables import TableRecord, read_csv_records
from wormi_ray.data.formats.media_decoding import is_image_path
from wormi_ray.data.formats.nesting import Scope, SourceStep, StepFinder
from wormi_ray.data.formats.records import ImportedStep
from wormi_ray.data.formats.text_files import MAX_BYTES, check_size, get_format_suffix, read_lines
from wormi_ray.utils.errors import BadInput

CSV_SUFFIXES = (".csv", ".tsv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_ROWS = 10**6
_SAMPLE_SIZE = 1000
_PARQUET_BATCH_SIZE = 64


def read_rows(
    file: Path, columns: ColumnMapping, has_frames: bool = False
) -> tuple[list[ImportedStep], list[str]]:
    """Return the rows of `file`, and the canonical names of its columns in the file's order.

    A first pass finds the columns, since a row may omit some, and checks MAX_ROWS before any row is held.
    """
    samples = _sample_fields(_read_steps(file, columns, has_frames), file)
    action_name, *_ = columns.find_candidates(tuple(samples)).get("action", [""])
    # Among longer lists, a list of one is an episode of one step.
    allows_batches = has_frames or len({isinstance(cell, list) for cell in samples.get(action_name, ())}) < 2
    if not allows_batches:
        samples = _sample_fields(_read_steps(file, columns, has_frames, allows_batches), file)
    if not samples:
        raise BadInput(f"{file} has no steps")
    matches = columns.match_columns(samples, str(file), has_frames)
    batched_columns = {
        column
        for column, (name, *_) in matches.items()
        if samples[name] and all(unwrap_batch(cell) is not cell for cell in samples[name])
    } - {"admissible_commands"}
    if has_frames or not batched_columns & {"observation", "next_observation"}:
        batched_columns -= {"action", "expert_action"}
    rows = []
    follows_list = False
    for step in _read_steps(file, columns, has_frames, allows_batches):
        cells = _select_cells(step, matches, batched_columns)
        begins = follows_list or step.implied.get("begins")
        rows.append(
            ImportedStep.from_cells(
                step.location, step.implied | cells | ({"begins": True} if begins else {})
            )
        )
        follows_list = step.is_last
    names = list(samples)
    return rows, sorted(matches, key=lambda column: names.index(matches[column][0]))


def has_actions(file: Path, columns: ColumnMapping) -> bool:
    """Return whether the first rows of `file` have an action. Metrics and configurations have none."""
    steps = islice(_read_steps(file, columns, has_frames=False), _SAMPLE_SIZE)
    return any(columns.has_action(step.fields) for step in steps)


def has_text_observations(file: Path, columns: ColumnMapping) -> bool:
    """Return whether the first row of `file` observes text, and not an image."""
    first = next(_read_steps(file, columns, has_frames=False), SourceStep("", {}))
    candidates = columns.find_candidates(tuple(first.fields))
    cells = {column: unwrap_batch(first.fields[names[0]]) for column, names in candidates.items()}
    # A table of frames may have a column `state`.
    names = candidates.get("observation") or candidates.get("next_observation") or ["state"]
    text = cells.get("observation", cells.get("next_observation"))
    if "state" in names[0].lower() and "observation" not in columns.overrides:
        return False
    return isinstance(text, str) and not (cells.get("frame") or is_image_path(text) or text.isdecimal())


def _sample_fields(steps: Iterable[SourceStep], file: Path) -> dict[str, list[Any]]:
    samples: dict[str, list[Any]] = defaultdict(list)
    for index, step in enumerate(steps):
        if index == MAX_ROWS:
            raise BadInput(f"{file} has more than {MAX_ROWS:,} rows: split it, and import the directory")
        for name, cell in step.fields.items():
            if len(sample := samples[name]) < _SAMPLE_SIZE and cell is not None:
                sample.append(cell)
    return dict(samples)


def _select_cells(
    step: SourceStep, matches: Mapping[str, list[str]], batched_columns: set[str]
) -> dict[str, Any]:
    """Return the non-null cells of `step` by canonical name. `batched_columns` hold lists of one."""
    cells = {}
    for column, names in matches.items():
        parts = [step.fields.get(name) for name in names]
        is_early = column in OUTCOME_COLUMNS and names[0].startswith(PARENT_PREFIX) and not step.is_last
        if None not in parts and not is_early and not (column == "action" and parts == [""]):
            cell = parts[0] if len(parts) == 1 else parts
            cells[column] = unwrap_batch(cell) if column in batched_columns else cell
    return cells


def _read_steps(
    file: Path, columns: ColumnMapping, has_frames: bool, allows_batches: bool = True
) -> Iterator[SourceStep]:
    suffix = get_format_suffix(file)
    if suffix in CSV_SUFFIXES:
        records = read_csv_records(file, columns, has_frames)
    elif suffix == ".parquet":
        records = _read_parquet_records(file)
    elif suffix == ".json" or next(read_lines(file), "").strip() in ("[", "{"):
        records = _read_json_document(file)
    else:
        records = _read_json_lines(file)
    finder = StepFinder(columns, allows_batches)
    for location, value, implied in records:
        for step in finder.find_steps(value, Scope(location, is_table=location == str(file))):
            step.implied |= implied
            implied = {}
            yield step


def _read_json_lines(file: Path) -> Iterator[TableRecord]:
    implied = {}
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            implied = {"after_empty_row": True}
            continue
        try:
            value = from_json(line)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "").partition(" at line")[0]
            raise BadInput(f"{file}, line {number} is not one JSON object: {cause}") from error
        yield f"{file}, line {number}", value, implied
        implied = {}


def _read_json_document(file: Path) -> Iterator[TableRecord]:
    """Yield the one value of `file`, or each line's if it holds JSON Lines."""
    text = "".join(read_lines(file, max_line_length=MAX_BYTES))
    try:
        value = from_json(text)
    except ValueError as error:
        first_line = text.lstrip().partition("\n")[0].strip()
        if first_line and not (first_line.startswith("{") and first_line.endswith("}")):
            raise BadInput(f"{file} is not valid JSON: {error}") from error
        return _read_json_lines(file)
    return iter([(str(file), value, {})] if isinstance(value, dict | list) else [])


def _read_parquet_records(file: Path) -> Iterator[TableRecord]:
    row_count = 0
    byte_count = 0
    try:
        with pq.ParquetFile(file) as table:
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_size(sum(group.total_byte_size for group in groups), file)
            for batch in table.iter_batches(_PARQUET_BATCH_SIZE):
                byte_count += batch.nbytes  # dictionary encoding hides this size from the metadata
                check_size(byte_count, file)
                for record in batch.to_pylist(maps_as_pydicts="lossy"):
                    yield f"{file}, row {row_count}", record, {}
                    row_count += 1
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInput(f"{file} is not a whole Parquet file") from error
