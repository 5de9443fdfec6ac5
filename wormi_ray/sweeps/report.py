"""A sweep's report: a table of trials, best first, and a scatter plot for each setting."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wormi_ray.reports.rendering import templates
from wormi_ray.storage.atomic import write_text
from wormi_ray.sweeps.config import ParameterSpace, SweepConfig
from wormi_ray.sweeps.scoring import get_metric, select_metric
from wormi_ray.sweeps.trial_store import Trial


def build_rows(sweep: SweepConfig, trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Return a table row for each of `trials`: its values, its status and its last round's metrics."""
    return [
        {
            "values": {key: trial.values[key] for key in sweep.space},
            "status": trial.error or ("complete" if len(trial.rounds) == sweep.rounds else "stopped early"),
            **(trial.rounds[-1].model_dump(exclude={"round", "score"}) if trial.rounds else {}),
        }
        for trial in trials
    ]


def format_trial(sweep: SweepConfig, trial: Trial) -> str:
    """Format the values of `trial` and its metric or error as one line."""
    settings = " ".join(f"{key}={format_value(value)}" for key, value in trial.values.items())
    if not trial.rounds:
        return f"{settings}: {trial.error}"
    metrics = trial.rounds[-1]
    metric = select_metric(sweep.metric, [trial])
    return f"{settings}: {metric} {get_metric(metrics, metric):.3g} over {metrics.episodes} episodes"


def format_value(value: Any) -> str:
    """Format a setting's `value` for display."""
    return (
        f"{value:.3g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )


def write_report(sweep: SweepConfig, trials: Sequence[Trial], output_directory: Path) -> None:
    """Write `trials.csv` and `report.html` to `output_directory`. `trials` are sorted best first."""
    rows = build_rows(sweep, trials)
    flat_rows = [row["values"] | {key: cell for key, cell in row.items() if key != "values"} for row in rows]
    writer = csv.DictWriter(text := io.StringIO(), list(flat_rows[0]))
    writer.writeheader()
    writer.writerows({key: _escape_formula(cell) for key, cell in row.items()} for row in flat_rows)
    write_text(output_directory / "trials.csv", text.getvalue())
    metric = select_metric(sweep.metric, trials)
    scored_rows = [
        row
        for row, trial in zip(rows, trials, strict=True)
        if trial.rounds and get_metric(trial.rounds[-1], metric) is not None
    ]
    low, high = (reduce((row[metric] for row in scored_rows), default=0) for reduce in (min, max))
    page = templates.get_template("sweep.html").render(
        name=output_directory.name,
        sweep=sweep,
        metric=metric,
        has_success=any(row.get("success_rate") is not None for row in rows),
        rows=rows,
        format_value=format_value,
        levels=[low + (high - low) * fraction for fraction in (0, 0.5, 1)],
        plots={
            key: {
                "ticks": [
                    (_compute_position(parameter, value), format_value(value)) for value in parameter.examples
                ],
                "dots": [
                    (
                        _compute_position(parameter, row["values"][key]),
                        (row[metric] - low) / (high - low or 1),
                        row,
                    )
                    for row in scored_rows
                ],
            }
            for key, parameter in sweep.space.items()
        },
    )
    write_text(output_directory / "report.html", page)


def _compute_position(parameter: ParameterSpace, value: Any) -> float:
    """Return the position of `value` on the axis of `parameter`, from 0 to 1."""
    if parameter.values:
        return (parameter.values.index(value) + 0.5) / len(parameter.values)
    low, high, value = (
        math.log(number) if parameter.log else number for number in (*parameter.examples, value)
    )
    return 0.05 + 0.9 * (value - low) / (high - low)


def _escape_formula(cell: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
