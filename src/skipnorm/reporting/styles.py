"""What the figures share: each variant's colour, a short label, and the metric's units."""

import re
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure

from skipnorm.diagnostics.figures import COLOURS, DASHES, line_style
from skipnorm.reporting.verdicts import Comparison, Verdict
from skipnorm.runs import Monitor

MOST_NAMED = 18
Styles = dict[Verdict, dict[str, Any]]


def styles(comparison: Comparison) -> Styles:
    """In a grid, one key has the colours and the rest the dashes, or the reverse. In a crowd, most are grey."""
    ranked, baseline = comparison.verdicts, comparison.baseline
    named = ranked if len(ranked) <= MOST_NAMED else ranked[: len(COLOURS) - 1]
    named = list(dict.fromkeys([baseline, *sorted(named, key=lambda verdict: verdict.name)]))
    looks = {verdict: line_style(index) for index, verdict in enumerate(named)}
    keys = sorted(baseline.tuning.values, key=lambda key: -len({v.tuning.values[key] for v in named}))
    splits = [{v: (v.tuning.values[key], str({**v.tuning.values, key: None})) for v in named} for key in keys]
    for parts in (*splits, *({verdict: pair[::-1] for verdict, pair in split.items()} for split in splits)):
        hues, dashes = (list(dict.fromkeys(part)) for part in zip(*parts.values(), strict=True))
        if len(hues) <= len(COLOURS) and len(dashes) <= len(DASHES) and len(hues) * len(dashes) == len(ranked):
            looks = {
                verdict: {"color": COLOURS[hues.index(hue)], "linestyle": DASHES[dashes.index(dash)]}
                for verdict, (hue, dash) in parts.items()
            }
            break
    crowd = {verdict: {"color": "0.7", "linewidth": 0.6, "zorder": 1.5} for verdict in ranked if verdict not in looks}
    return {verdict: look | {"label": label(verdict.name)} for verdict, look in looks.items()} | crowd


def label(name: str) -> str:
    short = re.sub(r"\b\w+\.(?=[a-z]\w*=)", "", name)  # model.depth=2 is depth=2
    return short if len(short) <= 48 else f"{short[:47]}…"


def add_legend(figure: Figure, title: str | None = None) -> None:
    handles, labels = figure.axes[-1].get_legend_handles_labels()
    columns = max(1, int(figure.get_figwidth() / (0.8 + 0.075 * max(map(len, labels), default=0))))
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, title=title, handlelength=3
    )


def in_units(axis: Axis, metric: Monitor, unit: str = "%") -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:g}{unit}" if metric.percent else f"{value:g}")
