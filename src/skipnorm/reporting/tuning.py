"""The choice of a learning rate, which a sweep and its report must make alike."""

from collections.abc import Mapping
from statistics import fmean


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
