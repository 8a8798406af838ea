"""One row for each variant: as numbers, and as cells for people to read."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Any

from skipnorm.reporting.collect import Study, Variant, show
from skipnorm.reporting.statistics import Estimate, estimate, paired_difference

METRICS = ("val/acc", "val/loss", "test/acc", "test/loss", "val/acc_batch_statistics")
COLUMNS = ("runs", "val acc %", "against baseline", "test acc %", "parameters", "tokens/s", "diagnosis")


@dataclass(frozen=True)
class Row:
    variant: Variant
    baseline: Variant

    def score(self, metric: str) -> Estimate:
        return estimate(self.variant.by_seed(metric).values())

    def difference(self, metric: str) -> Estimate:
        return paired_difference(self.variant.by_seed(metric), self.baseline.by_seed(metric))

    def speed(self) -> float:
        results = [run.result for run in self.variant.runs]
        return _median([result.train_tokens / result.train_seconds for result in results if result.train_seconds])

    def cells(self) -> list[str]:
        numbers = self.numbers()
        return [
            *map(show, self.variant.values.values()),
            numbers["status"],
            _percent(self.score("val/acc")),
            self._comparison(),
            _percent(self.score("test/acc")),
            *("–" if math.isnan(numbers[name]) else f"{numbers[name]:,.0f}" for name in ("parameters", "tokens/s")),
            numbers["diagnosis"],
        ]

    def numbers(self) -> dict[str, Any]:
        results = [run.result for run in self.variant.runs]
        estimates = {metric: self.score(metric) for metric in METRICS}
        estimates |= {f"{metric} difference": self.difference(metric) for metric in ("val/acc", "test/acc")}
        kinds = Counter(finding["kind"].replace("_", " ") for result in results for finding in result.diagnosis)
        return {
            **self.variant.values,
            "baseline": self.variant is self.baseline,
            "status": _counted(Counter(result.status for result in results)),
            **{f"{name} {part}": value for name, each in estimates.items() for part, value in vars(each).items()},
            "parameters": _median([result.parameters for result in results if result.parameters]),
            "tokens/s": self.speed(),
            **self._profile_corners(),
            "diagnosis": _counted(kinds),
        }

    def _profile_corners(self) -> dict[str, float]:
        """Medians over seeds, for the first and last block at the first and last step."""
        tables = [list(run.profiles.values()) for run in self.variant.runs if run.profiles]
        return {
            f"{measure} {block} block at {step}": _median([table[when][where][measure] for table in tables])
            for measure in ("grad_norm", "activation_rms")
            for step, when in (("start", 0), ("end", -1))
            for block, where in (("first", 0), ("last", -1))
        }

    def _comparison(self) -> str:
        if self.variant is self.baseline:
            return "baseline"
        difference = self.difference("val/acc")
        if difference.count == 0:
            return "–"
        remark = " (one seed)" if difference.count == 1 else " (within noise)" if difference.within_noise else ""
        return _percent(difference, sign="+") + remark


def ranked_rows(study: Study, baseline: Variant) -> list[Row]:
    """By validation accuracy. A variant with a diverged or failed run comes last: its mean is of the survivors."""

    def rank(row: Row) -> tuple[bool, bool, float]:
        score = row.score("val/acc")
        broke = any(run.result.status in ("diverged", "failed") for run in row.variant.runs)
        return not score.count, broke, -score.mean if score.count else 0

    return sorted((Row(variant, baseline) for variant in study.variants), key=rank)


def _percent(value: Estimate, sign: str = "") -> str:
    if value.count == 0:
        return "–"
    return f"{100 * value.mean:{sign}.1f}" + (f" ± {100 * value.margin:.1f}" if value.count > 1 else "")


def _counted(counts: Counter) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _median(values: list[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return median(known) if known else math.nan
