"""`report`: from run folders to verdicts, tables, figures and a page."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from skipnorm.cli.app import one_line_errors
from skipnorm.cli.summary import print_table
from skipnorm.errors import UserError
from skipnorm.runs import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare runs. Writes report/index.html and more in the first folder.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="searched for runs at any depth")
    parser.add_argument("--baseline", action="append", default=[], metavar="KEY=VALUE", help="may be repeated")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write there instead")
    parser.add_argument("--metric", metavar="NAME", help="judge by this, such as test/loss, and not the task's own")
    parser.add_argument("--margin", type=float, help="the largest difference that counts as equal, in the units shown")
    arguments = parser.parse_args()
    with one_line_errors():
        for folder in arguments.folders:
            if not folder.is_dir():
                raise UserError(f"{folder} is not a folder. Give one that holds runs, such as outputs/runs.")
        if arguments.margin is not None and not arguments.margin > 0:
            raise UserError(f"--margin is {arguments.margin}. Make it a positive number.")
        report(arguments.folders, arguments.baseline, arguments.out, arguments.metric, arguments.margin)


def report(
    folders: list[Path],
    baseline: Sequence[str] = (),
    out: Path | None = None,
    metric: str | None = None,
    margin: float | None = None,
) -> None:
    from skipnorm.reporting.report import write_report  # matplotlib would slow --help down

    written = write_report(folders, list(baseline), out, metric, margin)
    print()
    print_table(written.table[0], (row.values() for row in written.table))
    print()
    for note in written.notes:
        print(f"  note        {note}")
    print(f"  report      {shlex.quote(str(RunFolder(written.page)))}\n")
    print(written.headline, *written.verdicts, sep="\n")
