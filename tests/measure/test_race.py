"""When a race stops, on times that are written down and a clock that they move."""

import itertools
import random
from types import SimpleNamespace

import pytest

from ortkit.measure import race
from ortkit.measure.race import Question, Race
from ortkit.optimize import speed

NOISY = (0.6, 1.7, 1.1, 0.8, 1.3)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for name in ("ortkit.measure.race.monotonic", "ortkit.optimize.speed.monotonic"):
        monkeypatch.setattr(name, lambda: clock.now)
    monkeypatch.setattr(speed, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(speed, "settle", lambda: None)
    return clock


@pytest.mark.parametrize(
    ("question", "ratios", "seconds", "rounds"),
    [
        (Question(), [(1.2,)], 1000, 12),
        (Question(), [(1.0,)], 1000, 12),
        (Question(), [(1.2,), NOISY], 20.75, 20),
        (Question(most_rounds=30), [NOISY], 1000, 30),
        (Question(), [NOISY], 0, 3),
        (Question(bar=1.1), [(0.98, 1.02)], 1000, 12),
        (Question(bar=1.1), [(1.05, 1.15, 1.1)], 50.75, 50),
        (Question(drops_losers=True), [(2,)], 1000, 1),
        (Question(), [(0.2, 0.4)], 1000, 12),
        (Question(widest=1.01, most_rounds=25), [(0.2, 0.4, 0.3)], 1000, 25),
    ],
)
def test_rounds_go_on_until_the_question_is_settled_or_time_is_up(
    clock, question, ratios, seconds, rounds
):
    def second(number):
        clock.now += 1
        return [each[number % len(each)] for each in ratios]

    timed = Race([lambda number: [1] * len(ratios), second], list)
    timed.run(question, race.monotonic() + seconds)
    assert timed.rounds == rounds


def session(clock, seconds, stalls=()):
    """Each run takes `seconds`, and the next of `stalls` more."""
    stalls = itertools.chain(stalls, itertools.repeat(0))

    def run(feeds):
        clock.now += seconds + next(stalls)

    return SimpleNamespace(run=run)


def test_stalls_on_a_busy_machine_do_not_inflate_a_gain(clock):
    busy = session(clock, 0.0017, itertools.cycle([0.05, 0.05, 0.05, 0, 0.05]))
    found = speed.measure(busy, session(clock, 0.001), [{}] * 3, 5)
    assert found.value == pytest.approx(1.7, rel=0.01)


def test_a_gain_that_noise_hides_is_timed_again(clock):
    stalls = [stall for stall in (0, 0.3, 0.02, 0.2) * 4 for _ in range(2)]
    found = speed.measure(session(clock, 0.17), session(clock, 0.1, stalls), [{}], 5)
    assert found.value == pytest.approx(1.7, rel=0.05)
    assert speed.is_faster(found)
    assert not speed.is_unsteady(found)


def test_a_slow_model_gets_enough_rounds_to_show_its_gain_on_an_unsteady_machine(clock):
    draw = random.Random(0).uniform

    def unsteady(seconds):  # its speed changes from one round to the next
        spells = (seconds * draw(0, 0.6) for _ in itertools.count())
        return session(clock, seconds, (stall for stall in spells for _ in range(8)))

    gains = (speed.measure(unsteady(0.125), unsteady(0.1), [{}], 5, rough=True) for _ in range(200))
    assert sum(map(speed.is_faster, gains)) > 140


def test_noise_does_not_prolong_a_race_of_equals(clock):
    def seconds(stalls):
        started = clock.now
        found = speed.measure(session(clock, 0.1), session(clock, 0.1, stalls), [{}], 5)
        assert not speed.is_faster(found)
        return clock.now - started

    stalls = [stall for stall in (0, 0.02, 0, 0.02, 0) for _ in range(2)]
    assert seconds(itertools.cycle(stalls)) < 8
