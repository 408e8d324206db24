"""Batches for a warm-up, made from its samples by cutting and repeating their rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice, product

import numpy as np

from ortkit.errors import OrtkitError
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching.batch import Batch, take_rows
from ortkit.serving.batching.batcher import Batcher
from ortkit.serving.batching.keys import KeyReader
from ortkit.serving.batching.layout import round_up
from ortkit.serving.request import Request, once_runner
from ortkit.serving.stats import Meter
from ortkit.session.feeds import Feeds

_MOST_ROWS = 256  # `max_batch` may be far beyond any real run
_SHORT = 16  # the length at which many rows are checked, since it is their number that matters
_MOST_EXTRA_RUNS = 16


def largest_group(
    batcher: Batcher, samples: Sequence[Feeds], outputs: Sequence[str]
) -> list[tuple[Feeds, BatchKey]]:
    """The most samples that can merge with each other, each with its key."""
    keys = KeyReader(batcher.layout, batcher.sessions[0])
    keyed = (keys.read(feeds, outputs) for feeds in samples)
    mergeable = [(feeds, key) for feeds, key in keyed if key and key.plan]
    groups = Counter(key.group for _, key in mergeable)
    largest = max(groups, key=groups.__getitem__, default=None)
    return [(feeds, key) for feeds, key in mergeable if key.group == largest]


class ExampleBatches:
    """Their requests count in no statistics, and leave no `solo_reason` behind."""

    def __init__(self, batcher: Batcher, group: Sequence[tuple[Feeds, BatchKey]]) -> None:
        self._batcher, self._layout, self._samples = batcher, batcher.layout, group
        self._key, self._keys = group[0][1], KeyReader(batcher.layout, batcher.sessions[0])
        self._most_rows = min(self._layout.most_rows, _MOST_ROWS)
        self._meter, self._turns = Meter(), count()
        self._runs_alone: dict[tuple[int, ...], bool] = {}
        plan = self._key.plan
        self._pads = [plan is not None and dim in plan.dims for dim in self._layout.dims]
        buckets = zip(self._layout.size_buckets, self._pads, strict=True)
        self._buckets = [each if padded else () for each, padded in buckets]
        sizes = zip(*(key.sizes for _, key in group), strict=True)
        self._longest = [
            max(*own, *more, 1) for own, more in zip(sizes, self._buckets, strict=True)
        ]

    def for_checks(self) -> Iterator[list[Request]]:
        """Requests to serve together, which between them have the traits of ordinary traffic."""
        most, top = self._most_rows, max(self._longest, default=1)
        yield from self._samples_together()
        if most > 1 and any(self._pads) and top > 1:
            yield from map(self._requests, self._pairs_of_lengths(top))
        short = min(_SHORT, top)
        for rows in sorted({*_powers(most), most, *self._layout.row_buckets}):
            if rows <= most:
                yield self._requests([max(1, short - row % 4) for row in range(rows)])
        for length in _powers(top) if self._layout.has_buckets else ():
            yield self._requests([length + 1])
        for turn in range(_MOST_EXTRA_RUNS if most > 1 else 0):
            if not self._batcher.verifier.spot_checks.is_enough(padded=any(self._pads)):
                yield self._requests([short, max(1, short - 1 - turn % 4)])

    def shapes(self, *, every: bool) -> Iterator[Callable[[int], Feeds]]:
        """For each bucket that requests can reach, what makes its feeds for the nth run.

        Without buckets, that is a full batch. Where only lengths have buckets, `every` asks for
        each number of rows.
        """
        most = self._most_rows
        # Not the longest: many rows of that could take memory that callers will never need.
        usual = sorted(key.sizes for _, key in self._samples)[len(self._samples) // 2]
        choices = [each or [size] for each, size in zip(self._buckets, usual, strict=True)]
        fitting = {sizes: self._padded_to(sizes) for sizes in product(*choices)}
        counts = self._layout.row_buckets or (range(1, most + 1) if every else sorted({1, most}))
        for rows, sizes in product(counts if self._layout.has_buckets else [most], fitting):
            if fitting[sizes]:
                yield partial(self._filled, fitting[sizes], sizes, rows)

    def _filled(self, among: list[Request], sizes: tuple[int, ...], rows: int, turn: int) -> Feeds:
        return Batch([among[turn % len(among)]], self._layout, sizes, rows).feeds

    def _padded_to(self, sizes: tuple[int, ...]) -> list[Request]:
        """Requests that run at these sizes: two that fill them, and one that does not."""
        shorter = [max(1, size - 1) for size in sizes]
        firsts = (take_rows(feeds, self._layout.axes, np.arange(1)) for feeds, _ in self._samples)
        made = chain(map(self._request, (sizes, sizes, shorter)), map(self._new, firsts))
        fitting = (each for each in made if each and each.key and each.key.bucketed == sizes)
        return list(islice(fitting, 3))

    def _samples_together(self) -> Iterator[list[Request]]:
        together: list[Request] = []
        rows = 0
        for feeds, key in self._samples[: 4 * self._most_rows]:
            if together and rows + key.rows > self._most_rows:
                yield together
                together, rows = [], 0
            if key.rows <= self._most_rows:
                together.append(self._new(feeds))
                rows += key.rows
        yield together

    def _pairs_of_lengths(self, top: int) -> list[tuple[int, int]]:
        """Each power of two as a length, as an amount of padding, and as the length of a run."""
        buckets = sorted(set(chain(*self._layout.size_buckets)))
        runs = sorted({min(round_up(n, buckets), top) for n in (*_powers(top), *buckets, top)})
        pairs = {(top, 1), *((run, max(1, run // 2)) for run in runs)}
        for power in _powers(top - 1):
            run = round_up(power + 1, runs)
            pairs |= {(run, power), (run, run - power)}
        return sorted(pairs)

    def _requests(self, lengths: Sequence[int]) -> list[Request]:
        made = (self._request([min(size, n) for size in self._longest]) for n in lengths)
        return [request for request in made if request]

    def _request(self, sizes: Sequence[int]) -> Request | None:
        """The next row of the samples at these sizes, if the model takes it and it can merge."""
        lap, index = divmod(next(self._turns), len(self._samples))
        sample, key = self._samples[index]
        feeds = take_rows(sample, self._layout.axes, np.array([lap % key.rows]))
        for name in feeds.keys() & self._layout.axes.keys():
            for axis, (dim, _) in self._layout.padding[name].items():
                if self._pads[place := self._layout.dims.index(dim)]:
                    feeds[name] = feeds[name].take(range(sizes[place]), axis, mode="wrap")
        request = self._new(feeds)
        if not (request.key and request.key.group == key.group):
            return None
        if request.key.sizes not in self._runs_alone:
            self._runs_alone[request.key.sizes] = False
            with suppress(OrtkitError):
                once_runner(self._batcher.sessions[0])(request.feeds, key.outputs)
                self._runs_alone[request.key.sizes] = True
        return request if self._runs_alone[request.key.sizes] else None

    def _new(self, feeds: Feeds) -> Request:
        request = Request(feeds, self._key.outputs, None, self._meter)
        request.feeds, request.key = self._keys.read(feeds, request.outputs)
        return request


def _powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]
