"""What the commands print at the end."""

import math
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from skipnorm.runs import Result, RunFolder

PROFILE_COLUMNS = {
    "grad_norm": "weight grad",
    "stream_grad": "stream grad",
    "attention_skip_grad": "via skip",
    "attention_branch_grad": "via branch",
    "activation_rms": "stream RMS",
    "update_ratio": "update/stream",
    "token_similarity": "token cosine",
    "angular_distance": "angle/π",
}
MOST_PROFILE_ROWS = 50


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, width=10_000).print(table)  # never folded, so that paths can be copied


def print_result(label: str, result: Result, folder: RunFolder) -> None:
    if result.error:
        print(f"Error: {result.error}", file=sys.stderr)
        return
    print(f"\n{label}: {result.status} after {result.steps:,} steps")
    for split, title in (("val", "validation"), ("test", "test")):
        if f"{split}/acc" in result.metrics:
            print(f"  {title:<12}{describe_scores(result.metrics, split)}")
    if result.train_seconds:
        speed = result.train_tokens / result.train_seconds
        print(f"  training    {result.train_seconds:.0f} s, {speed:,.0f} tokens/s, {result.parameters:,} parameters")
    if result.finished:
        print_diagnosis(result.diagnosis)
    path = shlex.quote(str(folder))
    print(f"  folder      {path}")
    if result.config["logger"]["kind"] == "tensorboard":
        print(f"  curves      tensorboard --logdir {path}")
    if result.status == "interrupted":
        print(f"  to go on    resume={path}")


def describe_scores(metrics: dict[str, Any], split: str) -> str:
    acc, loss, f1, auroc, examples = (metrics[f"{split}/{name}"] for name in ("acc", "loss", "f1", "auroc", "examples"))
    loss, auroc = (math.nan if value is None else value for value in (loss, auroc))
    return f"accuracy {acc:.2%}, loss {loss:.4f}, F1 {f1:.4f}, AUROC {auroc:.4f}, on {examples:,} examples"


def print_diagnosis(findings: list[dict[str, Any]]) -> None:
    if not findings:
        print("  diagnosis   nothing wrong found")
    for finding in findings:
        print(f"  diagnosis   {finding['kind'].replace('_', ' ').capitalize()}. {finding['evidence']}")
        print(f"              {finding['advice']}")


def print_profile(blocks: list[dict[str, Any]]) -> None:
    def cell(row: dict[str, Any], column: str) -> str:
        if row["underflow"] and column.endswith(("grad", "grad_norm")) and row[column] is not None:
            return "underflow"
        return "–" if row[column] is None else f"{row[column]:.3g}"

    shown = [*blocks[: -1 : -(-len(blocks) // MOST_PROFILE_ROWS)], blocks[-1]]
    rows = ([str(row["block"]), *(cell(row, column) for column in PROFILE_COLUMNS)] for row in shown)
    print_table(["block", *PROFILE_COLUMNS.values()], rows)
