"""Which merged requests to compare with solo runs: the first, the unfamiliar, and a sample."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortkit.memory.dtypes import Array
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.forms import contents

_TRIAL_ROWS, _TRIAL_RUNS = 16, 4
_RUNS_PER_SAMPLE = 32
_MOST_TRAITS_KEPT = 16384
_LARGEST_SWITCH = 4  # a shared feed of so few values may choose what the model does
_STRIDES = 8  # a strided layer treats lengths differently by their remainder


@dataclass
class _Trial:
    """The distinct rows that came through a merge unchanged, and in how many runs."""

    rows: set[int] = field(default_factory=set)
    runs: int = 0
    is_over: bool = False

    def add(self, rows: set[int]) -> None:
        if not (self.is_over or rows <= self.rows):
            self.rows |= rows
            self.runs += 1
            self.is_over = len(self.rows) >= _TRIAL_ROWS and self.runs >= _TRIAL_RUNS


@dataclass(frozen=True)
class Check:
    """The requests of a batch to run alone, by index, and what their agreement would show."""

    indices: Sequence[int] = ()
    traits: frozenset[Hashable] = frozenset()


class Evidence:
    """What merging has been seen to leave unchanged.

    A model may couple rows, or feel padding, only at some sizes or values. So each batch and each
    padded request is described by coarse traits, and one that shows a new trait is checked.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._merging, self._padding = _Trial(), _Trial()
        self._traits: set[Hashable] = set()
        self._random = random.Random()

    def needed(self, batch: Batch, device: str, *, exact_lengths: bool) -> Check:
        traits = {device, *_batch_traits(batch)}
        everyone = not (self._merging.is_over and traits <= self._traits)
        indices = []
        for index in batch.padded:
            own = set(_padding_traits(batch, index, exact_lengths))
            if everyone or not (self._padding.is_over and own <= self._traits):
                indices.append(index)
                traits |= own
        if everyone:
            return Check(range(len(batch.requests)), frozenset(traits))
        if not indices and self._random.random() * _RUNS_PER_SAMPLE < 1:
            indices.append(self._random.choice(batch.padded or range(len(batch.requests))))
        return Check(indices, frozenset(traits))

    def add(self, batch: Batch, check: Check, rows: Mapping[int, Sequence[Hashable]]) -> None:
        """Record that the check passed. `rows` has the contents of the requests that it took."""
        own = {index: set(map(hash, held)) for index, held in rows.items()}
        present = set().union(*own.values())
        # Beside copies of itself a row can come out right in a model that mixes rows.
        telling = {row for held in own.values() if held != present for row in held}
        if not telling and len(own) == len(batch.requests):
            return
        with self._lock:
            self._merging.add(telling)
            self._padding.add({row for index in batch.padded for row in own.get(index, ())})
            if len(self._traits) > _MOST_TRAITS_KEPT:
                self._traits = set()
            self._traits |= check.traits


def _batch_traits(batch: Batch) -> Iterator[Hashable]:
    for name, array in batch.feeds.items():
        for axis, size in enumerate(array.shape):
            yield name, axis, size.bit_length()
        if name not in batch.layout.stacked and array.size <= _LARGEST_SWITCH:
            yield name, contents(array)
        else:
            yield from ((name, *end) for end in _range(array))


def _padding_traits(batch: Batch, index: int, exact_lengths: bool) -> Iterator[Hashable]:
    sizes = zip(batch.forms[index].sizes, batch.sizes, strict=True)
    for dim, (size, padded) in enumerate(sizes):
        if size < padded:
            exact = exact_lengths or size < _STRIDES
            yield dim, "length", size if exact else -size.bit_length()
            yield dim, "remainder", size % _STRIDES
            yield dim, "padding", (padded - size).bit_length()
    for name, array in batch.requests[index].feeds.items():
        if (stacked := batch.layout.stacked.get(name)) and stacked.padded:
            yield from ((name, "padded", *end) for end in _range(array))


def _range(array: Array) -> Iterator[tuple[str, Hashable]]:
    """The sign and the power of two of an array's least and greatest values."""
    if array.size and array.dtype.kind != "O":
        numbers = array if array.dtype.kind in "biuf" else array.astype(np.float32)
        yield "least", _magnitude(float(numbers.min()))
        yield "greatest", _magnitude(float(numbers.max()))


def _magnitude(value: float) -> Hashable:
    return (value > 0, math.frexp(value)[1]) if value and math.isfinite(value) else str(value)
