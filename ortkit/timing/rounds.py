"""Timing calls: warm-up, interleaved rounds and concurrent callers. Knows nothing of models."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import median
from time import perf_counter, perf_counter_ns, process_time, sleep
from typing import TypeAlias

from ortkit.timing.alternation import Alternation

Call: TypeAlias = Callable[[], object]
"""A function of no arguments, to time."""

FEWEST_SAMPLES = 3
_ROUNDS = 10
_ROUNDS_TOGETHER, _STEADY_CALLS = 3, 10
# A case is sampled until it has enough for a p99 or has used its time, whichever comes first.
# A very quick case takes more samples than that, since they cost little.
_ENOUGH_SAMPLES, _CASE_MS = 100, 2000
_MOST_SAMPLES, _QUICK_CASE_MS = 1000, 50
_SLOWEST_ROUND_MS = 20_000  # beyond this, one sample has to do
_WARMUP_CALLS, _WARMUP_MS = 10, 150
# Other threads' CPU time is counted at each tick of the system's clock, so a nap must span one.
_NAP_SECONDS = 0.032 if sys.platform == "win32" else 0.011
_IDLE_SHARE, _LONGEST_SPIN_SECONDS = 0.1, 0.5


@dataclass(frozen=True)
class Round:
    """An unbroken stretch of calls to one case."""

    samples_ms: tuple[float, ...]
    wall_ms: float

    @cached_property
    def median_ms(self) -> float:
        return median(self.samples_ms)

    @property
    def wall_ms_per_call(self) -> float:
        return self.wall_ms / len(self.samples_ms)


RunRound: TypeAlias = Callable[[Call, int], Round]


def time_in_turn(
    calls: Sequence[Call],
    *,
    iterations: int | None = None,
    warmup: int | None = None,
    callers: int = 1,
    on_round: Callable[[float, list[list[Round]]], None] = lambda done, rounds: None,
    deadline: float = math.inf,
) -> list[list[Round]]:
    """The rounds of each call, taken in turn so that a drifting machine slows all of them alike.

    Each call gets `iterations` samples after `warmup` untimed calls by every caller.
    Either one, if None, is chosen by the clock. After each round, `on_round` is told how much is
    done, from 0 to 1, and the rounds so far. No more than the fewest rounds start after
    `deadline`, which is by `perf_counter`.
    """
    with round_runner(callers) as run_round:
        if warmup == 0 and iterations is None:
            warmup = 1  # the count has to be chosen from something
        paces = [warm_up(run_round, call, warmup, callers) for call in calls]
        count = iterations or choose_iterations(paces, callers)
        sizes = split_calls(count, _choose_rounds(count, callers), callers)

        def time_side(call: Call, number: int) -> Round:
            return run_round(call, sizes[number])

        timings = Alternation(partial(time_side, call) for call in calls)
        while timings.rounds < len(sizes):
            timings.run_round()
            on_round(timings.rounds / len(sizes), timings.by_side())
            if timings.rounds >= FEWEST_SAMPLES and perf_counter() > deadline:
                break
        return timings.by_side()


def settle() -> None:
    """Wait until this process's threads stop spinning, as the runtime's do after each run."""
    deadline = perf_counter() + _LONGEST_SPIN_SECONDS
    while perf_counter() < deadline:
        used = process_time()
        sleep(_NAP_SECONDS)
        if process_time() - used < _IDLE_SHARE * _NAP_SECONDS:
            return


def choose_iterations(paces_ms: Sequence[float], callers: int) -> int:
    """One count for all the cases, from the wall time that a call of each one takes."""
    round_ms = max(sum(paces_ms), 1e-6)
    mean_ms = round_ms / len(paces_ms)
    enough = max(_ENOUGH_SAMPLES, _ROUNDS_TOGETHER * _STEADY_CALLS * callers)
    count = max(
        min(enough, int(_CASE_MS / mean_ms)),
        min(_MOST_SAMPLES, int(_QUICK_CASE_MS / mean_ms)),
        FEWEST_SAMPLES if round_ms < _SLOWEST_ROUND_MS else 1,
    )
    # A whole number of calls each: callers left idle at the end would lower the throughput.
    return -(-count // callers) * callers


def warm_up(run_round: RunRound, call: Call, warmup: int | None, callers: int) -> float:
    """Returns the best wall time per call that was seen."""
    best_ms, spent_ms = float("inf"), 0.0
    for _ in range(_WARMUP_CALLS if warmup is None else warmup):
        wall_ms = run_round(call, callers).wall_ms
        best_ms, spent_ms = min(best_ms, wall_ms / callers), spent_ms + wall_ms
        if warmup is None and spent_ms > _WARMUP_MS:
            break
    return best_ms


def split_calls(count: int, rounds: int, callers: int) -> list[int]:
    """`count` split into rounds, each a multiple of `callers` but for the last."""
    waves, left_over = divmod(count, callers)
    sizes = [(waves + number) // rounds * callers for number in range(rounds)]
    sizes[-1] += left_over
    return sizes


def _choose_rounds(count: int, callers: int) -> int:
    if callers == 1:
        return min(_ROUNDS, count)
    # Callers need several calls each to reach a steady state, so they get fewer, longer rounds.
    waves = count // callers
    return max(1, min(_ROUNDS_TOGETHER, waves // 2), min(_ROUNDS, waves // _STEADY_CALLS))


@contextmanager
def round_runner(callers: int) -> Iterator[RunRound]:
    """Gives a function that times so many calls, shared out among `callers` threads."""
    if callers == 1:
        yield _run_alone
        return
    with ThreadPoolExecutor(callers, thread_name_prefix="ortkit-caller") as threads:
        yield lambda call, count: _run_together(threads, callers, call, count)


def _run_alone(call: Call, count: int) -> Round:
    samples = _in_ms(_time_calls(call, count))
    return Round(samples, sum(samples))


def _run_together(threads: ThreadPoolExecutor, callers: int, call: Call, count: int) -> Round:
    barrier = threading.Barrier(callers)

    def caller(number: int) -> list[tuple[int, int]]:
        barrier.wait()
        return _time_calls(call, (count + number) // callers)

    try:
        futures = [threads.submit(caller, number) for number in range(callers)]
        spans = [span for future in futures for span in future.result()]
    finally:
        barrier.abort()  # frees the others if a thread could not be started
    wall_ns = max(end for _, end in spans) - min(start for start, _ in spans)
    return Round(_in_ms(spans), wall_ns / 1e6)


def _time_calls(call: Call, count: int) -> list[tuple[int, int]]:
    spans = []
    for _ in range(count):
        start = perf_counter_ns()
        call()
        spans.append((start, perf_counter_ns()))
    return spans


def _in_ms(spans: Sequence[tuple[int, int]]) -> tuple[float, ...]:
    return tuple((end - start) / 1e6 for start, end in spans)
