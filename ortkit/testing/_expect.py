"""Checks that explain themselves, as pytest does not rewrite an installed package's asserts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ortkit.device import Tensor
from ortkit.errors import OrtkitError, TensorError
from ortkit.memory.dtypes import Array

__tracebackhide__ = True


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def expect_data(actual: Array | Tensor, wanted: Array, what: str) -> None:
    """The same shape, dtype and bytes."""
    got = actual.to_numpy() if isinstance(actual, Tensor) else actual
    expect(
        (got.shape, got.dtype) == (wanted.shape, wanted.dtype),
        f"{what}: expected {wanted.dtype} {wanted.shape}, got {got.dtype} {got.shape}.",
    )
    got, wanted = (np.ascontiguousarray(array).reshape(-1) for array in (got, wanted))
    bits = f"u{wanted.itemsize}"
    wrong = np.flatnonzero(got.view(bits) != wanted.view(bits))
    if wrong.size:
        first = wrong[0]
        raise AssertionError(
            f"{what}: wrong bytes in {wrong.size} of {wanted.size} elements. "
            f"Element {first} is {got[first]}, and should be {wanted[first]}."
        )


@contextmanager
def expect_refusal(what: str, kind: type[OrtkitError] = TensorError) -> Iterator[None]:
    try:
        yield
    except kind as refusal:
        expect(str(refusal), f"{what} was refused without a reason. Give the error a message.")
    else:
        raise AssertionError(f"{what} must be refused with a {kind.__name__}, and was accepted.")
