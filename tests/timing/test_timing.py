import itertools
import threading
from collections import Counter

import pytest

from ortkit.bench.target import on_a_free_worker
from ortkit.timing import rounds as timing
from ortkit.timing.rounds import choose_iterations, time_in_turn


def samples(rounds):
    return [sample for round_ in rounds for sample in round_.samples_ms]


@pytest.mark.parametrize("callers", [1, 3])
@pytest.mark.parametrize("iterations", [1, 2, 7, 23, 100])
def test_iterations_are_exact_and_warmup_is_left_out(iterations, callers):
    log = []
    calls = [lambda: log.append("a"), lambda: log.append("b")]
    timings = time_in_turn(calls, iterations=iterations, warmup=2, callers=callers)
    assert [len(samples(rounds)) for rounds in timings] == [iterations] * 2
    assert Counter(log) == dict.fromkeys("ab", iterations + 2 * callers)


def test_only_the_fewest_rounds_start_after_a_deadline():
    [rounds] = time_in_turn([lambda: None], deadline=0)
    assert len(rounds) == timing.FEWEST_SAMPLES


def test_cases_take_turns_and_share_the_first_place():
    log = []
    time_in_turn([lambda name=name: log.append(name) for name in "abc"], iterations=3, warmup=0)
    assert "".join(log) == "abcbcacab"


def test_samples_cover_the_call_and_nothing_else(monkeypatch):
    now = [0]
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: now[0])

    def spend(milliseconds):
        now[0] += milliseconds * 1_000_000

    costs = itertools.chain([900], itertools.repeat(5))
    [rounds] = time_in_turn(
        [lambda: spend(next(costs))], iterations=4, warmup=1, on_round=lambda *_: spend(70)
    )
    assert samples(rounds) == [5.0] * 4
    assert sum(round_.wall_ms for round_ in rounds) == 20


def test_callers_really_overlap_and_wall_time_counts_them_once():
    together = threading.Barrier(4, timeout=30)
    [[round_]] = time_in_turn([together.wait], iterations=12, warmup=0, callers=4)
    assert max(round_.samples_ms) <= round_.wall_ms < sum(round_.samples_ms)


@pytest.mark.parametrize("callers", [1, 2])
def test_a_failing_call_is_raised(callers):
    with pytest.raises(ZeroDivisionError):
        time_in_turn([lambda: 1 / 0], callers=callers)


def test_a_count_is_chosen_even_with_no_warmup():
    [rounds] = time_in_turn([lambda: None], warmup=0)
    assert len(samples(rounds)) >= 100


@pytest.mark.parametrize(
    ("pace_ms", "callers", "count"),
    [
        (0.01, 1, 1000),
        (5, 1, 100),
        (5, 8, 240),
        (200, 1, 10),
        (200, 4, 12),
        (3000, 1, 3),
        (60_000, 1, 1),
    ],
)
def test_slower_cases_get_fewer_samples(pace_ms, callers, count):
    assert choose_iterations([pace_ms, pace_ms], callers) == count


def test_a_worker_serves_one_caller_at_a_time():
    served = Counter()

    def worker(name):
        busy = threading.Lock()

        def call():
            assert busy.acquire(blocking=False)
            served[name] += 1
            threading.Event().wait(0.0005)
            busy.release()

        return call

    call = on_a_free_worker([worker("a"), worker("b")], callers=5)
    time_in_turn([call], iterations=100, warmup=0, callers=5)
    assert served.total() == 100


@pytest.mark.parametrize(
    ("busy_naps", "waited"), [(0, (0, 0.1)), (4, (0.05, 0.2)), (999, (0.5, 0.6))]
)
def test_settling_ends_when_the_process_is_idle_or_in_any_case(monkeypatch, busy_naps, waited):
    naps = []
    monkeypatch.setattr(timing, "sleep", naps.append)
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(naps))
    monkeypatch.setattr(timing, "process_time", lambda: sum(naps[:busy_naps]))
    timing.settle()
    assert waited[0] <= sum(naps) < waited[1]
