import pytest

from ortkit.bench import budget as budget_module
from ortkit.bench.budget import Budget, Clock

MIB, GIB = 1 << 20, 1 << 30


class Machine:
    """A clock and 8 GiB of memory, with a model of known cost running on them."""

    def __init__(self, seconds_per_item=0.001, bytes_per_item=0, fixed_bytes=0, arena=True):
        self.cost = seconds_per_item, bytes_per_item, fixed_bytes, arena
        self.now = self.rss = self.peak = 0
        self.sizes_run = []

    def run(self, items):
        seconds_per_item, bytes_per_item, fixed_bytes, arena = self.cost
        self.sizes_run.append(items)
        self.now += items * seconds_per_item
        self.peak = max(self.peak, fixed_bytes + (items - 1) * bytes_per_item)
        self.rss = self.peak if arena else 0


@pytest.fixture
def budget_on(monkeypatch):
    def make(machine, first_run_ms=1, workers=1):
        monkeypatch.setattr(budget_module, "perf_counter", lambda: machine.now)
        monkeypatch.setattr(budget_module, "rss_bytes", lambda: machine.rss)
        monkeypatch.setattr(budget_module, "peak_rss_bytes", lambda: machine.peak)
        monkeypatch.setattr(budget_module, "free_memory_bytes", lambda: 8 * GIB)
        return Budget(machine.run, 1, first_run_ms, workers)

    return make


def test_a_heavy_model_is_judged_without_running_the_large_case(budget_on):
    machine = Machine(seconds_per_item=3)
    budget = budget_on(machine, first_run_ms=3000)
    assert budget.excess_time(4) is None
    assert "19 minutes" in budget.excess_time(77)
    assert machine.sizes_run == [1]


def test_scenarios_share_a_minute_and_pass_on_what_they_save(budget_on):
    machine = Machine(seconds_per_item=0.05)
    budget, clock = budget_on(machine, first_run_ms=50), Clock()
    assert clock.next_deadline() == float("inf")
    clock.share_among(4, shapes=1)
    machine.now = 10
    assert clock.next_deadline() == 20
    machine.now = 14
    assert (deadline := clock.next_deadline()) == 26
    assert budget.excess_time(40, deadline=deadline) is None
    assert "28 seconds" in budget.excess_time(112, deadline=deadline)
    assert budget.excess_time(112) is None
    machine.now = 500
    assert clock.next_deadline() == 503


def test_compiling_each_new_shape_is_not_held_against_the_model(budget_on):
    class Compiling(Machine):
        def run(self, items):
            self.now += 0 if items in (1, *self.sizes_run) else 30
            super().run(items)

    budget = budget_on(Compiling(), first_run_ms=30_000)
    assert budget.excess_time(4) is None
    assert budget.excess_memory(4, asked_for=False) is None
    assert budget.excess_time(77) is None


@pytest.mark.parametrize("arena", [True, False])
def test_memory_is_refused_after_small_runs_only(budget_on, arena):
    machine = Machine(bytes_per_item=10 * MIB, arena=arena)
    assert "8.0 GiB is free" in budget_on(machine).excess_memory(10_000, asked_for=True)
    assert max(machine.sizes_run) <= 32


def test_a_fixed_cost_is_not_multiplied_by_the_items(budget_on):
    machine = Machine(seconds_per_item=1e-6, bytes_per_item=100, fixed_bytes=20 * MIB)
    assert budget_on(machine).excess_memory(100_000, asked_for=True) is None


def test_memory_that_hides_in_a_freed_heap_is_still_found(budget_on):
    machine = Machine(bytes_per_item=MIB, fixed_bytes=-40 * MIB)
    assert budget_on(machine).excess_memory(100_000, asked_for=True)


def test_default_cases_leave_half_of_the_memory_alone(budget_on):
    budget = budget_on(Machine(bytes_per_item=100 * MIB))
    assert budget.excess_memory(60, asked_for=False)
    assert budget.excess_memory(60, asked_for=True) is None


def test_every_worker_needs_its_own_memory(budget_on):
    assert budget_on(Machine(bytes_per_item=100 * MIB), workers=2).excess_memory(60, asked_for=True)
