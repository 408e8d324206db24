"""Whether two outputs agree, and the named policies that say how closely they must."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortkit.accuracy import metrics
from ortkit.memory.dtypes import Array

# Rounding alone moves a short float by more than a tolerance that suits float32. TF32 has
# float16's ten bits of fraction.
_LEAST_SHARES = {"float16": 1e-2, "tf32": 1e-2, "bfloat16": 5e-2}
_LEAST_SHARE_OF_A_BYTE = 1e-2


@dataclass(frozen=True)
class Tolerance:
    """Each float may be off by `share` of its own size plus the output's typical size.

    The typical size counts because a sum that cancels to nearly 0 is no more exact than its terms.
    It is the median, or the largest size up to 1, so one outlier cannot loosen the check.
    """

    share: float

    def at(self, *precisions: str) -> "Tolerance":
        """This policy for outputs of providers that compute float32 in these precisions."""
        return Tolerance(max([self.share, *(_LEAST_SHARES.get(each, 0) for each in precisions)]))

    def allows(self, errors: Array, expected: Array, dtype: np.dtype[Any], scale: float) -> bool:
        least = _LEAST_SHARE_OF_A_BYTE if dtype.itemsize == 1 else _LEAST_SHARES.get(dtype.name, 0)
        share, scale = max(self.share, least), max(scale, _scale(expected))
        if (worst := metrics.largest(errors)) <= share * scale:  # these two cases need no median
            return True
        sizes = np.abs(expected)
        if worst > share * 2 * max(scale, float(sizes.max())):
            return False
        return bool((errors <= share * (sizes + max(scale, float(np.median(sizes))))).all())


@dataclass(frozen=True)
class ShareOfLargest(Tolerance):
    """Each float may be off by `share` of the largest size in its output, whatever the dtype."""

    def at(self, *precisions: str) -> Tolerance:
        return self

    def allows(self, errors: Array, expected: Array, dtype: np.dtype[Any], scale: float) -> bool:
        return metrics.largest(errors) <= self.share * metrics.largest(expected)


ROUNDING = Tolerance(1e-4)
"""The same computation, though threads or kernels may add in another order."""
LOWER_PRECISION = Tolerance(1e-2)
"""The same model, computed in half precision."""
REWRITE_ON_DEVICE = ShareOfLargest(3e-3)
"""One node on random values that have no outliers, on a GPU, which may multiply in TF32."""


def difference(
    expected: Any, actual: Any, tolerance: Tolerance = ROUNDING, scale: float = 0
) -> str | None:
    """How `actual` departs from `expected`, as in "changes by 0.05", or None if they agree.

    Only floats have a tolerance. `scale` is the least typical size to assume.
    """
    try:
        expected, actual = metrics.flatten_pair(expected, actual)
    except metrics.NotComparable:
        return "changes shape"
    dtype = expected.dtype
    if not metrics.is_text(expected) and dtype != actual.dtype:
        return "changes type"
    if not metrics.is_float(expected):
        return None if np.array_equal(expected, actual) else "changes"
    expected, actual, unlike = metrics.finite_parts(expected, actual)
    if unlike:
        return "changes where it is not finite"
    errors = metrics.errors(expected, actual)
    if tolerance.allows(errors, expected, dtype, scale):
        return None
    return f"changes by {metrics.largest(errors):.3g}"


def differing(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: Tolerance = ROUNDING
) -> list[str]:
    """The names of the outputs that are missing or do not agree."""
    return [
        name
        for name, value in expected.items()
        if name not in actual or difference(value, actual[name], tolerance)
    ]


def scale_of(value: Any) -> float:
    """A `scale` for later values of the same output, which may all happen to be near 0."""
    flat, _ = metrics.flatten_pair(value, value)
    return _scale(flat[np.isfinite(flat)]) if metrics.is_float(flat) else 0


def _scale(finite: Array) -> float:
    return min(1, metrics.largest(finite))
