"""An experiment's plot: one row of panels per table, and one panel per metric."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wormi_ray.experiments.cells import Estimate, TableCell, group_cells, list_metric_names
from wormi_ray.storage.atomic import replace_atomically

_MISSING_ESTIMATE = Estimate(value=math.nan)


def plot_tables(tables: Mapping[str, Sequence[TableCell]], file: Path) -> None:
    """Plot `tables`, which maps titles to cells, to the PNG `file`."""
    heights = [3 if _is_curve(cells) else 1 + 0.2 * len(cells) for cells in tables.values()]
    figure = Figure((12, sum(heights)), layout="constrained")
    subfigures: Any = figure.subfigures(len(tables), squeeze=False, height_ratios=heights)
    for (subfigure,), (title, cells) in zip(subfigures, tables.items(), strict=True):
        _draw_table(subfigure, title, cells)
    with replace_atomically(file) as staging_path:
        figure.savefig(staging_path, format="png", dpi=90)


def _draw_table(subfigure: Any, title: str, cells: Sequence[TableCell]) -> None:
    metric_names = list_metric_names(cells)
    is_curve = _is_curve(cells)
    (panels,) = subfigure.subplots(1, len(metric_names), squeeze=False, sharey=not is_curve)
    for axes, metric_name in zip(panels, metric_names, strict=True):
        (_draw_curves if is_curve else _draw_bars)(axes, cells, metric_name)
    if any(estimate.published is not None for cell in cells for estimate in cell.figures.values()):
        panels[-1].plot([], [], "kD", markerfacecolor="white", markersize=5, label="published")
    panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    subfigure.suptitle(title, fontsize=10)


def _is_curve(cells: Sequence[TableCell]) -> bool:
    return all(cell.row.isdigit() for cell in cells)


def _extract_series(
    cells: Sequence[TableCell], metric_name: str
) -> tuple[list[float], list[list[float]], list[float]]:
    """Return a metric's values, its lower and upper error bar lengths, and the published values."""
    estimates = [cell.figures.get(metric_name, _MISSING_ESTIMATE) for cell in cells]
    error_bars = [
        [abs(estimate.interval[end] - estimate.value) if estimate.interval else 0 for estimate in estimates]
        for end in (0, 1)
    ]
    published = [math.nan if estimate.published is None else estimate.published for estimate in estimates]
    return [estimate.value for estimate in estimates], error_bars, published


def _draw_curves(axes: Axes, cells: Sequence[TableCell], metric_name: str) -> None:
    for column, column_cells in group_cells(cells, lambda cell: cell.column).items():
        positions = [int(cell.row) for cell in column_cells]
        values, error_bars, published = _extract_series(column_cells, metric_name)
        line = axes.errorbar(positions, values, error_bars, marker="o", capsize=2, label=column)
        axes.plot(positions, published, "D:", color=line[0].get_color(), markerfacecolor="none")
    axes.set_ylabel(metric_name)


def _draw_bars(axes: Axes, cells: Sequence[TableCell], metric_name: str) -> None:
    rows = list(group_cells(cells, lambda cell: cell.row))
    columns = group_cells(cells, lambda cell: cell.column)
    height = 0.8 / len(columns)
    for index, (column, column_cells) in enumerate(columns.items()):
        positions = [rows.index(cell.row) - 0.4 + (index + 0.5) * height for cell in column_cells]
        values, error_bars, published = _extract_series(column_cells, metric_name)
        axes.barh(positions, values, height, xerr=error_bars, label=column, error_kw={"linewidth": 0.8})
        axes.plot(published, positions, "kD", markerfacecolor="white", markersize=5)
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(metric_name)
