"""A study's figures. Lines are means over seeds, and bands run from the lowest seed to the highest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from skipnorm.diagnostics.figures import line_style, plotted_values, powers_of_ten
from skipnorm.reporting.collect import Run, Study, Variant, show, sort_key
from skipnorm.reporting.statistics import estimate, rate_sensitivity

RATE = "optim.lr"
Curve = Iterable[tuple[float, float]]


def draw_all(study: Study) -> Iterator[tuple[str, str, Figure]]:
    """Each figure that these runs allow: its file name, its caption, and the figure."""
    runs = [run for variant in study.variants for run in variant.runs]
    if any(run.result.history for run in runs):
        yield "curves", "Training loss and validation accuracy", _curves(study)
    if any(run.profiles for run in runs):
        yield "depth", "Gradient and activation by depth. A line breaks where it underflowed", _depth(study)
    if len(study.keys) >= 2 and any(run.result.metrics for run in runs):
        yield "heatmap", "Mean validation accuracy, in percent", _heatmap(study)
    if RATE in study.keys and any(run.result.history for run in runs):
        yield "rates", "Learning-rate sensitivity: the mean loss over all rates, less the best", _rates(study)


def _curves(study: Study) -> Figure:
    def curve(name: str) -> Callable[[Run], Curve]:
        return lambda run: [(point["step"], point[name]) for point in run.result.history if point.get(name) is not None]

    figure, (loss, accuracy) = _panels(2, len(study.variants))
    _plot_variants(loss, study, curve("train/loss"), title="Training loss", xlabel="step")
    _plot_variants(accuracy, study, curve("val/acc"), title="Validation accuracy", xlabel="step")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    if loss.get_ylim()[1] > 10:  # a run that blows up must not flatten the others
        loss.set_yscale("log")
    return _with_legend(figure, loss)


def _depth(study: Study) -> Figure:
    def profile(measure: str, when: int) -> Callable[[Run], Curve]:
        return lambda run: enumerate(plotted_values(list(run.profiles.values())[when], measure)) if run.profiles else []

    figure, panels = _panels(3, len(study.variants))
    shown = {
        "Gradient norm, first step": profile("grad_norm", 0),
        "Gradient norm, last step": profile("grad_norm", -1),
        "RMS of the stream, last step": profile("activation_rms", -1),
    }
    for axes, (title, curve) in zip(panels, shown.items(), strict=True):
        _plot_variants(axes, study, curve, title=title, xlabel="block")
        powers_of_ten(axes.yaxis)
    return _with_legend(figure, panels[0])


def _heatmap(study: Study) -> Figure:
    across = RATE if RATE in study.keys else study.keys[-1]
    rows = _series(study, across)
    columns = sorted({variant.values[across] for variant in study.variants}, key=sort_key)
    figure = Figure(figsize=(5 + 0.9 * len(columns), 1.2 + 0.4 * len(rows)), layout="constrained")
    axes, scores = figure.subplots(), np.full((len(rows), len(columns)), np.nan)
    labels = {}
    for row, variants in enumerate(rows.values()):
        for variant in variants:
            cell, score = (row, columns.index(variant.values[across])), estimate(variant.by_seed("val/acc").values())
            scores[cell] = 100 * score.mean
            partial = f"\n{score.count} of {len(variant.runs)}" if score.count < len(variant.runs) else ""
            labels[cell] = f"{scores[cell]:.1f}{partial}" if score.count else variant.runs[0].result.status
    axes.imshow(scores, aspect="auto", cmap=colormaps["viridis"].with_extremes(bad="lightgrey"))
    for cell, label in labels.items():
        dark = scores[cell] < np.nanmin(scores) + 0.6 * (np.nanmax(scores) - np.nanmin(scores)) + 1e-9
        axes.text(*cell[::-1], label, ha="center", va="center", color="white" if dark else "black", fontsize="small")
    axes.set_xticks(range(len(columns)), map(show, columns))
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel=across, title="Validation accuracy (%)")
    return figure


def _rates(study: Study) -> Figure:
    first_losses = [run.result.history[0]["train/loss"] for v in study.variants for run in v.runs if run.result.history]
    initial = float(np.median([loss for loss in first_losses if loss is not None] or [np.inf]))
    series = _series(study, RATE)
    figure, (axes,) = _panels(1, 3 * len(series))
    for index, (label, variants) in enumerate(series.items()):
        finished = {v.values[RATE]: [run.result for run in v.runs if run.result.finished] for v in variants}
        # A diverged run has no score, and counts as no better than untrained.
        losses = {
            rate: fmean(min(r.metrics.get("val/loss", initial), initial) for r in results)
            for rate, results in finished.items()
            if results
        }
        if losses:
            sensitivity, best = rate_sensitivity(list(losses.values()), initial), min(losses.values())
            axes.plot(
                list(losses),
                list(losses.values()),
                marker="o",
                label=f"{label}: sensitivity {sensitivity:.3f}, best loss {best:.3f}",
                **line_style(index),
            )
    rates = sorted({variant.values[RATE] for variant in study.variants})
    axes.set(xscale="log", xlabel="learning rate", title="Validation loss, capped at the untrained loss")
    axes.set_xticks(rates, map(show, rates))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    return _with_legend(figure, axes, columns=1)


def _series(study: Study, across: str) -> dict[str, list[Variant]]:
    """The variants that differ only in one key."""
    series = defaultdict(list)
    for variant in study.variants:
        series[Variant({key: value for key, value in variant.values.items() if key != across}, []).label].append(
            variant
        )
    return series


def _plot_variants(axes: Axes, study: Study, curve: Callable[[Run], Curve], **labels: Any) -> None:
    for index, variant in enumerate(study.variants):
        points = defaultdict(list)
        for x, y in (point for run in variant.runs for point in curve(run)):
            points[x].append(y)
        xs, style = sorted(points), line_style(index)
        low, mean, high = ([combine(points[x]) for x in xs] for combine in (np.min, np.mean, np.max))
        axes.plot(xs, mean, label=variant.label, marker="." if len(xs) <= 12 else "", **style)
        axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(**labels)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


def _panels(count: int, legend_entries: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(12 if count > 1 else 9, 4 + 0.22 * -(-legend_entries // 3)), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _with_legend(figure: Figure, axes: Axes, columns: int = 3) -> Figure:
    lines, labels = axes.get_legend_handles_labels()
    fitting = max(1, min(columns, 140 // max(map(len, labels), default=1)))
    figure.legend(lines, labels, loc="outside lower center", ncols=fitting, frameon=False, handlelength=3)
    return figure
