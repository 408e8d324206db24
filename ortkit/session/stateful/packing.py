"""Padded steps for GroupQueryAttention, which reads each row's tokens from the front of its cache.

A step's padding is moved behind its real tokens and is run as if it were text. No real token
attends to it there, and the next step writes over it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec


def has_tokens(spec: TensorSpec) -> bool:
    """Whether an output is likely [batch, tokens, ...], and not a result of the last token."""
    return spec.shape is None or (len(spec.shape) > 1 and not isinstance(spec.shape[1], int))


def real_first(real: Array) -> Array:
    """For each row, the indices of its real tokens and then those of its padding."""
    return np.argsort(~real, axis=1, kind="stable")


def in_order(arrays: Mapping[str, Array], order: Array) -> dict[str, Array]:
    """Arrays of [batch, tokens, ...], with each row's tokens in another order."""
    rows = np.arange(len(order))[:, None]
    return {name: array[rows, order] for name, array in arrays.items()}


def joined(steps: Sequence[Mapping[str, Any]], specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """The results of steps of one token, as one step would have given them."""
    return {
        name: np.concatenate([step[name] for step in steps], axis=1)
        if has_tokens(specs[name]) and np.shape(last)[1:2] == (1,)
        else last
        for name, last in steps[-1].items()
    }
