"""Write a report: one self-contained page, with its tables and figures beside it as files."""

from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader

from skipnorm.reporting import formats
from skipnorm.reporting.collect import Study, collect, find_baseline
from skipnorm.reporting.figures import draw_all
from skipnorm.reporting.summary import COLUMNS, ranked_rows
from skipnorm.runs import write_text

FIGURES = ("curves", "depth", "heatmap", "rates")


@dataclass(frozen=True)
class Report:
    header: list[str]
    cells: list[list[str]]
    notes: list[str]
    page: Path


def write_report(folders: list[Path], baseline: list[str]) -> Report:
    """Into `report/` in the first folder."""
    study = collect(folders)
    rows = ranked_rows(study, find_baseline(study, baseline))
    target = folders[0] / "report"
    report = Report([*study.keys, *COLUMNS], [row.cells() for row in rows], study.notes, target / "index.html")
    write_text(target / "summary.csv", formats.to_csv([row.numbers() for row in rows]))
    write_text(target / "summary.md", formats.to_markdown(report.header, report.cells, report.notes))
    write_text(target / "summary.tex", formats.to_latex(report.header, report.cells))
    template = Environment(loader=PackageLoader("skipnorm.reporting", "."), autoescape=True).get_template("page.html")
    title = ", ".join(folder.resolve().name for folder in folders)
    write_text(
        report.page, template.render(title=title, report=report, study=study, figures=_save_figures(study, target))
    )
    return report


def _save_figures(study: Study, target: Path) -> dict[str, str]:
    """Each figure's caption, and its PNG in base64."""
    for stale in (target / f"{name}.{kind}" for name in FIGURES for kind in ("png", "svg")):
        stale.unlink(missing_ok=True)
    embedded = {}
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a name stays a $
        for name, caption, figure in draw_all(study):
            figure.savefig(target / f"{name}.png", dpi=110)
            figure.set_layout_engine("none")  # it is laid out now, which is most of the work
            figure.savefig(target / f"{name}.svg")
            embedded[caption] = b64encode((target / f"{name}.png").read_bytes()).decode()
    return embedded
