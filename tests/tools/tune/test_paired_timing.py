"""When a comparison ends and who wins it, on timings that are written down and not measured."""

import itertools
import math
from types import SimpleNamespace

import pytest

from ortkit._util.workers import TaskFailed
from ortkit.timing.rounds import Round
from ortkit.tools.tune.candidate import PairedTiming, SearchContext
from ortkit.tools.tune.goal import Goal


def side(*round_ms, spike_ms=None, order=None):
    """Every call of a round takes the same time, but for a few that take `spike_ms`."""
    times = itertools.cycle(round_ms)

    def run_round(number, count):
        if order is not None:
            order.append(round_ms[0])
        samples = (next(times),) * 95 + (spike_ms,) * 5 if spike_ms else (next(times),) * 100
        return Round(samples, sum(samples))

    return SimpleNamespace(run_round=run_round, seconds_per_request=0.01, callers=1)


class Queue:
    """Answers a request in `ms`, so that each caller waits for all the others."""

    seconds_per_request = 0.01

    def __init__(self, ms, callers):
        self.ms, self.callers = ms, callers

    def run_round(self, number, count):
        return Round((self.ms * self.callers,) * count, self.ms * count)

    def set_callers(self, callers):
        self.callers = callers


def paired(baseline, candidate, deadline=math.inf, **goal):
    return PairedTiming(
        SearchContext(Goal(**goal), SimpleNamespace(period=1), None, deadline), baseline, candidate
    )


@pytest.mark.parametrize(
    ("candidate_ms", "wins", "rounds"),
    [(20, False, 1), (12, False, 2), (10, False, 3), (9.9, False, 3), (8, True, 3)],
)
def test_a_clear_comparison_ends_early(candidate_ms, wins, rounds):
    run = paired(side(10), side(candidate_ms))
    assert (run.screen(math.inf), run.rounds) == (wins, rounds)


def test_noise_is_no_win_and_a_comparison_out_of_time_stops():
    run = paired(side(10), side(6, 14, 9))
    assert (run.screen(until=0), run.rounds) == (False, 3)
    assert not paired(side(10), side(7, 14)).confirm(math.inf)
    assert paired(side(10), side(8, 9)).confirm(math.inf)


def test_a_favoured_candidate_wins_unless_it_is_shown_to_be_worse():
    assert paired(side(10), side(6, 14, 9)).screen(until=0, favoured=True)
    assert paired(side(10), side(9.9)).screen(math.inf, favoured=True)
    assert not paired(side(10), side(10.2)).screen(math.inf, favoured=True)


def test_the_sides_take_turns_to_go_first():
    order = []
    paired(side(10, order=order), side(8, order=order)).screen(math.inf)
    assert order == [10, 8, 8, 10, 10, 8]


def test_the_limit_on_p99_comes_before_speed():
    spiky, steady = side(5, spike_ms=50), side(10)
    assert paired(steady, spiky).screen(math.inf)
    assert not paired(steady, spiky, max_p99_ms=20).screen(math.inf)
    assert paired(spiky, steady, max_p99_ms=20).confirm(math.inf)


def test_of_two_that_are_over_the_limit_a_much_nearer_one_wins_or_else_the_faster():
    assert paired(side(5, spike_ms=50), side(10), max_p99_ms=1).screen(math.inf)
    assert paired(side(10, spike_ms=45), side(5, spike_ms=50), max_p99_ms=1).screen(math.inf)


@pytest.mark.parametrize("decide", [PairedTiming.screen, PairedTiming.confirm])
def test_a_faster_side_that_is_over_the_limit_loses_callers_and_wins(decide):
    goal = {"objective": "throughput", "max_p99_ms": 100}
    run = paired(Queue(10, 8), Queue(5, 21), **goal)
    assert decide(run, math.inf)
    assert [(each.callers, each.p99_ms) for each in run.timings()] == [(8, 80), (16, 80)]

    run = paired(Queue(5, 21), Queue(10, 8), **goal)
    assert not decide(run, math.inf)
    assert [(each.callers, each.p99_ms) for each in run.timings()] == [(16, 80), (8, 80)]


@pytest.mark.parametrize("obstacle", [{"callers": 21}, {"deadline": 0}])
def test_no_callers_are_removed_if_they_were_asked_for_or_time_is_short(obstacle):
    run = paired(Queue(10, 8), Queue(5, 21), objective="throughput", max_p99_ms=100, **obstacle)
    assert (run.screen(until=0), run.timings()[1].callers) == (False, 21)


def test_a_restart_gives_the_comparison_its_time_again(monkeypatch):
    clock = SimpleNamespace(now=0)

    class Uneven(Queue):
        def run_round(self, number, count):
            clock.now += 1
            return Round((self.ms * self.callers,), (5, 20)[number % 2])

    monkeypatch.setattr("ortkit.tools.tune.candidate.monotonic", lambda: clock.now)
    monkeypatch.setattr("ortkit.measure.race.monotonic", lambda: clock.now)
    rounds = []
    for callers in (16, 21):
        clock.now = 0
        run = paired(Queue(10, 8), Uneven(5, callers), objective="throughput", max_p99_ms=100)
        run.screen(until=6)
        rounds.append(run.rounds)
    assert rounds == [5, 5]


def test_a_comparison_restarts_only_a_few_times():
    run = paired(Queue(10, 1), Queue(500, 64), objective="throughput", max_p99_ms=100)
    assert (run.screen(math.inf), run.timings()[1].callers) == (False, 8)


def test_a_confirmation_that_the_deadline_cuts_short_keeps_its_whole_rounds():
    def cut_after(rounds):
        quick = side(5)

        def run_round(number, count):
            if number == rounds:
                raise TaskFailed("unfinished", "The time ran out.")
            return quick.run_round(number, count)

        return paired(side(10), SimpleNamespace(**vars(quick) | {"run_round": run_round}))

    assert cut_after(3).confirm(math.inf)
    with pytest.raises(TaskFailed):
        cut_after(2).confirm(math.inf)


def test_throughput_counts_the_slow_calls_that_a_median_hides():
    spiky, steady = side(5, spike_ms=500), side(10)
    assert paired(steady, spiky, objective="latency").screen(math.inf)
    assert not paired(steady, spiky, objective="throughput").screen(math.inf)
