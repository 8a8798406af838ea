"""The choice of a learning rate, which a sweep and its report must make alike."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from skipnorm.reporting.collect import RATE, Study, Variant

ENOUGH_SEEDS = 3


def best_rate(scores: Mapping[float, Mapping[int, float | None]], sign: int) -> float | None:
    """From rate -> seed -> validation score, or None for a run that diverged. `sign` is 1 if higher is better.

    Rates are compared on the seeds that all of them have: first by how few diverged, then by the mean of the rest.
    A tie goes to the lower rate. The answer is None if they share no seed, or if every such run diverged.
    """
    tried = {rate: by_seed for rate, by_seed in sorted(scores.items()) if by_seed}
    shared = [seed for seed in next(iter(tried.values()), ()) if all(seed in by_seed for by_seed in tried.values())]
    merits = {}
    for rate, by_seed in tried.items():
        if survivors := [score for seed in shared if (score := by_seed[seed]) is not None]:
            merits[rate] = (len(survivors), sign * fmean(survivors))
    return max(merits, key=merits.__getitem__, default=None)


@dataclass(frozen=True, eq=False)
class Tuning:
    """The variants that differ only in their rate."""

    values: dict[str, Any]  # of the other keys
    variants: list[Variant]
    trials: dict[float, Variant]  # each finished rate, with only the seeds that all of them have
    rate: float | None  # the best
    best: Variant  # at that rate, without the seeds that chose it if enough others exist

    @property
    def edge(self) -> str:
        """Whether a better rate may lie beyond those that were tried."""
        ends = {min(self.trials): "lowest", max(self.trials): "highest"} if len(self.trials) > 1 else {}
        return ends.get(self.rate or 0, "")


def tune(study: Study, keys: list[str]) -> list[Tuning]:
    """One for each combination of the values of `keys`."""
    groups = defaultdict(list)
    for variant in study.variants:
        groups[tuple((key, variant.values[key]) for key in keys)].append(variant)
    return [_tuning(dict(values), variants, study) for values, variants in groups.items()]


def _tuning(values: dict[str, Any], variants: list[Variant], study: Study) -> Tuning:
    by_rate: dict[Any, Variant] = {variant.runs[0].keys.get(RATE): variant for variant in variants}
    scores = {
        rate: {run.seed: run.result.metrics.get(study.monitor.name) for run in finished}
        for rate, variant in by_rate.items()
        if (finished := [run for run in variant.runs if run.result.finished])
    }
    trials = {
        rate: Variant(by_rate[rate].values, shared)
        for rate in scores
        if (shared := [run for run in by_rate[rate].runs if all(run.seed in seeds for seeds in scores.values())])
    }
    rate = best_rate(scores, study.monitor.sign)
    best = by_rate[rate] if rate else max(variants, key=lambda variant: len(variant.by_seed(study.monitor.name)))
    fresh = [run for run in best.runs if not all(run.seed in seeds for seeds in scores.values())]
    if sum(run.result.finished for run in fresh) >= ENOUGH_SEEDS:
        best = Variant(best.values, fresh)
    return Tuning(values, variants, trials, rate, best)
