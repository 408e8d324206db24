import ml_dtypes
import numpy as np
import pytest

from ortkit.measure.distance import distance

f32, NAN, INF = np.float32, np.nan, np.inf


def text(*words):
    return np.array(words, object)


@pytest.mark.parametrize(
    ("a", "b", "same", "error", "cosine"),
    [
        (f32([3, 4]), f32([4, 3]), False, 1, 0.96),
        (f32([1, 0]), f32([1, 1e-6]), True, 1e-6, 1),
        (f32(2), f32(-2), False, 4, -1),
        (f32([0, 0]), f32([0, 0]), True, 0, None),
        (f32([0, 0]), f32([0, 2]), False, 2, 0),
        (np.float64([3e200, 4e200]), np.float64([4e200, 3e200]), False, 1e200, 0.96),
        (f32([1, NAN, INF]), f32([1, NAN, INF]), True, 0, 1),
        (f32([NAN, INF]), f32([NAN, INF]), True, None, None),
        (f32([1, 1]), f32([1, NAN]), False, None, 1),
        (f32([1, INF]), f32([1, -INF]), False, None, 1),
        (np.int64([2**62]), np.int64([2**62 + 1]), False, 1, 1),
        (np.uint8([0]), np.uint8([255]), False, 255, 0),
        (np.int32([7]), np.int64([7]), True, 0, 1),
        (np.array([True, True]), np.array([True, False]), False, 1, 0.5**0.5),
        (f32([1.001]), np.float16([1]), False, 0.001, 1),
        (np.ones(2, ml_dtypes.bfloat16), np.full(2, 2, ml_dtypes.bfloat16), False, 1, 1),
        (np.ones(2, ml_dtypes.int4), np.full(2, -7, ml_dtypes.int4), False, 8, -1),
        (np.zeros((0, 3)), np.zeros((0, 3)), True, None, None),
        (text("a", "b"), text("a", "b"), True, None, None),
        ([f32([3]), f32([[4]])], [f32([4]), f32([[3]])], False, 1, 0.96),
        ([{"cat": 0.6, "dog": 0.8}], [{"dog": 0.6, "cat": 0.8}], False, 0.2, 0.96),
        ({1: "a"}, {1: "a"}, True, None, None),
        (None, None, True, None, None),
    ],
)
def test_figures(a, b, same, error, cosine):
    found = distance(a, b)
    assert found.same is same
    for figure, expected in ((found.max_error, error), (found.cosine, cosine)):
        assert figure == (None if expected is None else pytest.approx(expected, rel=1e-3))


@pytest.mark.parametrize(
    ("a", "b", "note"),
    [
        (np.ones((2, 1)), np.ones((1, 2)), "A's shape is [2, 1] and B's [1, 2]"),
        (text("a", "b"), text("a", "c"), "1 of 2 values differ"),
        (text("1"), f32([1]), "A gives text and B numbers"),
        (f32([1]), None, "A gives numbers and B nothing"),
        ([{"a": 1.0}], f32([[1]]), "A gives a sequence and B numbers"),
        ([f32([1])], [], "A's sequence has 1 items and B's 0"),
        ({"a": 1.0}, {"b": 1.0}, "the maps have different keys"),
        (f32([1, 1]), f32([1, NAN]), "NaN or infinity on one side at 1 of 2 values"),
    ],
)
def test_differences_that_have_no_size(a, b, note):
    found = distance(a, b)
    assert (found.same, found.max_error, found.note) == (False, None, note)
