import numpy as np
import pytest

from ortkit.timing.ratio import Ratio, paired_ratio, shared_among, unpaired_ratio

TRIALS = 400


def misses(ratios, truth):
    return np.mean([not ratio.low <= truth <= ratio.high for ratio in ratios])


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.98, 1.02, "same"),
        (1.01, 1.02, "same"),
        (1.01, 1.2, "slower"),
        (0.7, 0.99, "faster"),
        (0.99, 1.2, "inconclusive"),
        (None, None, "inconclusive"),
    ],
)
def test_verdicts(low, high, verdict):
    assert Ratio(1, low, high).verdict == verdict


@pytest.mark.parametrize(("confidence", "t"), [(0.95, 4.303), (0.999, 31.599)])
def test_three_rounds_get_students_interval(confidence, t):
    ratio = paired_ratio([1, 1, 1], np.exp([0.1, 0.2, 0.3]), confidence)
    margin = t * 0.1 / 3**0.5
    assert np.log([ratio.low, ratio.value, ratio.high]) == pytest.approx(
        [0.2 - margin, 0.2, 0.2 + margin], abs=1e-3
    )


@pytest.mark.parametrize("ratio_of", [paired_ratio, unpaired_ratio])
def test_two_rounds_have_no_interval(ratio_of):
    assert ratio_of([1, 1], [2, 2]) == Ratio(pytest.approx(2), None, None)


@pytest.mark.parametrize("ratio_of", [paired_ratio, unpaired_ratio])
def test_a_clock_that_reads_zero_is_no_error(ratio_of):
    assert ratio_of([0] * 5, [0] * 5).verdict == "same"


def test_drift_that_slows_both_sides_cancels():
    drift = np.linspace(1, 5, 12)
    ratio = paired_ratio(drift, 1.25 * drift)
    assert (ratio.low, ratio.high) == pytest.approx((1.25, 1.25))


def test_a_wild_round_moves_nothing():
    ratio = paired_ratio([1] * 9 + [500], [1.25] * 10)
    assert (ratio.low, ratio.high) == pytest.approx((1.25, 1.25))


@pytest.mark.parametrize("rounds", [4, 6, 12, 60])
def test_the_interval_holds_as_often_as_it_says_under_heavy_tails(rounds):
    noise = np.exp(0.05 * np.random.default_rng(0).standard_t(2, (TRIALS, 2, rounds)))
    assert 0.01 < misses((paired_ratio(a, 1.2 * b) for a, b in noise), 1.2) < 0.08


def test_the_interval_holds_when_the_ratio_itself_drifts():
    spells = np.random.default_rng(0).lognormal(0, 0.1, (TRIALS, 50)).repeat(4, axis=1)
    assert misses((paired_ratio(np.ones(200), b) for b in spells), 1) < 0.1


def test_separate_runs_may_be_as_far_apart_as_their_rounds():
    random = np.random.default_rng(0)
    runs = random.lognormal(0, 0.05, (TRIALS, 2, 1)) * random.lognormal(0, 0.05, (TRIALS, 2, 10))
    assert misses((unpaired_ratio(a, b) for a, b in runs), 1) < 0.08
    assert all(unpaired_ratio(a, 2 * b).verdict == "slower" for a, b in runs)


def test_many_cases_raise_no_more_alarms_than_one():
    noise = np.random.default_rng(0).lognormal(0, 0.1, (100, 12, 2, 20))
    alarms = [misses((paired_ratio(*case, shared_among(12)) for case in run), 1) for run in noise]
    assert np.count_nonzero(alarms) <= 10
