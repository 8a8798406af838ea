"""Means over seeds, with their uncertainty. docs/reports.md explains the method."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median_low

from scipy.special import stdtrit

from skipnorm.runs import Monitor

RISK = 0.05  # that a report calls any equal variants different
WILD = 3  # times the median deviation: such a variant is not pooled
MOST_POOLED = 3  # spreads are never quite alike, so a pool is trusted as this many variants' worth of seeds
GRAIN = 1e-4  # seeds that happen to agree do not show that there is no spread
Reach = Callable[[int], float]  # from a number of seeds to half of an interval


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float  # the interval is NaN for fewer than two values
    high: float
    count: int

    def within(self, least: float, most: float) -> "Estimate":
        return replace(self, low=max(self.low, least), high=min(self.high, most))

    def show(self, metric: Monitor, sign: str = "", interval: bool = True) -> str:
        """The interval is rounded outwards, so it never looks narrower than it is."""
        digits = 1 if metric.percent else 3  # both show thousandths
        mean = f"{self.mean * 1000 / 10**digits:{sign}z.{digits}f}" if self.count else "–"
        if math.isnan(self.low) or not interval:
            return mean
        low, high = math.floor(1000 * self.low) / 10**digits, math.ceil(1000 * self.high) / 10**digits
        return f"{mean} ({low:{sign}.{digits}f} to {high:{sign}.{digits}f})"


def estimate(values: Collection[float], grain: float = 0.0, reach: Reach | None = None) -> Estimate:
    """By default with Student's 95% interval."""
    count, mean = len(values), fmean(values or [math.nan])
    half = math.nan if count < 2 else reach(count) if reach else _student(_deviation(values, grain), RISK, count)
    return Estimate(mean, mean - half, mean + half, count)


def joint_reaches(samples: list[list[float]], grain: float) -> list[Reach]:
    """For each variant's differences from the baseline, intervals that all hold together in 95% of reports.

    Half of the risk is shared out among the steady variants, which pool their spread, and half among the wild ones.
    """
    deviations = [_deviation(sample, grain) if len(sample) > 1 else math.nan for sample in samples]
    known = [deviation for deviation in deviations if not math.isnan(deviation)]
    if len(known) < 2:
        return [partial(_student, deviation, RISK) for deviation in deviations]
    limit = WILD * median_low(known)
    steady = [deviation for deviation in known if deviation <= limit]
    pooled = math.sqrt(fmean(deviation**2 for deviation in steady))

    def reach(own: float, seeds: int) -> float:
        if own > limit:
            return _student(own, RISK / 2 / (len(known) - len(steady)), seeds)
        shared = _student(pooled, RISK / 2 / len(steady), seeds, pool=min(len(steady), MOST_POOLED))
        return max(shared, _student(own, RISK / 2, seeds))  # a pool never makes a variant look steadier than it is

    return [partial(reach, deviation) for deviation in deviations]


def _student(deviation: float, risk: float, count: int, pool: int = 1) -> float:
    return float(stdtrit(pool * (count - 1), 1 - risk / 2)) * deviation / math.sqrt(count)


def _deviation(values: Collection[float], grain: float) -> float:
    return max(math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1), grain)


def rate_sensitivity(losses: list[float], initial_loss: float) -> float:
    """The mean over learning rates of min(loss, initial loss), less the best. Wortsman et al. 2023."""
    capped = [loss if loss < initial_loss else initial_loss for loss in losses]  # NaN, from divergence, is capped too
    return fmean(capped) - min(capped)
