"""The statistics, on runs that are made up in memory."""

import math

import numpy as np
import pytest
from scipy import stats

from skipnorm.reporting.collect import RATE, Run, Study, Variant
from skipnorm.reporting.sentences import sentence
from skipnorm.reporting.statistics import estimate, rate_sensitivity
from skipnorm.reporting.tuning import best_rate
from skipnorm.reporting.verdicts import compare, paired
from skipnorm.runs import Monitor, Result

LOSS, SHARE = Monitor(), Monitor("val/acc", "max", "accuracy", percent=True)
RATES = (0.001, 0.003, 0.01)


def variant(name, rate, scores, monitor=LOSS, stalled=False):
    """`scores` goes from seed to score, which is the same on validation and test. None is a run that diverged."""
    values, runs = {"residual": name, RATE: rate}, []
    for seed, score in scores.items():
        metrics = {} if score is None else {monitor.name: score, monitor.on("test"): score, "test/targets": 10_000}
        result = Result("ok" if metrics else "diverged", {"seed": seed}, metrics=metrics, parameters=9, train_seconds=1)
        result.diagnosis = [{"kind": "stalled"}] * stalled
        runs.append(Run(None, result, values, {}))
    return Variant(values, runs)


def judge(variants, monitor=LOSS):
    comparison = compare(Study(["residual", RATE], variants, [], monitor), [])
    return comparison, {verdict.name.removeprefix("residual="): verdict for verdict in comparison.verdicts}


def untuned(monitor=LOSS, **scores):
    return judge([variant(name, 0.001, dict(enumerate(each)), monitor) for name, each in scores.items()], monitor)


def simulate(rng, deviations, layout, gap=0.0):
    """A sweep whose variants are equal at their best rates, but for a gap below the first, which is the baseline.

    Every other variant has one good rate. The rest are as good at all three, and so gain the most from being tuned.
    """
    luck, variants = rng.normal(0, 0.01, 4), []
    for index, deviation in enumerate(deviations):
        penalty = np.array([[1], [0], [1]]) * (index % 2)
        scores = (3 - gap * (index > 0) + penalty + luck + rng.normal(0, deviation, (3, 4))).tolist()
        chosen = best_rate({rate: {0: each[0]} for rate, each in zip(RATES, scores, strict=True)}, sign=-1)
        for rate, each in zip(RATES, scores, strict=True):
            seeds = 3 if layout == "grid" else 4 if rate == chosen else 1
            variants.append(variant(str(index) if index else "add", rate, dict(enumerate(each[:seeds]))))
    return judge(variants)[0]


SPREADS = {
    "equal": lambda count: [0.01] * count,
    "unequal": lambda count: [0.01, 0.1, 0.0, *np.geomspace(0.005, 0.02, 16), 0.2][:count],
}


@pytest.mark.parametrize("layout", ["compare", "grid"])
@pytest.mark.parametrize("spreads", SPREADS)
@pytest.mark.parametrize(("count", "reports"), [(2, 1000), (20, 250)])
def test_equal_variants_are_seldom_called_different(count, reports, spreads, layout):
    rng, alarms, uncorrected = np.random.default_rng(0), 0, []
    for _ in range(reports):
        comparison = simulate(rng, SPREADS[spreads](count), layout)
        alarms += any(verdict.word in ("better", "worse") for verdict in comparison.verdicts)
        others = [verdict.tuning.best for verdict in comparison.verdicts if verdict.word != "baseline"]
        uncorrected.append([paired(other, comparison.baseline.tuning.best, "test/loss") for other in others])
    print(f"{alarms / reports:.1%} of reports")
    assert alarms / reports <= 0.07
    if count == 20:  # the control: a t-test for each variant alone would fail
        assert (stats.ttest_1samp(uncorrected, 0, axis=2).pvalue < 0.05).any(1).mean() > 0.2


@pytest.mark.parametrize("layout", ["compare", "grid"])
def test_a_gap_of_five_deviations_is_found(layout):
    rng = np.random.default_rng(0)
    words = [simulate(rng, [0.01, 0.01], layout, 5 * 0.01 * math.sqrt(2)).verdicts[0].word for _ in range(300)]
    print(f"found in {words.count('better') / len(words):.1%}")
    assert words.count("better") / len(words) >= 0.9


def test_two_variants_get_the_paired_t_interval():
    ours, theirs = np.random.default_rng(0).normal(5, size=(2, 5))
    found = untuned(add=theirs, mine=ours)[1]["mine"].difference
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    found = estimate(ours.tolist())
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())


def test_rates_are_compared_on_shared_seeds_and_divergence_is_worst():
    assert best_rate({0.1: {0: 2.0, 1: 9.0}, 0.2: {0: 3.0}}, sign=-1) == 0.1
    assert best_rate({0.1: {0: 0.5, 1: 0.5}, 0.2: {0: 0.9, 1: None}}, sign=1) == 0.1
    assert best_rate({0.1: {0: None}, 0.2: {0: None}}, sign=1) is None


def test_the_seed_that_chose_the_rate_is_not_judged():
    def sweep(name, scores):
        return [variant(name, 0.001, {0: 9.0}), variant(name, 0.003, dict(enumerate(scores)))]

    mine = judge(sweep("add", [3.0, 3.0, 3.1, 3.2]) + sweep("mine", [1.0, 3.0, 3.1, 3.2]))[1]["mine"]
    assert (mine.word, mine.difference.count, mine.difference.mean, mine.tuning.edge) == ("equal", 3, 0, "highest")


def test_a_wild_variant_hides_nothing_and_borrows_nothing():
    noise = np.random.default_rng(0).normal(3, 0.005, (18, 3))
    crowd = {f"same{index}": each for index, each in enumerate(noise[2:])}
    comparison, found = untuned(
        add=noise[0], good=noise[1] - 0.06, wild=[3.3, 5.6, 3.4], flat=[5.6] * 3, broken=[2.0, None, 2.0], **crowd
    )
    words = [found[name].word for name in ("good", "wild", "flat", "broken")]
    assert words == ["better", "too few seeds", "worse", "diverged"] and comparison.verdicts[-1] is found["broken"]
    assert "diverged on 1 of 3 seeds" in sentence(comparison, found["broken"])


def test_a_collapse_on_every_seed_is_worse():
    crowd = {f"same{index}": each for index, each in enumerate(np.random.default_rng(0).normal(0.76, 0.004, (19, 3)))}
    assert untuned(SHARE, add=[0.76, 0.755, 0.765], none=[0.51, 0.57, 0.54], **crowd)[1]["none"].word == "worse"
    noisy = variant("add", 0.001, {0: 0.55, 1: 0.9, 2: 0.71}, SHARE)
    for stalled, word in ((True, "worse"), (False, "too few seeds")):
        guessing = variant("none", 0.001, dict.fromkeys(range(3), 0.5), SHARE, stalled)
        assert judge([noisy, guessing], SHARE)[1]["none"].word == word


def test_the_seeds_that_are_asked_for_would_do():
    def verdict(seeds):
        noise = stats.zscore(np.arange(seeds), ddof=1)
        return untuned(add=[3.0] * seeds, mine=2.95 + 0.06 * noise)[1]["mine"]

    needed = verdict(3).seeds_needed
    assert (verdict(needed - 1).word, verdict(needed).word) == ("too few seeds", "better")


def test_intervals_stay_in_range_and_never_vanish():
    comparison, found = untuned(SHARE, add=[0.5, 0.5], same=[0.5, 0.5], wide=[0.3, 0.9])
    assert found["wide"].tuning.best.score(comparison.metric).show(SHARE) == "60.0 (0.0 to 100.0)"
    assert found["wide"].difference.show(SHARE, "+") == "+10.0 (-50.1 to +50.1)"
    assert found["same"].tuning.best.score(comparison.metric).show(SHARE) == "50.0 (49.9 to 50.1)"
    assert found["same"].difference.show(SHARE, "+") == "+0.0 (-0.2 to +0.2)"


def test_rate_sensitivity_by_hand():
    assert rate_sensitivity([0.3, 0.5, 2.0, math.nan], initial_loss=0.7) == pytest.approx(2.2 / 4 - 0.3)
