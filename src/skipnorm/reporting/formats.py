"""Tables as text. In each format, a name or a config value stays text."""

import csv
import io
import math
import re
from typing import Any

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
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


def to_markdown(header: list[str], rows: list[list[str]], notes: list[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    lines = [f"| {' | '.join(map(escape, row))} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, *(f"\n{escape(note)}" for note in notes)]) + "\n"


def to_latex(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in (header, *rows)
    )
    lines = [
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
