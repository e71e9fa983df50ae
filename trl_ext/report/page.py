"""Writing the report."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import Any

import jinja2

from .charts import charts, colour_of
from .diagnosis import FEWEST_POINTS, diagnose, points, quarter
from .record import read_run


def write_report(runs: Sequence[str | Path], output: str | Path = "report.html") -> None:
    """Write one self-contained HTML page that overlays `runs`, each an output folder or a checkpoint."""
    records = [read_run(run) for run in runs]
    for record in records:
        if not record.log:
            raise ValueError(f"{record.name} has logged nothing yet. It will after `logging_steps` steps.")
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    environment.globals.update(colour_of=colour_of, diagnose=diagnose, quarter=quarter, shades=_shades)
    environment.globals.update(points=points, fewest_points=FEWEST_POINTS)
    environment.filters["number"] = lambda value: f"{value:.3g}" if value is not None and isfinite(value) else ""
    page = environment.get_template("page.html").render(charts=list(charts(records)), runs=records)
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_text(page, encoding="utf-8")


def _shades(rollout: dict[str, Any], key: str) -> list[list[str]]:
    """For each token of each sample, blue above 0 and orange below, as strong as it is large within the rollout."""
    rows = [sample[key] or [0.0] * len(sample["tokens"]) for sample in rollout["samples"]]
    rows = [[value if isfinite(value) else 0.0 for value in row] for row in rows]
    largest = max((abs(value) for row in rows for value in row), default=0.0) or 1.0
    return [
        [f"rgb({'37 99 235' if value > 0 else '234 88 12'} / {abs(value) / largest * 0.55:.2f})" for value in row]
        for row in rows
    ]
