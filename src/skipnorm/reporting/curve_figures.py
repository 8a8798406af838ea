"""Figures along steps or depth. Bands run from the lowest seed to the highest."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, median

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from skipnorm.diagnostics.figures import plotted_values, powers_of_ten
from skipnorm.reporting.collect import Run
from skipnorm.reporting.styles import Styles, add_legend, in_units
from skipnorm.runs import Monitor

Curve = Callable[[Run], Iterable[tuple[float, float]]]
PROFILES = {
    "Weights' gradient, first step": ("grad_norm", 0),
    "Weights' gradient, last step": ("grad_norm", -1),
    "RMS of the stream, last step": ("activation_rms", -1),
}


def by_step(styles: Styles, monitor: Monitor) -> Figure:
    def curve(name: str) -> Curve:
        return lambda run: [(point["step"], point[name]) for point in run.result.history if point.get(name) is not None]

    shown = {"Training loss": curve("train/loss"), f"Validation {monitor.title}": curve(monitor.name)}
    figure = _panels(styles, shown, xlabel="step")
    in_units(figure.axes[1].yaxis, monitor)
    if figure.axes[0].get_ylim()[1] > 10:  # a run that blows up must not flatten the others
        figure.axes[0].set_yscale("log")
    return figure


def by_difficulty(styles: Styles, monitor: Monitor) -> Figure | None:
    """For a task that also gives its metric for each value of something, as in `test/acc_hop_3`."""
    pattern = re.compile(rf"{monitor.on('test')}_([a-z]+)_(\d+)")

    def parts(run: Run) -> list[tuple[str, int, float]]:
        found = ((pattern.fullmatch(name), value) for name, value in run.result.metrics.items() if value is not None)
        return [(match[1], int(match[2]), value) for match, value in found if match]

    unit = next((part[0] for verdict in styles for run in verdict.tuning.best.runs for part in parts(run)), None)
    if unit is None:
        return None
    figure = _panels(styles, {f"Test {monitor.title}": lambda run: [part[1:] for part in parts(run)]}, f"{unit}s")
    in_units(figure.axes[0].yaxis, monitor)
    return figure


def exponents(run: Run, measure: str, when: int) -> np.ndarray:
    return plotted_values(list(run.profiles.values())[when], measure) if run.profiles else np.zeros(0)


def by_depth(styles: Styles) -> Figure:
    def curve(measure: str, when: int) -> Curve:
        return lambda run: enumerate(exponents(run, measure, when))

    def middle(powers: list[float]) -> float:  # of the values themselves, as in summary.csv
        return np.log10(median([10**power for power in powers if not np.isnan(power)] or [np.nan]))

    figure = _panels(styles, {title: curve(*which) for title, which in PROFILES.items()}, "block", middle)
    for axes in figure.axes:
        powers_of_ten(axes.yaxis)
    return figure


def _panels(styles: Styles, shown: dict[str, Curve], xlabel: str, average: Callable = fmean) -> Figure:
    figure = Figure(figsize=(5 + 1.7 * len(shown), 3.4), layout="constrained")
    for axes, (title, curve) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown.items(), strict=True):
        for verdict, style in styles.items():
            points = defaultdict(list)
            for x, y in (point for run in verdict.tuning.best.averaged for point in curve(run)):
                points[x].append(y)
            xs = sorted(points)
            low, middle, high = ([combine(points[x]) for x in xs] for combine in (min, average, max))
            if "label" in style:
                axes.plot(xs, middle, marker="." * (len(xs) <= 12), **style)
                axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
            else:  # the crowd does not stretch the scale
                axes.add_artist(Line2D(xs, middle, **style))
        axes.set(title=title, xlabel=xlabel)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    add_legend(figure)
    return figure
