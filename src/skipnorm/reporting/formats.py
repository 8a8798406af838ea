"""Tables as text. In each format, a name or a config value stays text."""

import csv
import io
import math
import re
from typing import Any

Table = list[dict[str, str]]  # for each row, from a column's title to the cell

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "–": "--",
    "`": r"\textasciigrave{}",
    "\n": " ",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # after a row's end they would be its arguments
}


def to_csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.6g}"
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(cell, row) for row in [rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def to_markdown(table: Table, notes: list[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    rows = (table[0], ["---"] * len(table[0]), *(row.values() for row in table))
    lines = [f"| {' | '.join(map(escape, row))} |" for row in rows]
    return "\n".join([*lines, *(f"\n{escape(note)}" for note in notes)]) + "\n"


def to_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"(?<![^ (])-(?=\d)", "$-$", text.translate(str.maketrans(_LATEX)))  # a true minus sign

    head, *body = (" & ".join(map(escape, row)) + r" \\" for row in (table[0], *(row.values() for row in table)))
    start = [r"% Needs \usepackage{booktabs}", r"{\footnotesize\setlength{\tabcolsep}{3pt}%"]
    start += [rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\toprule"]
    return "\n".join([*start, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}", ""])
