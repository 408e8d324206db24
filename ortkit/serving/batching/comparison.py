"""Whether a request's part of a merged run is the answer that it gets alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkit.memory.dtypes import Array
from ortkit.serving.request import Outputs

# Rounding alone moves a short float by more than a tolerance that suits float32.
_LEAST_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


class Comparison:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._peaks: dict[str, float] = {}

    def difference(self, merged: Outputs, solo: Outputs) -> str | None:
        """How the first output that is out of tolerance differs."""
        for name, alone in solo.items():
            if amount := self._amount(name, _as_array(merged[name]), _as_array(alone)):
                return f"output {name!r} {amount} when its request is merged with others"
        return None

    def _amount(self, name: str, merged: Array, solo: Array) -> str | None:
        if merged.shape != solo.shape:
            return "changes shape"
        is_float = solo.dtype.kind == "f" or solo.dtype.name in _LEAST_TOLERANCES
        if not is_float:
            return None if np.array_equal(merged, solo) else "changes"
        tolerance = max(self._tolerance, _LEAST_TOLERANCES.get(solo.dtype.name, 0))
        merged, solo = merged.astype(np.float64), solo.astype(np.float64)
        finite = np.isfinite(solo)
        if not finite.all():
            if not np.array_equal(merged[~finite], solo[~finite], equal_nan=True):
                return "changes where it is not finite"
            merged, solo = merged[finite], solo[finite]
        if not solo.size:
            return None
        with np.errstate(all="ignore"):
            gaps, sizes = np.abs(merged - solo), np.abs(solo)
        # A sum that cancels to nearly 0 is no more exact than its terms, so a small value is
        # judged by the output's scale. That comes from a median, which one outlier cannot raise.
        self._peaks[name] = scale = max(self._peaks.get(name, 0), min(1, sizes.max()))
        if gaps.max() <= tolerance * scale:
            return None
        scale = max(scale, float(np.median(sizes)))
        within = (gaps <= tolerance * (sizes + scale)).all()
        return None if within else f"changes by {gaps.max():.3g}"


def _as_array(result: Any) -> Array:
    """A tensor, or the values of a classifier's maps."""
    if isinstance(result, list):
        return np.array([value for row in result for _, value in sorted(row.items())])
    return np.asarray(result)
