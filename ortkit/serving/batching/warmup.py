"""The batches that a warm-up runs: those that pass the first checks, and one for each bucket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, product
from typing import Any, NamedTuple

import numpy as np

from ortkit.errors import OrtkitError
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching.batch import Batch, take_rows
from ortkit.serving.batching.batcher import Batcher
from ortkit.serving.batching.buckets import round_up
from ortkit.serving.batching.keys import KeyReader
from ortkit.serving.batching.layout import Layout
from ortkit.serving.request import Request, once_runner
from ortkit.serving.stats import Meter
from ortkit.session import Session
from ortkit.session.feeds import Feeds

_MOST_ROWS = 256  # `max_batch` may be far beyond any real run
_SHORT = 16  # the length at which many rows are checked, since it is their number that matters
_MOST_EXTRA_RUNS = 16


class RunShape(NamedTuple):
    layout: Layout
    rows: int
    sizes: tuple[int, ...]
    requests: Sequence[Request]

    def feeds(self, turn: int) -> Feeds:
        """Feeds of this shape, with other values at each turn if there are any."""
        request = self.requests[turn % len(self.requests)]
        return Batch([request], self.layout, self.sizes, self.rows).feeds


class WarmupBatches:
    """Made from the largest group of samples that can merge, by cutting and repeating their rows.

    The requests count in no statistics, and leave no `solo_reason` behind.
    """

    def __init__(
        self, batcher: Batcher, session: Session, samples: Sequence[Feeds], outputs: Any
    ) -> None:
        self._batcher, self._layout = batcher, batcher.layout
        self._session, self._outputs = session, outputs
        verify = bool(session.options.batching and session.options.batching.verify)
        self._keys = KeyReader(self._layout, session, None, verify=verify)
        keyed = [self._keys.read(feeds, outputs) for feeds in samples]
        groups = Counter(key.group for _, key in keyed if key and key.plan)
        self._group = max(groups, key=groups.__getitem__, default=None)
        self.samples = [
            (f, key) for f, key in keyed if key and key.plan and key.group == self._group
        ]
        self._most_rows = min(self._layout.buckets.most_rows, _MOST_ROWS)
        self._meter, self._turns = Meter(), count()
        self._is_accepted: dict[tuple[int, ...], bool] = {}

    def for_checks(self) -> Iterator[list[Request]]:
        """Requests to serve together, which between them have the traits of ordinary traffic."""
        yield from self._samples_together()
        longest = self._longest()
        for lengths in self._pairs_of_lengths(longest) if self._most_rows > 1 else ():
            yield self._requests(lengths)
        short = min(_SHORT, max(longest, default=1))
        for rows in sorted({*_powers(self._most_rows), self._most_rows, *self._row_buckets()}):
            yield self._requests([max(1, short - row % 4) for row in range(rows)])
        for length in _powers(max(longest, default=1)) if self._layout.buckets else ():
            yield self._requests([length + 1])
        for turn in range(_MOST_EXTRA_RUNS if self._most_rows > 1 else 0):
            if not self._batcher.verifier.spot_checks.is_enough(padded=any(self._padded_dims())):
                yield self._requests([short, max(1, short - 1 - turn % 4)])

    def shapes(self, *, every: bool) -> list[RunShape]:
        """Those of the buckets that requests can reach. Without buckets, that of a full batch.

        Where only lengths have buckets, `every` asks for each number of rows.
        """
        buckets, most = self._layout.buckets, self._most_rows
        # Not the longest: many rows of that could take memory that callers will never need.
        usual = sorted(key.sizes for _, key in self.samples)[len(self.samples) // 2]
        dims = zip(buckets.sizes, usual, self._padded_dims(), strict=True)
        choices = [each if each and padded else [size] for each, size, padded in dims]
        fitting = {sizes: self._padded_to(sizes) for sizes in product(*choices)}
        counts = buckets.rows or (range(1, most + 1) if every else sorted({1, most}))
        return [
            RunShape(self._layout, rows, sizes, requests)
            for rows in (counts if buckets else [most])
            for sizes, requests in fitting.items()
            if requests
        ]

    def _padded_to(self, sizes: tuple[int, ...]) -> list[Request]:
        """Requests that run at these sizes: two that fill them, and one that does not."""
        shorter = tuple(max(1, size - 1) for size in sizes)
        firsts = (take_rows(feeds, self._layout.axes, np.arange(1)) for feeds, _ in self.samples)
        made = chain(map(self._request, (sizes, sizes, shorter)), map(self._new, firsts))
        fitting = (each for each in made if each and each.key and each.key.bucketed == sizes)
        return list(islice(fitting, 3))

    def _padded_dims(self) -> list[bool]:
        plan = self.samples[0][1].plan
        return [plan is not None and dim in plan.dims for dim in self._layout.dims]

    def _longest(self) -> tuple[int, ...]:
        """The greatest size of each padded dim, among the samples and the buckets."""
        seen = zip(*(key.sizes for _, key in self.samples), strict=True)
        dims = zip(seen, self._layout.buckets.sizes, self._padded_dims(), strict=True)
        return tuple(max(*sizes, *(each if padded else ()), 1) for sizes, each, padded in dims)

    def _row_buckets(self) -> list[int]:
        return [rows for rows in self._layout.buckets.rows if rows <= self._most_rows]

    def _samples_together(self) -> Iterator[list[Request]]:
        together: list[Request] = []
        rows = 0
        for feeds, key in self.samples[: 4 * self._most_rows]:
            if together and rows + key.rows > self._most_rows:
                yield together
                together, rows = [], 0
            if key.rows <= self._most_rows:
                together.append(self._new(feeds))
                rows += key.rows
        yield together

    def _pairs_of_lengths(self, longest: tuple[int, ...]) -> list[tuple[int, int]]:
        """Each power of two as a length, as an amount of padding, and as the length of a run."""
        if not any(self._padded_dims()) or (top := max(longest)) == 1:
            return []
        buckets = sorted({size for each in self._layout.buckets.sizes for size in each})
        runs = sorted({min(round_up(n, buckets), top) for n in (*_powers(top), *buckets, top)})
        pairs = {(top, 1), *((run, max(1, run // 2)) for run in runs)}
        for power in _powers(top - 1):
            run = round_up(power + 1, runs)
            pairs |= {(run, power), (run, run - power)}
        return sorted(pairs)

    def _requests(self, lengths: Sequence[int]) -> list[Request]:
        longest = self._longest()
        made = (self._request(tuple(min(size, n) for size in longest)) for n in lengths)
        return [request for request in made if request]

    def _request(self, sizes: tuple[int, ...]) -> Request | None:
        """The next row of the samples at these sizes, if the model takes it and it can merge."""
        lap, index = divmod(next(self._turns), len(self.samples))
        (feeds, key), pads = self.samples[index], self._padded_dims()
        resized = take_rows(feeds, self._layout.axes, np.array([lap % key.rows]))
        for name in resized.keys() & self._layout.stacked.keys():
            for axis, dim in self._layout.stacked[name].padded.items():
                if pads[dim]:
                    resized[name] = resized[name].take(range(sizes[dim]), axis, mode="wrap")
        request = self._new(resized)
        if not (request.key and request.key.group == self._group):
            return None
        return request if self._runs_alone(request.feeds, request.key) else None

    def _runs_alone(self, feeds: Feeds, key: BatchKey) -> bool:
        if key.sizes not in self._is_accepted:
            try:
                once_runner(self._session)(feeds, self._outputs)
                self._is_accepted[key.sizes] = True
            except OrtkitError:
                self._is_accepted[key.sizes] = False
        return self._is_accepted[key.sizes]

    def _new(self, feeds: Feeds) -> Request:
        request = Request(feeds, self._outputs, None, self._meter)
        request.feeds, request.key = self._keys.read(feeds, self._outputs)
        return request


def _powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]
