"""Whether two runs gave the same outputs, whatever kind of value they are."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Threads may add in another order from one run to the next, which moves the last bits.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


def differing(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float | None = None
) -> list[str]:
    """The names of the outputs that are missing or not the same.

    A float may be off by `tolerance` times the largest size in its output.
    """
    return [
        name
        for name, value in expected.items()
        if name not in actual or not _same(value, actual[name], tolerance)
    ]


def _same(expected: Any, actual: Any, tolerance: float | None) -> bool:
    if expected is None or actual is None:
        return expected is actual
    if isinstance(expected, Mapping):
        return (
            isinstance(actual, Mapping)
            and len(expected) == len(actual)
            and not differing(expected, actual, tolerance)
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(expected) == len(actual)
            and all(_same(*pair, tolerance) for pair in zip(expected, actual, strict=True))
        )
    return _same_array(np.asarray(expected), np.asarray(actual), tolerance)


def _same_array(expected: NDArray[Any], actual: NDArray[Any], tolerance: float | None) -> bool:
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if "float" not in expected.dtype.name:  # by name, to take in bfloat16 and its like
        return bool(np.array_equal(expected, actual))
    if tolerance is None:
        tolerance = _TOLERANCE if expected.itemsize > 2 else _HALF_PRECISION_TOLERANCE
    wide = np.float64 if expected.itemsize > 4 else np.float32
    expected, actual = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    scale = float(np.max(np.abs(expected), where=np.isfinite(expected), initial=0))
    with np.errstate(all="ignore"):
        return bool(np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
