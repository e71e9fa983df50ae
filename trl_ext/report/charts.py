"""The report's charts, as images that need nothing outside the page."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .record import SAMPLED, RunRecord

_MOST_POINTS = 300
_PHASES = ("#264653", "#2a9d8f", "#e9c46a", "#e76f51", "#8d99ae", "#9b5de5", "#d4d4d4", "#7f5539")


@dataclass
class Chart:
    title: str
    image: str  # a data URL


def colour_of(index: int) -> str:
    return to_hex(f"C{index}")


def charts(runs: list[RunRecord]) -> Iterator[Chart]:
    """Each chart for which some run has data."""
    for title, key, over in [
        ("Reward", "reward", "step"),
        ("Score without demonstrations", SAMPLED, "step"),
        ("KL to the reference", "objective/kl", "step"),
        ("Reward against KL", "reward", "objective/kl"),
        ("Entropy", "entropy", "step"),
        ("Completion length", "completions/mean_length", "step"),
        ("EOS rate", "eos_rate", "step"),
        ("Explained variance", "value/explained_variance", "step"),
        ("Value loss", "loss/value", "step") if any(run.is_online for run in runs) else ("Loss", "loss", "step"),
        ("Preference accuracy", "rewards/accuracies", "step"),
    ]:
        if any(run.curve(key, over)[0] or _held_out(run, key, over)[0] for run in runs):
            yield Chart(title, _image(_curves(runs, key, over)))
    if any(key.startswith("time/") for run in runs for entry in run.log for key in entry):
        yield Chart("Time per phase", _image(_phases(runs)))


def _axes() -> Axes:
    axes = Figure(figsize=(4.2, 2.7), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _curves(runs: list[RunRecord], key: str, over: str) -> Axes:
    axes = _axes()
    for index, run in enumerate(runs):
        xs, ys = (_averaged(values) for values in run.curve(key, over))
        is_dotted = over != "step" or len(xs) == 1
        axes.plot(xs, ys, "." if is_dotted else "-", color=colour_of(index), linewidth=1.4)
        axes.plot(*_held_out(run, key, over), "D", color=colour_of(index), markerfacecolor="white", markersize=5)
    axes.set_xlabel("step" if over == "step" else "KL")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=over == "step"))
    if key == "eos_rate":
        axes.set_ylim(-0.03, 1.03)
    if key == "value/explained_variance":  # one bad rollout may lie far below
        axes.set_ylim(max(axes.get_ylim()[0], -1), 1)
    return axes


def _held_out(run: RunRecord, key: str, over: str) -> tuple[list[float], list[float]]:
    return run.curve(f"eval_{key}", over if over == "step" else f"eval_{over}")


def _averaged(values: list[float]) -> list[float]:
    size = ceil(len(values) / _MOST_POINTS) or 1
    return [fmean(values[start : start + size]) for start in range(0, len(values), size)]


def _phases(runs: list[RunRecord]) -> Axes:
    axes, ends = _axes(), [0.0] * len(runs)
    phases = dict.fromkeys(key for run in runs for entry in run.log for key in entry if key.startswith("time/"))
    for index, key in enumerate(phases):
        timed = [[entry for entry in run.log if any(name in entry for name in phases)] for run in runs]
        seconds = [fmean([entry.get(key) or 0.0 for entry in entries] or [0.0]) for entries in timed]
        axes.barh(
            range(len(runs)), seconds, 0.6, ends, label=key.removeprefix("time/"), color=_PHASES[index % len(_PHASES)]
        )
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    axes.set_yticks(range(len(runs)), [f"run {index + 1}" for index in range(len(runs))])
    for index, label in enumerate(axes.get_yticklabels()):
        label.set_color(colour_of(index))
    axes.invert_yaxis()
    axes.set_xlabel("seconds for each step")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return axes


def _image(axes: Axes) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
