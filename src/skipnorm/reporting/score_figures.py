"""Figures of final scores."""

from dataclasses import replace
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from skipnorm.reporting.baseline import spell
from skipnorm.reporting.collect import RATE, show, sort_key
from skipnorm.reporting.sentences import statuses, title
from skipnorm.reporting.statistics import rate_sensitivity
from skipnorm.reporting.styles import MOST_NAMED, Styles, add_legend, in_units, label
from skipnorm.reporting.tuning import tune
from skipnorm.reporting.verdicts import Comparison

MOST_RANKED = 60


def ranking(comparison: Comparison, styles: Styles) -> Figure:
    """From the top down: the difference that each verdict rests on, and the validation score that ranks it."""
    verdicts, metric = comparison.verdicts[:MOST_RANKED], comparison.metric
    ranked = replace(metric, name=metric.on("val"))
    figure = Figure(figsize=(9, 1.5 + 0.22 * len(verdicts)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = {left: [v.difference for v in verdicts], right: [v.tuning.best.score(ranked) for v in verdicts]}
    for suffix, marker, name in (("", "|", "one seed"), ("_batch_statistics", "x", "with each batch's own statistics")):
        seeds = [(x, y) for y, v in enumerate(verdicts) for x in v.tuning.best.by_seed(ranked.name + suffix).values()]
        if seeds:
            right.plot(*np.transpose(seeds), marker, color="black", markersize=5, label=name, zorder=3)
    left.axvspan(-comparison.margin, comparison.margin, color="0.9", zorder=0)
    left.axvline(0, color="black", linewidth=0.8)
    for (axes, estimates), unit in zip(panels.items(), (" pt", "%"), strict=True):
        low, high = _bulk([each.mean for each in estimates])
        for y, (verdict, each) in enumerate(zip(verdicts, estimates, strict=True)):
            colour = styles[verdict]["color"] if "label" in styles[verdict] else "0.45"
            axes.plot([each.low, each.mean, each.high], [y] * 3, marker="o", markevery=[1], markersize=5, color=colour)
            if each.mean < low or each.mean > high:
                side, at = ("left", low) if each.mean < low else ("right", high)
                axes.text(
                    at, y, each.show(metric, interval=False), ha=side, va="center", size="small", backgroundcolor="w"
                )
        axes.set_xlim(*np.clip(axes.get_xlim(), low, high))
        in_units(axes.xaxis, metric, unit)
        axes.grid(alpha=0.3)
    left.set(title=f"{title(metric).capitalize()} less the baseline's", ylim=(len(verdicts) - 0.5, -0.5))
    left.set_yticks(range(len(verdicts)), [label(verdict.name) for verdict in verdicts])
    right.set_title(title(ranked).capitalize())
    add_legend(figure)
    return figure


def cost(comparison: Comparison, styles: Styles) -> Figure:
    metric, figure = comparison.metric, Figure(figsize=(7, 4.2), layout="constrained")
    axes, means = figure.subplots(), []
    for verdict, style in styles.items():
        score, seconds = verdict.tuning.best.score(metric), verdict.tuning.best.cost("train_seconds")
        if score.count and verdict.word != "not comparable":
            fill = "full" if style.get("linestyle", "-") == "-" else "none"  # dashes do not show in a short interval
            axes.plot(
                [seconds] * 3, [score.low, score.mean, score.high], marker="o", markevery=[1], fillstyle=fill, **style
            )
            place = str(comparison.verdicts.index(verdict) + 1)
            axes.annotate(place, (seconds, score.mean), (5, 2), textcoords="offset points", fontsize="x-small")
            means.append(score.mean)
    axes.set(xlabel="seconds of training", ylabel=title(metric), xlim=(0, 1.05 * axes.get_xlim()[1]))
    _zoom(axes, means)
    in_units(axes.yaxis, metric)
    axes.grid(alpha=0.3)
    add_legend(figure)
    return figure


def heatmap(comparison: Comparison) -> Figure:
    study, monitor = comparison.study, comparison.study.monitor
    across = RATE if RATE in study.keys else study.keys[-1]
    if across in comparison.baseline.tuning.values:
        rows = {spell(each.values): each.variants for each in tune(study, [key for key in study.keys if key != across])}
    else:
        rows = {v.name: list(v.tuning.trials.values()) or v.tuning.variants for v in comparison.verdicts[:MOST_RANKED]}
    columns = sorted({variant.values[across] for variant in study.variants}, key=sort_key)
    cells = {(y, columns.index(v.values[across])): v for y, variants in enumerate(rows.values()) for v in variants}
    scores = np.full((len(rows), len(columns)), np.nan)
    for cell, variant in cells.items():
        scores[cell] = variant.score(monitor).mean
    figure = Figure(figsize=(4.5 + 0.8 * len(columns), 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(scores, aspect="auto", cmap="viridis" if monitor.sign > 0 else "viridis_r")
    low, high = _bulk(scores.ravel().tolist())
    image.set_clim(*np.clip(image.get_clim(), low, high))
    shades = np.asarray(image.norm(scores))
    for (y, x), variant in cells.items():
        score, dark = variant.score(monitor), monitor.sign * (shades[y, x] - 0.5) < 0.1
        text = score.show(monitor, interval=False) + f" ({score.count} ok)" * (score.count < len(variant.runs))
        style = {"ha": "center", "va": "center", "fontsize": "small", "color": "white" if dark else "black"}
        axes.text(x, y, text if score.count else statuses(variant), style).set_in_layout(False)
    axes.set_xticks(range(len(columns)), map(show, columns))
    axes.set_yticks(range(len(rows)), map(label, rows))
    axes.set(xlabel=across, title=title(monitor).capitalize())
    in_units(
        figure.colorbar(image, aspect=10 + len(rows), extend="both" if high < np.inf else "neither").ax.yaxis, monitor
    )
    return figure


def rates(comparison: Comparison, styles: Styles) -> Figure:
    study, figure = comparison.study, Figure(figsize=(7, 4.2), layout="constrained")
    firsts = [run.result.history[0].get("train/loss") for v in study.variants for run in v.runs if run.result.history]
    initial = float(np.median([loss for loss in firsts if loss is not None] or [np.inf]))
    axes, tried, every = figure.subplots(), set(), []
    looks = {verdict.tuning.best.runs[0].folder: style for verdict, style in styles.items()}
    for name, tuning in comparison.over_rates.items():
        losses = [  # a diverged run has no score, and counts as no better than untrained
            fmean(min(run.result.metrics.get("val/loss") or initial, initial) for run in variant.runs)
            for variant in tuning.trials.values()
        ]
        style = looks[tuning.best.runs[0].folder]
        if losses and "label" in style:
            style = style | {"label": f"{label(name)} ({rate_sensitivity(losses, initial):.3f})", "marker": "."}
        axes.plot(list(tuning.trials), losses, **style)
        tried |= set(tuning.trials)
        every += losses
    axes.set(xscale="log", xlabel="learning rate", ylabel="validation loss, at most the untrained")
    _zoom(axes, every if len(styles) > MOST_NAMED else [])
    axes.set_xticks(sorted(tried), map(show, sorted(tried)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    add_legend(figure, "In brackets: the sensitivity to the rate")
    return figure


def _zoom(axes: Axes, scores: list[float]) -> None:
    low, high = _bulk(scores)
    axes.set_ylim(*np.clip(axes.get_ylim(), low, high))
    if beyond := sum(not low <= score <= high for score in scores):
        axes.set_title(f"Points off the scale: {beyond}")


def _bulk(scores: list[float]) -> tuple[float, float]:
    """The range of a crowd without its outliers, by Tukey's far fences: a collapse must not hide small differences."""
    known = [score for score in scores if np.isfinite(score)]
    lower, upper = np.quantile(known, [0.25, 0.75]) if len(known) > MOST_NAMED else (0, 0)
    return (lower - 3 * (upper - lower), upper + 3 * (upper - lower)) if upper > lower else (-np.inf, np.inf)
