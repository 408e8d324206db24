import itertools

import pytest

from ortkit.timing.ratio import Ratio
from ortkit.tools.compare.limits import PassCriteria
from ortkit.tools.compare.schedule import Schedule

VAGUE, SLOWER, HARMLESS = Ratio(1, 0.5, 2), Ratio(1.2, 1.05, 1.4), Ratio(1, 0.9, 1.09)


def rounds_taken(schedule, seconds_each, *ratios):
    return next(n for n in itertools.count(1) if schedule.done(n, n * seconds_each, ratios) >= 1)


@pytest.mark.parametrize("callers", [1, 4])
@pytest.mark.parametrize("iterations", [1, 3, 7, 100, 1001])
def test_iterations_are_exact(iterations, callers):
    schedule = Schedule([1], 10, callers, iterations, PassCriteria())
    sizes = [schedule.calls(n)[0] for n in range(rounds_taken(schedule, 1, VAGUE))]
    assert sum(sizes) == iterations
    assert min(sizes) > 0
    assert len(sizes) >= min(6, iterations // callers)


@pytest.mark.parametrize(
    ("seconds_each", "fail_above", "ratios", "rounds"),
    [
        (0.25, None, [SLOWER], 12),
        (0.25, None, [SLOWER, VAGUE], 40),
        (0.25, 0.1, [HARMLESS], 12),
        (0.25, 0.1, [SLOWER], 120),
        (0.001, None, [VAGUE], 400),
        (5, None, [VAGUE], 6),
        (100, None, [VAGUE], 4),
    ],
)
def test_rounds_go_on_until_the_answer_is_plain_or_time_is_up(
    seconds_each, fail_above, ratios, rounds
):
    schedule = Schedule([1], 10, 1, None, PassCriteria(fail_above))
    assert rounds_taken(schedule, seconds_each, *ratios) == rounds


@pytest.mark.parametrize(
    ("pace_ms", "load_ms", "callers", "calls"),
    [(1, 2, 1, 10), (1, 50, 1, 50), (0.001, 2, 1, 100), (5000, 2, 1, 1), (5, 2, 4, 40)],
)
def test_a_round_is_short_but_worth_its_load(pace_ms, load_ms, callers, calls):
    assert Schedule([pace_ms], load_ms, callers, None, PassCriteria()).calls(0) == [calls]
