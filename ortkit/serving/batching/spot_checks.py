"""Which merged requests to compare with solo runs: the first, the unfamiliar, and a sample.

The proof reads only the graph. It cannot see which kernel a device picks for a size, or that a
request's values overflow. So a run is checked if it has a trait that no checked run had.
"""

from __future__ import annotations

import math
import random
import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from ortkit.analysis.coupling.intervals import extremes
from ortkit.memory.dtypes import Array
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.keys import contents

_ROWS_NEEDED, _ROWS_PER_RUN = 16, 4
_RUNS_PER_SAMPLE = 32
_CHECKS_AFTER_A_FAULT = 256  # requests
_MOST_TRAITS_KEPT = 16384
_LARGEST_SWITCH = 4  # a shared feed of so few values may choose what the model does

_Traits: TypeAlias = dict[Hashable, int]
"""Each trait with its amount, such as the size of an axis. A larger amount covers a smaller one."""


class Check(NamedTuple):
    """The requests of a batch to run alone, by index, and the traits that they would clear."""

    indices: Sequence[int] = ()
    traits: Sequence[_Traits] = ()


class SpotChecks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cleared: _Traits = {}
        # These two are kept for merging (False) and for padding (True).
        self._agreed_rows: dict[bool, set[int]] = {False: set(), True: set()}
        self._checks_owed = {False: 0, True: 0}
        self._random = random.Random()

    def is_enough(self, *, padded: bool) -> bool:
        """Whether enough distinct rows have agreed for familiar batches to go unchecked."""
        return min(len(self._agreed_rows[False]), len(self._agreed_rows[padded])) >= _ROWS_NEEDED

    def distrust(self, *, only_padding: bool) -> None:
        """An answer was wrong, perhaps in a familiar run. Check every request for a while."""
        with self._lock:
            self._checks_owed[True] = _CHECKS_AFTER_A_FAULT
            if not only_padding:
                self._checks_owed[False] = _CHECKS_AFTER_A_FAULT

    def distrusts(self, batch: Batch) -> bool:
        return self._checks_owed[bool(batch.padded)] > 0

    def choose(self, batch: Batch, device: str) -> Check:
        everyone = range(len(batch.requests))
        whole = _batch_traits(batch, device)
        padded = {index: _padding_traits(batch, index) for index in batch.padded}
        # A lone request meets no other's rows, and may be the same one every time.
        is_lone = len(everyone) == 1
        is_trusted = (is_lone or self.is_enough(padded=False)) and not self.distrusts(batch)
        if not (is_trusted and self._is_cleared(whole)):
            return Check(everyone, [whole, *padded.values()])
        if is_lone or self.is_enough(padded=True):
            padded = {index: own for index, own in padded.items() if not self._is_cleared(own)}
        if not padded and self._random.random() * _RUNS_PER_SAMPLE < 1:
            return Check([self._random.choice(batch.padded or everyone)])
        return Check(list(padded), list(padded.values()))

    def passed(self, batch: Batch, check: Check, rows: Mapping[int, Sequence[Hashable]]) -> None:
        """`rows` has the contents of the requests that were checked, by index."""
        own = {index: set(map(hash, held)) for index, held in rows.items()}
        present = set().union(*own.values())
        # A row merged only with copies of itself can be right even if the model mixes rows.
        mixed = {row for held in own.values() if held != present for row in held}
        if not mixed and len(own) == len(batch.requests) > 1:
            return
        padded = {row for index in batch.padded for row in own.get(index, ())}
        with self._lock:
            self._checks_owed[bool(batch.padded)] -= len(rows)
            for agreed, new in zip(self._agreed_rows.values(), (mixed, padded), strict=True):
                if len(agreed) < _ROWS_NEEDED:
                    agreed.update(islice(new - agreed, _ROWS_PER_RUN))
            if len(self._cleared) > _MOST_TRAITS_KEPT:
                self._cleared = {}
            for traits in check.traits:
                for trait, amount in traits.items():
                    self._cleared[trait] = max(amount, self._cleared.get(trait, amount))

    def _is_cleared(self, traits: _Traits) -> bool:
        cleared = self._cleared
        return all(amount <= cleared.get(trait, -math.inf) for trait, amount in traits.items())


def _batch_traits(batch: Batch, device: str) -> _Traits:
    if len(batch.requests) == 1:
        return {(device, "lone", batch.rows > batch.own_rows): 0}
    traits: _Traits = {device: 0}
    for key in batch.keys:
        traits[key.rows.bit_length()] = 0  # the model may squeeze a single row
    for name, array in batch.feeds.items():
        for axis, size in enumerate(array.shape):
            traits[name, axis], traits[name, axis, size.bit_length()] = size, 0
        if name not in batch.layout.axes and array.size <= _LARGEST_SWITCH:
            traits[name, contents(array), bool(batch.padded)] = 0
        else:
            traits |= _float_range(name, array)
    return traits


def _padding_traits(batch: Batch, index: int) -> _Traits:
    traits: _Traits = {}
    for dim, (size, padded) in enumerate(zip(batch.keys[index].sizes, batch.sizes, strict=True)):
        if added := padded - size:
            traits[dim, "shortness"], traits[dim, "length", size.bit_length()] = -size, 0
            traits[dim, "padding"], traits[dim, "padding", added.bit_length()] = added, 0
    for name, array in batch.requests[index].feeds.items():
        if batch.layout.padding.get(name):
            traits |= _float_range((name, "padded"), array)
    return traits


def _float_range(label: Hashable, array: Array) -> _Traits:
    """The sign and the power of two of the least and greatest values. Integers have none."""
    if array.dtype.kind not in "fV" or not array.size:
        return {}
    least, greatest = extremes(array if array.dtype.kind == "f" else array.astype(np.float32))
    return {(label, "least", _magnitude(least)): 0, (label, "greatest", _magnitude(greatest)): 0}


def _magnitude(value: float) -> Hashable:
    return (value > 0, math.frexp(value)[1]) if value and math.isfinite(value) else str(value)
