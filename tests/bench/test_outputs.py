import ml_dtypes
import numpy as np
import pytest

from ortkit.bench.outputs import differing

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
