"""A comparison in plain words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from skipnorm.reporting.baseline import spell
from skipnorm.reporting.collect import RATE, Variant, show
from skipnorm.reporting.verdicts import MOST_SEEDS, Comparison, Verdict, collapsed, other_examples
from skipnorm.runs import Monitor


def headline(comparison: Comparison) -> str:
    first, metric = comparison.verdicts[0], comparison.metric
    best, others = first.tuning.best, [v.word for v in comparison.verdicts if v is not comparison.baseline]
    if not (score := best.score(metric)).count:
        return f"There is no {title(metric)} to report: {statuses(*comparison.study.variants)}."
    result = f"{title(metric)} is {score.show(metric)} over {_seeds(score.count)}"
    if not others:
        return f"There is one variant, so nothing is compared. Its {result}."
    against = "it" if first is comparison.baseline else _baseline(comparison)
    tally = f" Against {against}: {counted(others)}." * (len(others) > 1)
    return (
        f"{'The baseline' if first.name == 'baseline' else first.name} ranks first on validation. Its {result}.{tally}"
    )


def sentence(comparison: Comparison, verdict: Verdict) -> str:
    variant, baseline, metric = verdict.tuning.best, comparison.baseline.tuning.best, comparison.metric
    against, difference, tuning = _baseline(comparison), verdict.difference, verdict.tuning
    diverged = sum(run.result.status == "diverged" for run in variant.runs)
    everywhere = tuning.rate is None and len(tuning.trials) > 1
    who, unscored = (against, baseline) if variant.by_seed(metric.name) else ("it", variant)
    text = {
        "better": f"is better than {against}",
        "worse": f"is worse than {against}",
        "equal": f"is equal to {against} within {margin(comparison)}",
        "too few seeds": f"has too few seeds to tell it from {against} ({seeds_needed(verdict)} would do)",
        "diverged": "diverged at every rate"
        if everywhere
        else f"diverged on {diverged} of {_seeds(len(variant.runs))}",
        "no score": f"cannot be judged, since {who} has no {title(metric)} ({statuses(unscored)})",
        "not comparable": f"cannot be compared with {against}, since they were scored on different examples: "
        f"{other_examples(variant, baseline, metric)} differs",
    }[verdict.word]
    if stalled := sum("stalled" in run.findings for run in variant.runs):
        text += f", and stalled on {'every seed' if collapsed(variant, baseline) else _seeds(stalled)}"
    if difference.count:
        time, size = (ratio(variant, baseline, name) for name in ("train_seconds", "parameters"))
        text += (
            f": {title(metric)} differs by {difference.show(metric, '+')}{' points' * metric.percent} over "
            f"{'the other ' * bool(diverged)}{_seeds(difference.count)}, for {time} the time and {size} the parameters"
        )
    return f"{verdict.name} {text}."


def cautions(comparison: Comparison) -> Iterator[str]:
    """What a reader must know before trusting the verdicts."""
    baseline, tunings = comparison.baseline.tuning.best, comparison.over_rates
    for edge in ("lowest", "highest"):
        if found := [show(t.rate) + f" for {name}" * bool(name) for name, t in tunings.items() if t.edge == edge]:
            yield f"The best rate is the {edge} tried, on the grid's edge, so try beyond it: {'; '.join(found)}."
    if len(baseline.by_seed(comparison.metric.name)) < len(baseline.runs) and len(comparison.verdicts) > 1:
        yield f"Not every run of the baseline has a score ({statuses(baseline)}). Only those that do are compared."
    if comparison.metric.name.startswith("val/") and len(comparison.verdicts) > 1:
        yield "The verdicts are on validation, which also chose the checkpoints and rates, so they may flatter."


def setting(comparison: Comparison) -> dict[str, str]:
    """What was trained, on what, and for how long."""
    baseline = comparison.baseline.tuning.best
    run, results = baseline.averaged[0], [run.result for v in comparison.study.variants for run in v.runs]

    def pick(*keys: str) -> str:
        return spell({key: run.keys[key] for key in keys if key in run.keys})

    rows = ", ".join(f"{count:,} {split}" for split, count in run.result.data.get("rows", {}).items())
    minutes = sum(result.train_seconds for result in results) / 60
    devices = ", ".join(sorted({str(result.hardware["device"]) for result in results if "device" in result.hardware}))
    return {
        "Task": pick("task", "data", "data.tokenizer", "data.max_length") + f"; rows: {rows}" * bool(rows),
        "Baseline": f"{pick('model', 'norm', 'residual', 'model.depth', 'model.width')}; "
        f"{run.result.parameters:,} trained parameters",
        "Training": f"{pick('optimizer', 'scheduler', RATE, 'data.batch_size')}; {run.result.steps:,} steps and "
        f"{run.result.train_tokens:,} tokens in {number(baseline.cost('train_seconds'), '.1f')} s",
        "All runs": f"{statuses(*comparison.study.variants)}; {minutes:,.1f} minutes"
        + f" on {devices}" * bool(devices),
    }


def key(comparison: Comparison) -> str:
    """How to read the table of verdicts."""
    metric = comparison.metric
    return (
        f"Ranked on validation. The difference is of {title(metric)} ({'higher' if metric.sign > 0 else 'lower'} is "
        f"better) from {_baseline(comparison)}, paired by seed. Brackets hold 95% intervals; those of the differences "
        f"are corrected for the number of variants. Equal means within {margin(comparison)}. Time and trained "
        "parameters are multiples of the baseline's."
    )


def title(metric: Monitor) -> str:
    return f"{'validation' if metric.name.startswith('val/') else 'test'} {metric.title}"


def margin(comparison: Comparison) -> str:
    points = 100 * comparison.margin
    return f"{points:g} point{'s' * (points != 1)}" if comparison.metric.percent else f"{comparison.margin:g}"


def seeds_needed(verdict: Verdict) -> str:
    needed = verdict.seeds_needed
    return f"{'about' if verdict.difference.count > 1 else 'at least'} {needed}" if needed else f"over {MOST_SEEDS}"


def ratio(variant: Variant, baseline: Variant, cost: str) -> str:
    return number(variant.cost(cost) / baseline.cost(cost), ".2f", "×")


def number(value: float, form: str, unit: str = "") -> str:
    return "–" if math.isnan(value) else f"{value:{form}}{unit}"


def statuses(*variants: Variant) -> str:
    return counted(run.result.status for variant in variants for run in variant.runs)


def counted(words: Iterable[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())


def _baseline(comparison: Comparison) -> str:
    return "the baseline" if comparison.baseline.name == "baseline" else comparison.baseline.name


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"
