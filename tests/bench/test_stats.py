import pytest

from ortkit.bench.stats import round_medians, speedup, summarize, timing_warnings
from ortkit.timing.rounds import Round


def result(*rounds, case="batch=2"):
    rounds = [Round(tuple(samples), sum(samples)) for samples in rounds]
    return summarize("batch", case, "end_to_end", 2, rounds)


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([5, 5.1, 4.9], "It has 2.00x (1.90 to 2.10) the speed of full"),
        ([5, 5], "cannot tell"),
        ([3, 12, 6], "cannot tell"),
    ],
)
def test_a_speed_up_is_shown_only_if_the_rounds_support_it(times, words):
    usual = result(*[[10]] * len(times), case="full")
    assert words in speedup(usual, result(*[[time] for time in times]), "it")[0]


def test_statistics_follow_from_the_samples():
    summary = result(range(1, 51), range(51, 102))
    assert (summary.min_ms, summary.mean_ms, summary.max_ms) == (1, 51, 101)
    percentiles = (summary.p50_ms, summary.p90_ms, summary.p95_ms, summary.p99_ms)
    assert percentiles == pytest.approx((51, 91, 96, 100))
    assert summary.items_per_s == pytest.approx(2 / 0.051)
    assert round_medians(summary) == [25.5, 76]


def test_throughput_comes_from_wall_time():
    summary = summarize("single", "batch=1", "end_to_end", 1, [Round((10, 10, 10, 10), 20)])
    assert summary.items_per_s == 200


def test_steady_and_plentiful_samples_draw_no_warning():
    assert timing_warnings([result(*[[10, 10.5] * 5] * 10)], callers=1) == []


def test_drift_draws_one_warning_that_names_the_worst_case():
    results = [result([10] * 50, [20] * 50), result([10] * 50, [40] * 50, case="batch=9")]
    [warning] = timing_warnings(results, callers=1)
    assert "unstable in 2 of 2" in warning
    assert "batch=9" in warning


def test_few_samples_draw_one_warning():
    [warning] = timing_warnings([result([1] * 5), result([1] * 50), result([1] * 100)], callers=1)
    assert "in 2 of 3 cases: p99 needs 100, p95 needs 20, p90 needs 10." in warning
    assert "p90" not in timing_warnings([result([1] * 50)], callers=1)[0]


def test_callers_that_never_called_draw_a_warning():
    assert "8 callers" in timing_warnings([result([1] * 5)], callers=8)[-1]
