import pytest

from ortkit.tools.compare.sides import calls_in_a_round, split_iterations


@pytest.mark.parametrize("callers", [1, 4])
@pytest.mark.parametrize("iterations", [1, 3, 7, 100, 1001])
def test_iterations_are_exact(iterations, callers):
    sizes = split_iterations(iterations, 10, callers)
    assert sum(sizes) == iterations
    assert min(sizes) > 0
    assert len(sizes) >= min(6, iterations // callers)


@pytest.mark.parametrize(
    ("pace_ms", "load_ms", "callers", "calls"),
    [(1, 2, 1, 10), (1, 50, 1, 50), (0.001, 2, 1, 100), (5000, 2, 1, 1), (5, 2, 4, 40)],
)
def test_a_round_is_short_but_worth_its_load(pace_ms, load_ms, callers, calls):
    assert calls_in_a_round(pace_ms, load_ms, callers) == calls
