"""Which merged requests to compare with solo runs: the first, the unfamiliar, and a sample."""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortkit.analysis.coupling.intervals import extremes
from ortkit.memory.dtypes import Array
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.keys import contents

_ROWS_NEEDED, _RUNS_NEEDED = 16, 4
_RUNS_PER_SAMPLE = 32
_MOST_KINDS_KEPT = 16384
_LARGEST_SWITCH = 4  # a shared feed of so few values may choose what the model does


@dataclass
class _Matches:
    """The distinct rows whose merged results matched their solo ones, and in how many runs."""

    rows: set[int] = field(default_factory=set)
    runs: int = 0
    is_enough: bool = False

    def add(self, rows: set[int]) -> None:
        if not (self.is_enough or rows <= self.rows):
            self.rows |= rows
            self.runs += 1
            self.is_enough = len(self.rows) >= _ROWS_NEEDED and self.runs >= _RUNS_NEEDED


@dataclass
class _Traits:
    """A coarse description of batches or of padded requests."""

    kinds: set[Hashable] = field(default_factory=set)
    maxima: dict[Hashable, int] = field(default_factory=dict)
    """The greatest value of each measure, kept exact since a threshold can lie anywhere."""

    def covers(self, other: _Traits) -> bool:
        return other.kinds <= self.kinds and all(
            size <= self.maxima.get(measure, -math.inf) for measure, size in other.maxima.items()
        )

    def add(self, other: _Traits) -> None:
        self.kinds |= other.kinds
        for measure, size in other.maxima.items():
            self.maxima[measure] = max(size, self.maxima.get(measure, size))


@dataclass(frozen=True)
class Check:
    """The requests of a batch to run alone, by index, and what their agreement would show."""

    indices: Sequence[int] = ()
    traits: _Traits = field(default_factory=_Traits)


class Evidence:
    """What merging has been seen to leave unchanged.

    A model may couple rows, or be affected by padding, only at some sizes or values. So a batch
    or a padded request is checked if it has a trait that no checked one had.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._merging, self._padding = _Matches(), _Matches()
        self._seen = _Traits()
        self._random = random.Random()

    def is_enough(self, *, padded: bool) -> bool:
        """Whether enough rows have matched for familiar batches to go unchecked."""
        return self._merging.is_enough and (self._padding.is_enough or not padded)

    def needed(self, batch: Batch, device: str, *, exact_lengths: bool, in_doubt: bool) -> Check:
        # A lone request meets no other's rows, and may be the same one every time.
        is_lone = len(batch.requests) == 1
        traits = _lone_traits(batch, device) if is_lone else _batch_traits(batch, device)
        trusts_merging = is_lone or self._merging.is_enough
        trusts_padding = is_lone or self._padding.is_enough
        everyone = in_doubt or not (trusts_merging and self._seen.covers(traits))
        indices = []
        for index in batch.padded:
            own = _padding_traits(batch, index, exact_lengths)
            if everyone or not (trusts_padding and self._seen.covers(own)):
                indices.append(index)
                traits.add(own)
        if everyone:
            return Check(range(len(batch.requests)), traits)
        if not indices and self._random.random() * _RUNS_PER_SAMPLE < 1:
            indices.append(self._random.choice(batch.padded or range(len(batch.requests))))
        return Check(indices, traits)

    def add(self, batch: Batch, check: Check, rows: Mapping[int, Sequence[Hashable]]) -> None:
        """Record that the check passed. `rows` has the contents of the requests that it took."""
        own = {index: set(map(hash, held)) for index, held in rows.items()}
        present = set().union(*own.values())
        # A row merged only with copies of itself can be right even if the model mixes rows.
        informative = {row for held in own.values() if held != present for row in held}
        if not informative and len(own) == len(batch.requests) > 1:
            return
        with self._lock:
            self._merging.add(informative)
            self._padding.add({row for index in batch.padded for row in own.get(index, ())})
            if len(self._seen.kinds) > _MOST_KINDS_KEPT:
                self._seen = _Traits()
            self._seen.add(check.traits)


def _lone_traits(batch: Batch, device: str) -> _Traits:
    return _Traits({(device, "lone", batch.rows > batch.own_rows)})


def _batch_traits(batch: Batch, device: str) -> _Traits:
    traits = _Traits({device})
    traits.kinds.update(key.rows.bit_length() for key in batch.keys)  # one row may be squeezed
    for name, array in batch.feeds.items():
        for axis, size in enumerate(array.shape):
            traits.kinds.add((name, axis, size.bit_length()))
            traits.maxima[name, axis] = size
        if name not in batch.layout.stacked and array.size <= _LARGEST_SWITCH:
            traits.kinds.add((name, contents(array), bool(batch.padded)))
        elif _is_float(array):
            traits.kinds.update((name, *end) for end in _range(array))
    return traits


def _padding_traits(batch: Batch, index: int, exact_lengths: bool) -> _Traits:
    traits = _Traits()
    sizes = zip(batch.keys[index].sizes, batch.sizes, strict=True)
    for dim, (size, padded) in enumerate(sizes):
        if added := padded - size:
            traits.kinds |= {
                (dim, "length", size.bit_length(), size if exact_lengths else None),
                (dim, "padding", added.bit_length()),
            }
            traits.maxima |= {(dim, "padding"): added, (dim, "shortness"): -size}
    for name, array in batch.requests[index].feeds.items():
        if _is_float(array) and (own := batch.layout.stacked.get(name)) and own.padded:
            traits.kinds.update((name, "padded", *end) for end in _range(array))
    return traits


def _is_float(array: Array) -> bool:
    """The proof covers integers. Large floats could outweigh a mask by way of a layer."""
    return array.dtype.kind in "fV"


def _range(array: Array) -> Iterator[tuple[str, Hashable]]:
    """The sign and the power of two of an array's least and greatest values."""
    if array.size:
        numbers = array if array.dtype.kind == "f" else array.astype(np.float32)
        least, greatest = extremes(numbers)
        yield "least", _magnitude(least)
        yield "greatest", _magnitude(greatest)


def _magnitude(value: float) -> Hashable:
    return (value > 0, math.frexp(value)[1]) if value and math.isfinite(value) else str(value)
