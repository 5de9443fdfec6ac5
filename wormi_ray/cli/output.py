"""Results formatted as tables. `--json` prints the same values."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from wormi_ray.utils.progress import sanitize_text


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under the headings in `columns`, or with no header if those are all empty."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        # Text keeps Rich from parsing a cell as markup.
        table.add_row(*(Text(sanitize_text(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)  # a pipe has no terminal width


def _format_number(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def _format_interval(bounds: Sequence[float | None] | None, spec: str) -> str | None:
    return " to ".join(format(bound, spec) for bound in bounds) if bounds and None not in bounds else None


def _print_known_columns(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` with a dash for each None, and without the columns that are None in every row."""
    indices = [index for index in range(len(columns)) if any(row[index] is not None for row in rows)]
    print_table(
        [columns[index] for index in indices],
        [["-" if row[index] is None else row[index] for index in indices] for row in rows],
    )


def print_metrics(metrics_by_split: Mapping[str, Any]) -> None:
    """Print a row for each split in `metrics_by_split`, and for each task type if it has several."""

    def format_row(name: str, metrics: Mapping[str, Any]) -> list[object]:
        return [
            name,
            metrics["episodes"],
            _format_number(metrics["success_rate"], ".1%"),
            _format_interval(metrics["success_interval"], ".0%"),
            _format_number(metrics["subgoal_rate"], ".1%"),
            _format_number(metrics["mean_steps"], ".1f"),
            _format_number(metrics["mean_return"], ".2f"),
            _format_interval(metrics.get("return_interval"), ".2f"),
        ]

    rows = []
    for split, metrics in metrics_by_split.items():
        has_overlap = metrics["protocol"].get("training_overlap")
        rows.append(format_row(f"{split} (overlaps training)" if has_overlap else split, metrics))
        if len(metrics["task_types"]) > 1:
            rows += [format_row(f"  {name}", values) for name, values in metrics["task_types"].items()]
    _print_known_columns(
        ["split", "episodes", "success", "95% interval", "sub-goals", "steps", "return", "95% interval"], rows
    )
    for line in _generate_notes(metrics_by_split):
        print(sanitize_text(line))


def _generate_notes(metrics_by_split: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that qualify the table of `metrics_by_split`."""
    for split, metrics in metrics_by_split.items():
        if overlap := metrics["protocol"].get("training_overlap"):
            yield f"{split} is not held out: it shares {overlap} of its tasks with the training data."
        penalty = "the lowest return" if metrics["success_rate"] is None else "a failure"
        for seed, cause in metrics.get("lost", {}).items():
            yield f"In {split}, the simulator failed at seed {seed}, which counts as {penalty}: {cause}"
    if unscored := [split for split, metrics in metrics_by_split.items() if metrics["success_rate"] is None]:
        yield (
            f"No success rate for {', '.join(unscored)}: no episode's info had won, is_success or success. "
            "The recipe's evaluation.success can state a rule."
        )
    if any("return_interval" not in metrics for metrics in metrics_by_split.values()):
        yield (
            "An earlier version measured these, and inferred success where info had no won: "
            "`wormi evaluate` measures them again."
        )


def print_predictions(metrics_by_name: Mapping[str, Any]) -> None:
    """Print a table for each dataset in `metrics_by_name`: its errors at the first and last step."""
    for name, metrics in metrics_by_name.items():
        horizon_steps = dict.fromkeys((1, metrics["horizon"]))
        measures = [key for key in ("ssim", "l1", "kl") if metrics["predictors"]["search"][key]]
        cells = [(measure, step) for measure in measures for step in horizon_steps]
        print_table(
            [name, *(f"{measure.upper()} at {step}" for measure, step in cells)],
            [
                [predictor, *(f"{curves[measure][step - 1]:#.3g}" for measure, step in cells)]
                for predictor, curves in metrics["predictors"].items()
            ],
        )


def print_results(description: Mapping[str, Any]) -> None:
    """Print the predictions, planner comparison and metrics in a run's `description`."""
    print_predictions(description.get("predictions", {}))
    if comparison := description.get("comparison"):
        print_metrics(
            {
                f"{name}: {split}": values
                for name, splits in comparison.items()
                for split, values in splits.items()
            }
        )
    if description.get("metrics"):
        print_metrics(description["metrics"])


def print_trials(result: Mapping[str, Any]) -> None:
    """Print a row for each trial in a sweep's `result`."""

    def format_row(trial: Mapping[str, Any]) -> list[object]:
        values = [f"{value:.3g}" if isinstance(value, float) else value for value in trial["values"].values()]
        return [
            *map(str, values),
            trial.get("episodes", trial["status"]),
            _format_number(trial.get("success_rate"), ".1%"),
            _format_number(trial.get("mean_steps"), ".1f"),
            _format_number(trial.get("mean_return"), ".2f"),
            _format_interval([trial.get("return_low"), trial.get("return_high")], ".2f"),
        ]

    _print_known_columns(
        [*result["trials"][0]["values"], "episodes", "success", "steps", "return", "95% interval"],
        [format_row(trial) for trial in result["trials"]],
    )


def print_world_models(library: Mapping[str, Any]) -> None:
    """Print a row for each world model in `library`, a result of `describe_library`."""
    if any(model["kind"] == "memory" for model in library.values()):
        rows = [
            [name, "implanted" if model["implanted"] else "recipe", model["episodes"], model["steps"]]
            for name, model in library.items()
        ]
        return print_table(["world model", "from", "episodes", "steps"], rows)
    objectives = ["behaviour", "dynamics", "affordance"]
    rows = [
        [
            name,
            "implanted" if model["implanted"] else "recipe",
            model["episodes"],
            *(
                f"{model['scores'][objective]['exact_match']:.0%}" if objective in model["scores"] else "-"
                for objective in objectives
            ),
        ]
        for name, model in library.items()
    ]
    print_table(["world model", "from", "episodes trained on", *objectives], rows)
    print("Scores are exact matches on held-out episodes. A dash: under 16 episodes, or none held out.")


def print_description(description: Mapping[str, Any]) -> None:
    """Print `description`, a result of `describe_path`."""
    scalars = {key: value for key, value in description.items() if not isinstance(value, dict)}
    print_table(
        ["", ""],
        [(key, f"{value:.2f}" if isinstance(value, float) else value) for key, value in scalars.items()],
    )
    if "world_models" in description:
        print_world_models(description["world_models"])
    print_results(description)
    if description.get("playable") is False:
        print("It is unfinished or its library is empty: `wormi run RUN/recipe.yaml` completes it.")
    if any(
        metrics["protocol"]["world_models"] != list(description["world_models"])
        for metrics in description.get("metrics", {}).values()
    ):
        print("The library has changed since these were measured: `wormi evaluate` plays it as it is.")
