"""Measuring the memory that one call allocates."""

import tracemalloc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.timing.rounds import Call


def allocated_bytes(call: Call) -> int:
    """The host bytes that a warm call allocates for its results and its Python temporaries.

    tracemalloc cannot see the runtime's allocations, so results are judged by address: while the
    last call's are still held, an array that lies anywhere else must be new memory. So must one
    whose shape has changed: no buffer could be ready for it, so the runtime allocated it first.
    """
    held = call()
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        result = call()
        after, peak = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    earlier = list(_arrays(held))
    new = sum(
        array.nbytes
        for array in _arrays(result)
        if not any(array.shape == old.shape and np.may_share_memory(array, old) for old in earlier)
    )
    # Arrays that numpy itself allocated show in both counts.
    return max(new, after - before) + peak - after


def _arrays(value: object) -> Iterator[NDArray[Any]]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
