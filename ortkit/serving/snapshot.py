"""Copies of feeds, so that a caller may reuse its own while the request waits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortkit.device import Tensor, buffer_of, is_on_device
from ortkit.errors import OrtkitError
from ortkit.memory import dlpack
from ortkit.session.feeds import FeedReader

_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))


def snapshot(value: Any, reader: FeedReader) -> Any:
    """`value` with its host data copied. What cannot be copied is left for the run to refuse."""
    try:
        if isinstance(value, np.ndarray):
            return value.copy()
        if type(value) is dict or isinstance(value, Mapping):
            return {key: snapshot(item, reader) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [snapshot(item, reader) for item in value]
        if is_on_device(value):
            return Tensor(value.device, buffer_of(value))  # the caller may close its own
        if isinstance(value, _IMMUTABLE) or lies_on_a_device(value):
            return value
        return reader.buffer("A feed", value).read().copy()
    except (OrtkitError, MemoryError):
        return value


def lies_on_a_device(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_on_device(value)
    if dlpack.is_producer(value):
        return not dlpack.is_on_host(value)
    return hasattr(value, "__cuda_array_interface__")
