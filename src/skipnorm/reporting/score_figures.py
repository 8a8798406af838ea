"""Figures of final scores."""

from dataclasses import replace
from statistics import fmean

import numpy as np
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
    """From the top down: the validation score, and beside it the difference that the verdict rests on."""
    verdicts, metric, margin = comparison.verdicts[:MOST_RANKED], comparison.metric, comparison.margin
    ranked = replace(metric, name=metric.on("val"))
    figure = Figure(figsize=(9, 1.5 + 0.22 * len(verdicts)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for y, verdict in enumerate(verdicts):
        colour = styles[verdict]["color"] if "label" in styles[verdict] else "0.45"
        for axes, each in ((left, verdict.tuning.best.score(ranked)), (right, verdict.difference)):
            axes.plot([each.low, each.mean, each.high], [y] * 3, marker="o", markevery=[1], markersize=5, color=colour)
    for suffix, marker, name in (("", "|", "one seed"), ("_batch_statistics", "x", "with each batch's own statistics")):
        seeds = [(x, y) for y, v in enumerate(verdicts) for x in v.tuning.best.by_seed(ranked.name + suffix).values()]
        if seeds:
            left.plot(*np.transpose(seeds), marker, color="black", markersize=5, label=name)
    right.axvspan(-margin, margin, color="0.9", zorder=0)
    right.axvline(0, color="black", linewidth=0.8)
    if max(map(abs, right.get_xlim())) > 50 * margin > 0:  # a collapse must not hide the small differences
        right.set_xscale("symlog", linthresh=0.1)
    left.set(title=title(ranked).capitalize(), ylim=(len(verdicts) - 0.5, -0.5))
    left.set_yticks(range(len(verdicts)), [label(verdict.name) for verdict in verdicts])
    right.set_title(f"{title(metric).capitalize()} less the baseline's")
    for axes, unit in ((left, "%"), (right, " pt")):
        in_units(axes.xaxis, metric, unit)
        axes.grid(alpha=0.3)
    add_legend(figure)
    return figure


def cost(comparison: Comparison, styles: Styles) -> Figure:
    metric, figure = comparison.metric, Figure(figsize=(7, 4.2), layout="constrained")
    axes, means = figure.subplots(), []
    for verdict, style in styles.items():
        score, seconds = verdict.tuning.best.score(metric), verdict.tuning.best.cost("train_seconds")
        if score.count and verdict.word != "not comparable":
            axes.plot([seconds] * 3, [score.low, score.mean, score.high], marker="o", markevery=[1], **style)
            place = str(comparison.verdicts.index(verdict) + 1)
            axes.annotate(place, (seconds, score.mean), (5, 2), textcoords="offset points", fontsize="x-small")
            means.append(score.mean)
    axes.set(xlabel="seconds of training", ylabel=title(metric))
    if beyond := sum(not low <= mean <= high for low, high in [_bulk(means)] for mean in means):
        axes.set(ylim=_bulk(means), title=f"Off the scale: {beyond}")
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
    if (known := scores[np.isfinite(scores)]).size:
        image.set_clim(np.clip(_bulk(list(known)), known.min(), known.max()))
    for (y, x), variant in cells.items():
        score, dark = variant.score(monitor), monitor.sign * (image.norm(scores[y, x]) - 0.5) < 0.1
        text = replace(score, low=np.nan).show(monitor) + f" ({score.count}/{len(variant.runs)})" * (
            score.count < len(variant.runs)
        )
        style = {"ha": "center", "va": "center", "fontsize": "small", "color": "white" if dark else "black"}
        axes.text(x, y, text if score.count else statuses(variant), style).set_in_layout(False)
    axes.set_xticks(range(len(columns)), map(show, columns))
    axes.set_yticks(range(len(rows)), map(label, rows))
    axes.set(xlabel=across, title=title(monitor).capitalize())
    in_units(figure.colorbar(image, aspect=10 + len(rows)).ax.yaxis, monitor)
    return figure


def rates(comparison: Comparison, styles: Styles) -> Figure:
    study, figure = comparison.study, Figure(figsize=(7, 4.2), layout="constrained")
    firsts = [run.result.history[0].get("train/loss") for v in study.variants for run in v.runs if run.result.history]
    initial = float(np.median([loss for loss in firsts if loss is not None] or [np.inf]))
    looks = {verdict.tuning.best.runs[0].folder: style for verdict, style in styles.items()}
    axes, tried = figure.subplots(), set()
    for tuning in filter(lambda tuning: tuning.trials, tune(study, [key for key in study.keys if key != RATE])):
        losses = [  # a diverged run has no score, and counts as no better than untrained
            fmean(min(run.result.metrics.get("val/loss") or initial, initial) for run in variant.runs)
            for variant in tuning.trials.values()
        ]
        style = dict(looks[tuning.best.runs[0].folder])
        if "label" in style:
            name = style["label"] if RATE not in comparison.baseline.tuning.values else label(spell(tuning.values))
            style |= {"label": f"{name} ({rate_sensitivity(losses, initial):.3f})", "marker": "."}
        axes.plot(list(tuning.trials), losses, **style)
        tried |= set(tuning.trials)
    axes.set(xscale="log", xlabel="learning rate", title="Validation loss, capped at the untrained loss")
    axes.set_xticks(sorted(tried), map(show, sorted(tried)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    add_legend(figure, "In brackets: the sensitivity to the rate")
    return figure


def _bulk(scores: list[float]) -> tuple[float, float]:
    """The range without a crowd's outliers, by Tukey's far fences."""
    if len(scores) <= MOST_NAMED:
        return -np.inf, np.inf
    lower, upper = np.quantile(scores, [0.25, 0.75])
    return lower - 3 * (upper - lower), upper + 3 * (upper - lower)
