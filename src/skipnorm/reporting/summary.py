"""The tables: one row for each verdict, and one for each variant at each rate."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from skipnorm.reporting.collect import RATE, Variant, show
from skipnorm.reporting.formats import Table
from skipnorm.reporting.sentences import counted, number, ratio, statuses, title
from skipnorm.reporting.statistics import estimate
from skipnorm.reporting.verdicts import MOST_SEEDS, Comparison, Verdict, other_examples, paired
from skipnorm.runs import Monitor

# Every summary.csv has these columns, whatever the task. The task's other metrics follow them.
METRICS = ("val/acc", "val/loss", "test/acc", "test/loss", "val/acc_batch_statistics")


def rows(comparison: Comparison) -> Iterator[tuple[Verdict, Variant, Variant]]:
    """Each variant at each rate: with all its runs, and with those that its scores are the mean of."""
    for verdict in comparison.verdicts:
        for variant in verdict.tuning.variants:
            yield verdict, variant, verdict.tuning.best if variant.values is verdict.tuning.best.values else variant


def verdict_table(comparison: Comparison) -> Table:
    metric, baseline = comparison.metric, comparison.baseline.tuning.best
    return [
        {
            "variant": verdict.name,
            "verdict": verdict.word,
            "difference": verdict.difference.show(metric, "+"),
            **_score(verdict.tuning.best, metric, interval=False),
            "seeds": str(verdict.tuning.best.score(metric).count) + _needs(verdict),
            **_rate(verdict.tuning.best, " (edge)" * bool(verdict.tuning.edge)),
            "time": ratio(verdict.tuning.best, baseline, "train_seconds"),
            "parameters": ratio(verdict.tuning.best, baseline, "parameters"),
        }
        for verdict in comparison.verdicts
    ]


def rate_table(comparison: Comparison) -> Table:
    """Validation is on the seeds that all of a variant's rates have, as when the best was chosen."""
    table, monitor = [], comparison.study.monitor
    for verdict, variant, scored in rows(comparison):
        trials, is_best = verdict.tuning.trials, scored is verdict.tuning.best
        table.append(
            {
                "variant": verdict.name,
                **_rate(variant, " (best)" * bool(is_best and verdict.tuning.rate and len(trials) > 1)),
                "runs": statuses(variant),
                **_score(trials.get(variant.values.get(RATE, 0), variant), monitor),
                **_score(scored, comparison.metric),
                "parameters": number(scored.cost("parameters"), ",.0f"),
                "tokens/s": number(_speed(scored), ",.0f"),
                "diagnosis": _findings(variant),
            }
        )
    return table


def numbers(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """The rows of summary.csv."""
    study, metric, baseline = comparison.study, comparison.metric, comparison.baseline.tuning.best
    results = (run.result for variant in study.variants for run in variant.runs)
    measured = (name for result in results for name, value in result.metrics.items() if isinstance(value, float))
    metrics = dict.fromkeys([*METRICS, *measured])
    for verdict, variant, scored in rows(comparison):
        samples = {name: list(scored.by_seed(name).values()) for name in metrics}
        for name in ("val/acc", "test/acc", study.monitor.name, study.monitor.on("test")):
            unfair = other_examples(scored, baseline, replace(metric, name=name))
            samples[f"{name} difference"] = [] if unfair else paired(scored, baseline, name)
        row = {**variant.values, "baseline": scored is baseline, "status": statuses(variant)}
        for name, sample in samples.items():
            each = estimate(sample)
            row |= {f"{name} mean": each.mean, f"{name} margin": each.high - each.mean, f"{name} count": each.count}
        row |= {"parameters": scored.cost("parameters"), "tokens/s": _speed(scored), **_profile_corners(scored)}
        is_best, score = scored is verdict.tuning.best, scored.score(metric)
        row |= {"diagnosis": _findings(variant), "variant": verdict.name, "seconds": scored.cost("train_seconds")}
        row |= {"metric": metric.name, "score": score.mean, "score low": score.low, "score high": score.high}
        judged = {"edge": verdict.tuning.edge, "verdict": verdict.word, "seeds needed": verdict.seeds_needed}
        judged |= {f"difference {part}": value for part, value in vars(verdict.difference).items()}
        yield row | {"best rate": is_best} | (judged if is_best else dict.fromkeys(judged))


def _score(variant: Variant, metric: Monitor, interval: bool = True) -> dict[str, str]:
    return {title(metric) + " %" * metric.percent: variant.score(metric).show(metric, interval=interval)}


def _needs(verdict: Verdict) -> str:
    return f" (needs {verdict.seeds_needed or f'{MOST_SEEDS}+'})" * (verdict.word == "too few seeds")


def _rate(variant: Variant, remark: str) -> dict[str, str]:
    return {"rate": show(variant.values[RATE]) + remark} if RATE in variant.values else {}


def _speed(variant: Variant) -> float:
    results = [run.result for run in variant.averaged]
    return _median([result.train_tokens / result.train_seconds for result in results if result.train_seconds])


def _findings(variant: Variant) -> str:
    return counted(finding for run in variant.runs for finding in run.findings)


def _profile_corners(variant: Variant) -> dict[str, float]:
    """Medians over seeds, for the first and last block at the first and last step."""
    tables = [list(run.profiles.values()) for run in variant.averaged if run.profiles]
    return {
        f"{measure} {block} block at {step}": _median([table[when][where][measure] for table in tables])
        for measure in ("grad_norm", "activation_rms")
        for step, when in (("start", 0), ("end", -1))
        for block, where in (("first", 0), ("last", -1))
    }


def _median(values: list[float]) -> float:
    return median([value for value in values if not math.isnan(value)] or [math.nan])
