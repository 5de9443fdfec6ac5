"""An experiment's cells as Markdown tables."""

from collections.abc import Sequence

from wormi_ray.experiments.cells import Estimate, TableCell, group_cells, list_metric_names
from wormi_ray.storage.metadata import VersionedMetadata


class ExperimentResults(VersionedMetadata):
    """The cells that an experiment has measured so far, with its command and protocol."""

    name: str
    command: str
    protocol: str
    cluster: str
    complete: bool = False
    cells: list[TableCell] = []

    def group_by_table(self) -> dict[str, list[TableCell]]:
        """Group the cells by table title."""
        return group_cells(self.cells, lambda cell: cell.table)

    def render_markdown(self) -> str:
        """Render the protocol and all tables as a Markdown document."""
        header = [
            f"# {self.name}",
            f"`{self.command}`, on {self.cluster}." + ("" if self.complete else " Unfinished."),
            self.protocol,
        ]
        return (
            "\n\n".join(
                [
                    *header,
                    *(
                        f"## {title}\n\n{_format_table(cells)}"
                        for title, cells in self.group_by_table().items()
                    ),
                ]
            )
            + "\n"
        )


def _format_table(cells: Sequence[TableCell]) -> str:
    columns = list(group_cells(cells, lambda cell: cell.column))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for row, row_cells in group_cells(cells, lambda cell: cell.row).items():
        text_by_column = {cell.column: _format_cell(cell) for cell in row_cells}
        lines.append([row, *(text_by_column.get(column, "") for column in columns)])
    min_samples = min(cell.samples for cell in cells)
    max_samples = max(cell.samples for cell in cells)
    caption = f"Each cell: {' / '.join(list_metric_names(cells))}, from {min_samples}"
    if max_samples > min_samples:
        caption += f" to {max_samples}"
    caption += " samples." if max_samples > 1 else " sample."
    caption += " The 95% interval is in round brackets, and the paper's figure in square ones."
    if any(cell.lost_episodes for cell in cells):
        caption += (
            " An episode that is lost to a simulator fault counts as a failure, with the lowest return."
        )
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _format_cell(cell: TableCell) -> str:
    estimates = [
        _format_estimate(estimate, index == 0) for index, estimate in enumerate(cell.figures.values())
    ]
    parts = [" / ".join(estimates)]
    if cell.by_seed:
        parts.append(f"success by seed {', '.join(map(_format_number, cell.by_seed))}")
    if cell.lost_episodes:
        parts.append(f"**{cell.lost_episodes} lost to a simulator fault**")
    return "; ".join(parts)


def _format_estimate(estimate: Estimate, with_interval: bool) -> str:
    interval = (
        f" ({' to '.join(map(_format_number, estimate.interval))})"
        if estimate.interval and with_interval
        else ""
    )
    return (
        _format_number(estimate.value)
        + interval
        + ("" if estimate.published is None else f" [{_format_number(estimate.published)}]")
    )


def _format_number(value: float) -> str:
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3g}" if 1e-9 < abs(value) < 1 else f"{value:.1f}"
