"""Which waiting requests share a run, and how long to wait for more."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import TypeAlias

from ortkit.options import Batching
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching.backoff import Backoff
from ortkit.serving.batching.layout import Layout, round_up
from ortkit.serving.request import Request

_BATCHES_SEARCHED = 8  # how far down the queue to look for requests to merge
_MOST_WASTE = 0.5
_LEAST_SPREAD = 4  # the times of runs closer in size than this factor differ mostly by noise
_UNLIMITED = 1e12

_Keyed: TypeAlias = Iterator[tuple[Request, BatchKey]]


class RunCosts:
    """Fits the time of a run as a fixed overhead plus a cost per cell."""

    def __init__(self) -> None:
        self.seconds = math.inf
        """What the last run took."""
        self.overhead = _UNLIMITED
        """How many cells take as long as starting one more run does."""
        self._fastest: dict[int, tuple[float, int]] = {}  # by size; noise only ever adds time

    def add(self, cells: int, seconds: float) -> None:
        self.seconds = seconds
        size = cells.bit_length()
        if (seconds, cells) < self._fastest.get(size, (math.inf, 0)):
            self._fastest = {**self._fastest, size: (seconds, cells)}
            (base, fewest), *runs = sorted(self._fastest.values())
            slopes = [(t - base) / (n - fewest) for t, n in runs if n >= _LEAST_SPREAD * fewest]
            slope = sorted(slopes)[len(slopes) // 2] if slopes else 0
            self.overhead = base / slope - fewest if slope else _UNLIMITED


class Grouping:
    """Every run starts from the oldest request, so none starves, whatever its length."""

    def __init__(self, batching: Batching, layout: Layout, workers: int, backoff: Backoff) -> None:
        self.costs = RunCosts()
        self._most_rows, self._row_buckets = layout.most_rows, layout.row_buckets
        self._delay = batching.max_delay_ms / 1000
        self._workers, self._backoff = workers, backoff

    def patience(self, waiting: Collection[Request]) -> float:
        if len(waiting) >= self._most_rows:
            return 0
        oldest = next(iter(waiting))
        # Waiting for longer than a run takes would cost more than it could save.
        left = oldest.arrived + min(self._delay, self.costs.seconds) - perf_counter()
        rows = sum(key.rows for _, key in self._alike(waiting))
        return left if 0 < rows < self._most_rows else 0

    def choose(self, waiting: Collection[Request]) -> Sequence[Request]:
        alike = self._alike(waiting)
        if len(waiting) == 1 or not (first := next(alike, None)):
            return (next(iter(waiting)),)
        # One worker that took everything would leave the others idle.
        share = math.ceil((len(waiting) + first[0].meter.running) / self._workers)
        chosen = (self._nearest if first[1].sizes else self._oldest)(*first, alike, share)
        return self._cheapest_start(chosen) if self._row_buckets else chosen

    def _oldest(self, oldest: Request, own: BatchKey, others: _Keyed, share: int) -> list[Request]:
        chosen, room = [oldest], min(self._most_rows, self._most_cells(own)) - own.rows
        for request, key in others:
            if room <= 0 or len(chosen) >= share:
                break
            if key.rows <= room:
                chosen.append(request)
                room -= key.rows
        return chosen

    def _most_cells(self, key: BatchKey) -> float:
        return self._backoff.most_items / max(1, key.items)

    def _alike(self, waiting: Collection[Request]) -> _Keyed:
        """The oldest request, if it can be merged, and those that it can be merged with."""
        oldest = next(iter(waiting)).key
        if self._backoff.merges and oldest is not None and (group := oldest.group) is not None:
            pads = self._backoff.pads
            for request in islice(waiting, min(len(waiting), self._most_rows * _BATCHES_SEARCHED)):
                key = request.key
                if key is not None and key.group == group and (pads or key.sizes == oldest.sizes):
                    yield request, key

    def _nearest(self, oldest: Request, own: BatchKey, others: _Keyed, share: int) -> list[Request]:
        """Add requests, the nearest in length first, where that lowers the cost per useful cell.

        A request's whole bucket counts as useful, since it would fill that alone too.
        """
        chosen, rows, sizes = [oldest], own.rows, own.bucketed
        width = math.prod(sizes)
        # A noisy fit must not rule out all padding.
        overhead = max(self.costs.overhead, width / 2)
        useful = own.rows * width
        best, most_cells = (overhead + useful) / useful, self._most_cells(own)
        for request, key in sorted(others, key=lambda o: abs(math.prod(o[1].bucketed) - width)):
            if rows >= self._most_rows or len(chosen) >= share:
                break
            grown = tuple(map(max, sizes, key.bucketed))
            cells = (rows + key.rows) * math.prod(grown)
            gained = useful + key.rows * math.prod(key.bucketed)
            cost = (overhead + cells) / gained
            fits = rows + key.rows <= self._most_rows and cells <= most_cells
            if fits and cost <= best and gained >= cells * (1 - _MOST_WASTE):
                chosen.append(request)
                rows, sizes, useful, best = rows + key.rows, grown, gained, cost
        return chosen

    def _cheapest_start(self, chosen: list[Request]) -> list[Request]:
        """Leave the last requests for another run if they would start a mostly empty bucket."""
        count, best = 0, math.inf
        rows = useful = width = 0
        for taken, key in enumerate((request.key for request in chosen if request.key), 1):
            own = math.prod(key.bucketed)
            rows, useful, width = rows + key.rows, useful + key.rows * own, max(width, own)
            cells = round_up(rows, self._row_buckets) * width
            if (cost := (max(self.costs.overhead, width / 2) + cells) / useful) <= best:
                count, best = taken, cost
        return chosen[:count]
