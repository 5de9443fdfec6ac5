"""Reads CSV and TSV files, including those that spreadsheets export or users edit by hand."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from wormi_ray.data.formats.column_mapping import ColumnMapping
from wormi_ray.data.formats.media_decoding import is_image_path
from wormi_ray.data.formats.text_files import MAX_LINE_LENGTH, read_lines
from wormi_ray.utils.errors import BadInput

_SEPARATORS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 20
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_AMBIGUOUS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

type TableRecord = tuple[str, Any, dict[str, bool]]
"""A row's location, its value, and the fields of `ImportedStep` that the preceding lines imply."""


def read_csv_records(file: Path, columns: ColumnMapping, has_frames: bool) -> Iterator[TableRecord]:
    """Yield each row of `file` as a dict of its cells, with None for an empty one."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    header_index, separator = _find_header(file, columns)
    records = _split_records(file, header_index, separator)
    location, header = next(records)
    _check_header(header, columns, location)
    candidates = columns.find_candidates(tuple(header))
    numeric_columns = ["reward"]
    # In a comma-separated file, "0,1" is as likely to be two components of an action.
    if has_frames and separator != ",":
        numeric_columns += ["action", "expert_action"]
    numeric_indices = [
        header.index(name) for column in numeric_columns for name in candidates.get(column, ())
    ]
    implied: dict[str, bool] = {}
    expected_width = None
    short_location = None
    for location, cells in records:
        if cells == header or not any(cells):  # concatenated files repeat the header
            implied["begins" if any(cells) else "after_empty_row"] = True
            continue
        width = max(len(cells), len(header))
        if any(cells[len(header) :]) or width != (expected_width := expected_width or width):
            raise BadInput(
                f"{location} has {len(cells)} cells under {len(header)} names: quote any {separator!r}"
            )
        short_location = len(cells) < len(header) and location
        cells += [""] * (len(header) - len(cells))
        for index in numeric_indices:
            cells[index] = _convert_decimal_comma(cells[index], location, separator)
        yield location, {name: cell or None for name, cell in zip(header, cells, strict=False)}, implied
        implied = {}
    if short_location and not deque(read_lines(file), 1)[0].endswith("\n"):
        raise BadInput(f"{short_location} ends early: the file may be cut short")


def _check_header(header: list[str], columns: ColumnMapping, location: str) -> None:
    candidates = columns.find_candidates(tuple(header))
    has_values = any(is_image_path(cell) or re.fullmatch(r"-?\d[\d.e-]*", cell) for cell in header)
    if has_values and "action" not in candidates:
        raise BadInput(
            f"{location} has values, {', '.join(header)[:200]}, and no column action: "
            "add a header row that names the columns, such as frame,action_0,action_1"
        )
    for names in candidates.values():
        if header.count(names[0]) > 1:
            raise BadInput(f"{location} has {header.count(names[0])} columns named {names[0]}: expected one")


def _convert_decimal_comma(cell: str, location: str, separator: str) -> str:
    if not _DECIMAL_COMMA.fullmatch(cell):
        return cell
    if separator != ";" and _AMBIGUOUS_THOUSANDS.fullmatch(cell):
        raise BadInput(
            f"{location}: {cell} may be {cell.replace(',', '.')} or {cell.replace(',', '')}: write which"
        )
    return cell.replace(",", ".")


def _find_header(file: Path, columns: ColumnMapping) -> tuple[int, str]:
    """Return the header's line index and separator. It names the action, and more columns than a title."""
    lines = list(islice(read_lines(file), _MAX_HEADER_SEARCH_LINES))
    options = [
        (_rank_header(names, columns), len(list(filter(None, names))), -index, separator)
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
        for names in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if line.strip(f"{_SEPARATORS} \n")
    ]
    if not options:
        raise BadInput(f"{file} has no steps")
    action_headers = [option for option in options if option[0]]
    first_line = [option for option in options if option[2] == options[0][2] and option[1] > 1]
    *_, negated_index, separator = max(action_headers or first_line or options, key=lambda option: option[:3])
    if title := " ".join(" ".join(lines[:-negated_index]).split()).strip(_SEPARATORS + " "):
        columns.log_once(f"Not read in {file}, above the header: {title:.100}")
    return -negated_index, separator


def _rank_header(names: list[str], columns: ColumnMapping) -> int:
    """Return 0 if `names` has no action, 1 for an alias that a title may hold too, and 2 for `action`."""
    action_names = columns.find_candidates(tuple(names)).get("action")
    if not action_names:
        return 0
    return 2 if action_names[0].lower().startswith("action") else 1


def _has_literal_quotes(file: Path, header_index: int) -> bool:
    """Return whether each line of a TSV file is a complete row only if quotes are ordinary characters."""
    tab_count = None
    has_stray_quote = False
    for line in filter(str.strip, islice(read_lines(file), header_index, None)):
        if line.count("\t") != (tab_count := tab_count or line.count("\t")):
            return False
        try:
            if '"' in line:
                cells = next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
                has_stray_quote |= len(cells) != tab_count + 1
        except csv.Error:
            has_stray_quote = True
    return has_stray_quote


def _split_records(file: Path, header_index: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    is_unquoted = separator == "\t" and _has_literal_quotes(file, header_index)
    reader = csv.reader(
        islice(read_lines(file), header_index, None),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    location = f"{file}, line {header_index + 1}"
    try:
        for cells in reader:
            yield location, [cell.strip() for cell in cells]
            location = f"{file}, line {header_index + reader.line_num + 1}"
    except csv.Error as error:
        raise BadInput(f"{location} has a quote that is unclosed or out of place ({error})") from error
