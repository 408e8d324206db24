from types import SimpleNamespace

import pytest

from ortkit.optimize import speed


@pytest.mark.parametrize(("cost", "is_faster"), [(0.005, True), (0.01, False), (0.03, False)])
def test_a_speedup_is_the_ratio_of_the_times_that_calls_take(monkeypatch, cost, is_faster):
    spent = []
    monkeypatch.setattr(speed, "perf_counter", lambda: round(sum(spent), 9))
    monkeypatch.setattr(speed, "settle", lambda: None)
    before = SimpleNamespace(run=lambda size: spent.append(0.01 * size))
    after = SimpleNamespace(run=lambda size: spent.append(cost * size))
    found = speed.measure(before, after, [1, 2, 5], seconds=60)
    assert found.value == pytest.approx(0.01 / cost)
    assert speed.is_faster(found) == is_faster
