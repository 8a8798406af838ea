"""Judge each variant, at its best rate, against the baseline."""

import re
from dataclasses import dataclass, replace
from itertools import count

from skipnorm.errors import UserError
from skipnorm.reporting.baseline import changed, find_baseline, name, spell
from skipnorm.reporting.collect import RATE, Study, Variant
from skipnorm.reporting.statistics import Estimate, Reach, estimate, joint_reaches
from skipnorm.reporting.tuning import ENOUGH_SEEDS, Tuning, tune
from skipnorm.runs import Monitor

SHARE_MARGIN, RELATIVE_MARGIN = 0.01, 0.005
MOST_SEEDS = 100
LOWER_IS_BETTER = "loss|perplexity|bits|error"


@dataclass(frozen=True, eq=False)
class Verdict:
    name: str
    tuning: Tuning
    word: str  # baseline, better, worse, equal, too few seeds, diverged, not comparable or no score
    difference: Estimate
    seeds_needed: int | None = None  # for "too few seeds"; None is more than MOST_SEEDS


@dataclass(frozen=True)
class Comparison:
    study: Study
    metric: Monitor
    margin: float  # a smaller difference counts as none
    baseline: Verdict
    verdicts: list[Verdict]  # with the baseline's, best first

    @property
    def over_rates(self) -> dict[str, Tuning]:
        """By name, the variants that differ only in their rate; also where each rate has a verdict of its own."""
        if RATE not in self.baseline.tuning.values:
            return {verdict.name: verdict.tuning for verdict in self.verdicts}
        return {spell(each.values): each for each in tune(self.study, [key for key in self.study.keys if key != RATE])}


def compare(study: Study, wanted: list[str], metric_name: str | None = None, margin: float | None = None) -> Comparison:
    """Rates are tuned, unless they are all that varies or the baseline's is given. `margin` is in the units shown."""
    apart = study.keys == [RATE] or any(pair.startswith(f"{RATE}=") for pair in wanted)
    tunings = tune(study, [key for key in study.keys if apart or key != RATE])
    base, metric = find_baseline(study, tunings, wanted), _metric(study, metric_name)
    theirs = base.best.score(metric)
    if margin is None:  # to one digit, so that it can be quoted
        margin = SHARE_MARGIN if metric.percent else float(f"{abs(RELATIVE_MARGIN * theirs.mean):.1g}")
    elif metric.percent:
        margin /= 100
    comparable = [tuning is not base and not other_examples(tuning.best, base.best, metric) for tuning in tunings]
    samples = [
        paired(t.best, base.best, metric.name) if fair else [] for t, fair in zip(tunings, comparable, strict=True)
    ]
    verdicts = []
    for tuning, sample, reach in zip(tunings, samples, joint_reaches(samples, base.best.grain(metric)), strict=True):
        least, most = tuning.best.bounds(metric)
        difference = estimate(sample, reach=reach).within(least - theirs.high, most - theirs.low)
        word = "baseline" if tuning is base else _word(tuning.best, base.best, difference, metric, margin)
        needed = _seeds_needed(difference, reach, margin) if word == "too few seeds" else None
        verdicts.append(Verdict(name(tuning, base, tunings), tuning, word, difference, needed))

    def rank(verdict: Verdict) -> tuple[bool, bool, float]:
        """On validation. A mean of the survivors, or of other examples, comes last."""
        score = verdict.tuning.best.score(replace(metric, name=metric.on("val")))
        return not score.count, verdict.word in ("diverged", "not comparable"), -metric.sign * score.mean

    return Comparison(study, metric, margin, verdicts[tunings.index(base)], sorted(verdicts, key=rank))


def paired(variant: Variant, baseline: Variant, metric: str) -> list[float]:
    """Over the seeds that both have. One seed gives both the same batches and weights, so its luck cancels."""
    theirs = baseline.by_seed(metric)
    return [score - theirs[seed] for seed, score in variant.by_seed(metric).items() if seed in theirs]


def other_examples(variant: Variant, baseline: Variant, metric: Monitor) -> str | None:
    """What shows that the two were not scored on the same examples."""
    split, ours, theirs = metric.name.partition("/")[0], variant.averaged[0], baseline.averaged[0]
    deciding: tuple[str, ...] = ("task", "data version", f"data.{split}_size", f"trainer.limit_{split}_batches")
    targets = {count for each in (variant, baseline) if (count := each.targets(metric))}
    if max(targets, default=0) > ours.result.data.get("rows", {}).get(split, float("inf")):  # the targets are tokens
        deciding += ("data.tokenizer", "data.vocabulary", "data.max_length")
    causes = (key for key in changed(variant.values, baseline.values) if key.startswith(deciding))
    cause = next(causes, "the number of targets" * (len(targets) > 1))
    return cause if cause and ours.result.metrics and theirs.result.metrics else None


def collapsed(variant: Variant, baseline: Variant) -> bool:
    """Every seed stalled, and none of the baseline's did. That needs no interval."""
    ours, theirs = (["stalled" in run.findings for run in each.averaged] for each in (variant, baseline))
    return min(len(ours), len(theirs)) >= ENOUGH_SEEDS and all(ours) and not any(theirs)


def _word(variant: Variant, baseline: Variant, difference: Estimate, metric: Monitor, margin: float) -> str:
    if any(run.result.status == "diverged" for run in variant.runs):
        return "diverged"
    if not (variant.by_seed(metric.name) and baseline.by_seed(metric.name)):
        return "no score"
    if other_examples(variant, baseline, metric):
        return "not comparable"
    if difference.low > 0 or difference.high < 0:
        return "better" if metric.sign * difference.mean > 0 else "worse"
    if metric.sign * difference.mean < -margin and collapsed(variant, baseline):
        return "worse"
    return "equal" if -margin <= difference.low and difference.high <= margin else "too few seeds"


def _seeds_needed(difference: Estimate, reach: Reach, margin: float) -> int | None:
    """For the interval to leave zero or to fit in the margin, if the mean and the spread stay as they are."""
    if difference.count < 2:
        return ENOUGH_SEEDS
    wanted = max(abs(difference.mean), margin - abs(difference.mean))
    if reach(MOST_SEEDS) >= wanted:
        return None
    return next(seeds for seeds in count(difference.count + 1) if reach(seeds) < wanted)


def _metric(study: Study, wanted: str | None) -> Monitor:
    """By default the task's own, on test; or on validation if no run was tested."""
    metrics = (run.result.metrics for variant in study.variants for run in variant.runs)
    known = {name for each in metrics for name, value in each.items() if isinstance(value, float)}
    monitor = study.monitor
    if wanted is None:
        return replace(monitor, name=monitor.on("test") if monitor.on("test") in known else monitor.name)
    found = next((name for name in (wanted, f"test/{wanted}", f"val/{wanted}") if name in known), None)
    if found is None:
        raise UserError(f"No run has the metric {wanted}. Choose from: {', '.join(sorted(known))}.")
    stem = found.partition("/")[2]
    if monitor.name == f"val/{stem}":
        return replace(monitor, name=found)
    lower = bool(re.search(LOWER_IS_BETTER, stem))
    return Monitor(found, "min" if lower else "max", stem.replace("_", " "), percent=monitor.percent and not lower)
