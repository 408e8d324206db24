"""When the search gives up on a candidate, on timings that are written down and not measured."""

import math
from types import SimpleNamespace

import pytest

import ortkit
from ortkit.timing.rounds import Round
from ortkit.tools.tune import worker_tasks
from ortkit.tools.tune.candidate import LoadedCandidate, SearchContext
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.search import Search

DEFAULT, OTHER = ortkit.Options(), ortkit.Options(spin=False)


class FakeWorker:
    alive = False

    def __init__(self, ms, cold_ms):
        self.ms, self.cold_ms = ms, cold_ms

    def call(self, task, *limits, **more):
        if task.func is worker_tasks.load:
            return task.args[1], {}
        if task.func is worker_tasks.time_round:
            samples = (self.cold_ms, *[self.ms] * (task.args[1] - 1))
            return Round(samples, sum(samples)), None
        return None


@pytest.mark.parametrize(
    ("default_ms", "ms", "cold_ms", "status", "is_timed"),
    [
        (0.05, 0.02, 2, "kept", True),
        (0.05, 1, 2, "dropped", True),
        (20, 500, 500, "dropped", False),
    ],
)
def test_only_a_long_probe_drops_a_candidate(default_ms, ms, cold_ms, status, is_timed):
    waiting = [FakeWorker(ms, cold_ms), FakeWorker(default_ms, default_ms)]
    workers = SimpleNamespace(take=waiting.pop, give_back=id, seconds_to_start=0)
    context = SearchContext(Goal(), SimpleNamespace(period=1, load_seconds=0), workers, math.inf)
    space = SimpleNamespace(callers=1, neighbours=lambda best: [({"spin": False}, OTHER)])
    default = LoadedCandidate(context, DEFAULT, 1)
    default.start()
    search = Search(context, space, default, lambda stage: None)
    search.run()
    tried = search.candidates[1]
    assert (tried.status, tried.speedup is not None) == (status, is_timed)
