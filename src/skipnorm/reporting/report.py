"""Write a report: one self-contained page, with its tables and figures beside it as files."""

import os
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from skipnorm.errors import UserError
from skipnorm.reporting import curve_figures, formats, score_figures, sentences, summary
from skipnorm.reporting.baseline import changed, spell
from skipnorm.reporting.collect import RATE, Run, collect
from skipnorm.reporting.styles import styles
from skipnorm.reporting.verdicts import Comparison, compare
from skipnorm.runs import write_text

FIGURES = ("ranking", "cost", "curves", "depth", "heatmap", "rates", "difficulty")
FIGURE_FILES = [f"{name}.{kind}" for name in FIGURES for kind in ("png", "svg", "pdf")]
SIGNATURE = "· skipnorm</title>".encode()  # every report's page has it
# A $ in a name stays a $. Publishers refuse PDF's Type 3 fonts, which are matplotlib's default.
DRAWING: Any = {"text.parse_math": False, "pdf.fonttype": 42, "axes.titlesize": "medium"}


@dataclass(frozen=True)
class Report:
    table: formats.Table  # every variant at every rate
    notes: list[str]
    headline: str
    verdicts: list[str]
    page: Path


def write_report(
    folders: list[Path],
    baseline: list[str],
    target: Path | None = None,
    metric: str | None = None,
    margin: float | None = None,
) -> Report:
    """Into `target`, or else `report/` in the first folder."""
    comparison = compare(collect(folders), baseline, metric, margin)
    target = target or folders[0] / "report"
    _claim(target)
    said = {v: sentences.sentence(comparison, v) for v in comparison.verdicts if v is not comparison.baseline}
    notes = [*comparison.study.notes, *sentences.cautions(comparison)]
    table, verdicts = summary.rate_table(comparison), summary.verdict_table(comparison)
    report = Report(table, notes, sentences.headline(comparison), list(said.values()), target / "index.html")
    write_text(target / "summary.csv", formats.to_csv(list(summary.numbers(comparison))))
    for name, each, below in (("summary", table, notes), ("verdicts", verdicts, [sentences.key(comparison), *notes])):
        write_text(target / f"{name}.md", formats.to_markdown(each, below))
        write_text(target / f"{name}.tex", formats.to_latex(each))
    pages = Environment(loader=PackageLoader("skipnorm.reporting", "."), autoescape=True, trim_blocks=True)
    pages.globals |= {
        "spell": spell,
        "changed": changed,
        "sketches": _sketches,
        "sentences": sentences,
        "summary": summary,
    }
    pages.filters["relative"] = lambda path: Path(os.path.relpath(path, target.resolve())).as_posix()
    contents = {"report": report, "comparison": comparison, "said": said, "verdicts": verdicts}
    title, figures = ", ".join(folder.resolve().name for folder in folders), _save_figures(_draw(comparison), target)
    write_text(report.page, pages.get_template("page.html").render(contents, title=title, figures=figures))
    return report


def _claim(target: Path) -> None:
    """A report replaces files of these names, so they must be a report's. The page marks the folder as one."""
    names = ["index.html", "summary.csv", "summary.md", "summary.tex", "verdicts.md", "verdicts.tex", *FIGURE_FILES]
    page = target / names[0]
    if page.is_file() and SIGNATURE in page.read_bytes():
        return
    for name in (name for name in names if (target / name).exists()):
        raise UserError(f"{target / name} is not part of a skipnorm report. Move it, or choose a folder with --out.")
    write_text(page, f"<title>Unfinished {SIGNATURE.decode()}")


def _draw(comparison: Comparison) -> Iterator[tuple[str, str, Figure]]:
    """Each figure that these runs allow: its file name, its caption, and the figure."""
    study, looks, monitor = comparison.study, styles(comparison), comparison.study.monitor
    runs = [run for variant in study.variants for run in variant.runs]
    scored, trained = any(run.result.metrics for run in runs), any(run.result.history for run in runs)
    if scored and study.keys:
        caption = "Means with their intervals, best first. The grey band is the margin within which variants are equal"
        yield "ranking", caption, score_figures.ranking(comparison, looks)
        yield "cost", "Quality against training time. Numbers are ranks", score_figures.cost(comparison, looks)
    if figure := curve_figures.by_difficulty(looks, monitor):
        yield "difficulty", f"Test {monitor.title} by difficulty", figure
    if trained:
        yield "curves", f"Training loss and validation {monitor.title}", curve_figures.by_step(looks, monitor)
    if any(run.profiles for run in runs):
        caption = "Gradient and activation by depth, as medians over seeds. A line breaks where it underflowed"
        yield "depth", caption, curve_figures.by_depth(looks)
    if scored and len(study.keys) >= 2:
        yield "heatmap", f"Mean validation {monitor.title}", score_figures.heatmap(comparison)
    if trained and scored and RATE in study.keys:
        caption = "Loss by learning rate. The sensitivity is the mean loss over the rates, less the best"
        yield "rates", caption, score_figures.rates(comparison, looks)


def _save_figures(figures: Iterator[tuple[str, str, Figure]], target: Path) -> dict[str, str]:
    """Each figure's caption, and a small PNG of it in base64."""
    for stale in FIGURE_FILES:
        (target / stale).unlink(missing_ok=True)
    embedded = {}
    with matplotlib.rc_context(DRAWING):
        for name, caption, figure in figures:
            figure.savefig(target / f"{name}.png", dpi=130)
            figure.set_layout_engine(None)  # it is laid out now, which is most of the work
            figure.savefig(target / f"{name}.svg")
            figure.savefig(target / f"{name}.pdf")
            with Image.open(target / f"{name}.png") as image:
                image.quantize().save(small := BytesIO(), "png")
            embedded[caption] = b64encode(small.getvalue()).decode()
    return embedded


def _sketches(run: Run) -> Iterator[dict[str, Any]]:
    """A run's depth profiles as SVG paths in a box of 100 by 50: a few hundred bytes, where a PNG takes 100,000."""
    judged = {"Gradient reaching a block, last step": ("stream_grad", -1)}  # findings quote this one
    for title, which in (judged | curve_figures.PROFILES).items():
        powers = curve_figures.exponents(run, *which)
        if (known := np.flatnonzero(np.isfinite(powers))).size:
            low = np.floor(powers[known].min())
            high = max(np.ceil(powers[known].max()), low + 1)
            xs, ys = 100 * known / max(len(powers) - 1, 1), 50 * (high - powers[known]) / (high - low)
            moves = np.where(np.diff(known, prepend=-2) > 1, "M", "L")  # a gap where a value is lost
            path = "".join(f"{move}{x:.0f} {y:.0f}h0" for move, x, y in zip(moves, xs, ys, strict=True))
            yield {"title": title, "path": path, "low": f"1e{low:.0f}", "high": f"1e{high:z.0f}", "blocks": len(powers)}
