import ml_dtypes
import numpy as np
import pytest

from ortkit.accuracy.tolerance import (
    LOWER_PRECISION,
    REWRITE_ON_DEVICE,
    ROUNDING,
    ShareOfLargest,
    difference,
    differing,
    scale_of,
)

ODD = np.array([1, np.nan, np.inf], np.float32)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (ODD, ODD.copy()),
        (np.float32([1, 0]), np.float32([1 + 1e-6, 1e-7])),
        (np.ones(2, ml_dtypes.bfloat16), np.ones(2, ml_dtypes.bfloat16)),
        (np.zeros((0, 3)), np.zeros((0, 3))),
        (np.array(["a"], object), np.array(["a"], object)),
        ([{"cat": 0.25}], [{"cat": 0.25}]),
        (None, None),
    ],
)
def test_the_same(expected, actual):
    assert differing({"y": expected}, {"y": actual}) == []


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (ODD, np.float32([2, np.nan, np.inf])),
        (ODD, np.float32([1, 0, np.inf])),
        (np.float32([1e-9]), np.float32([2e-9])),
        (np.int64([10**9]), np.int64([10**9 + 1])),
        (np.ones((2, 1)), np.ones((2, 2))),
        (np.ones(2, np.float32), np.ones(2, np.float64)),
        (np.array(["a"], object), np.array(["b"], object)),
        ([{"cat": 0.25}], [{"cat": 0.5}]),
        ([np.ones(2)], [np.ones(2), np.ones(2)]),
        (np.ones(1), None),
    ],
)
def test_different(expected, actual):
    assert differing({"y": expected}, {"y": actual}) == ["y"]


def test_a_missing_output_differs():
    assert differing({"y": np.ones(1)}, {}) == ["y"]


@pytest.mark.parametrize("tolerance", [ROUNDING, LOWER_PRECISION])
def test_one_large_value_does_not_hide_an_error_in_the_small_ones(tolerance):
    expected, actual = np.float32([1000, 0.01, 0.01]), np.float32([1000, 0.06, 0.01])
    assert difference(expected, actual, tolerance) == "changes by 0.05"


@pytest.mark.parametrize("tolerance", [ROUNDING, REWRITE_ON_DEVICE])
def test_infinity_agrees_only_with_itself(tolerance):
    masked = np.float32([0.5, -np.inf])
    assert difference(masked, masked.copy(), tolerance) is None
    assert difference(masked, np.abs(masked), tolerance) == "changes where it is not finite"
    assert difference(masked, masked + 1, tolerance) == "changes by 1"


def test_a_share_of_the_largest_value_is_taken_as_given_in_any_dtype():
    expected, actual = np.float16([1000, 1]), np.float16([1000, 1.5])
    assert not difference(expected, actual, ShareOfLargest(1e-3))
    assert difference(expected, actual, ShareOfLargest(1e-4))


def test_values_near_zero_are_judged_by_the_scale_of_earlier_ones():
    expected, actual = np.float32([1e-7]), np.float32([3e-7])
    assert difference(expected, actual)
    assert not difference(expected, actual, scale=scale_of(np.float32([0.5, np.inf])))


def test_the_default_follows_the_coarsest_precision_and_a_given_share_does_not():
    expected, actual = np.float32([1, 2]), np.float32([1.002, 2])
    assert difference(expected, actual, ROUNDING.at("float32"))
    assert not difference(expected, actual, ROUNDING.at("float32", "tf32"))
    assert difference(expected, actual, ShareOfLargest(1e-4).at("tf32"))
