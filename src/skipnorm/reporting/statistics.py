"""Means over seeds, with their uncertainty."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float  # half of the 95% interval, by Student's t; NaN for fewer than two values
    count: int

    @property
    def within_noise(self) -> bool:
        return not abs(self.mean) > self.margin


def estimate(values: Iterable[float]) -> Estimate:
    sample = list(values)
    count = len(sample)
    margin = stdtrit(count - 1, 0.975) * stdev(sample) / math.sqrt(count) if count > 1 else math.nan
    return Estimate(fmean(sample) if sample else math.nan, float(margin), count)


def paired_difference(values: dict[Any, float], baseline: dict[Any, float]) -> Estimate:
    """Over the seeds that both have. One seed gives both the same batches and weights, so its luck cancels."""
    return estimate(values[seed] - baseline[seed] for seed in values if seed in baseline)


def rate_sensitivity(losses: list[float], initial_loss: float) -> float:
    """The mean over learning rates of min(loss, initial loss), less the best. Wortsman et al. 2023."""
    capped = [loss if loss < initial_loss else initial_loss for loss in losses]  # NaN, from divergence, is capped too
    return fmean(capped) - min(capped)
