"""A model's first runs, checks and captures, done before its callers arrive."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice, product
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortkit.errors import ClosedError, InputError, OrtkitError, RunError
from ortkit.samples import InputFlags, find_workload
from ortkit.serving.batch_key import BatchKey
from ortkit.serving.batching import Batcher, FixedBatcher
from ortkit.serving.batching.batch import Batch, take_rows
from ortkit.serving.batching.keys import KeyReader
from ortkit.serving.batching.layout import Layout, round_up
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request, detached, once_runner
from ortkit.serving.snapshot import snapshot
from ortkit.serving.stats import Meter
from ortkit.serving.waiting import Latch
from ortkit.session import Session
from ortkit.session.feeds import Feeds

_MOST_ROWS = 256  # `max_batch` may be far beyond any real run
_SHORT = 16  # the length at which many rows are checked, since it is their number that matters
_MOST_EXTRA_RUNS = 16
_log = logging.getLogger(__name__)

Steps: TypeAlias = Iterator[object]
"""Work that can be given up after any item."""

_MOST_SAMPLES = 256
_DISTINCT_ROWS = 32  # enough for the first checks of merging, which need 16
_RUNS_TO_REPLAY = 3  # a plain run, the capture, and the check with other values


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


def warm_up(
    model: PoolModel, samples: Iterable[Feeds] | None, outputs: Any, stopped: Callable[[], bool]
) -> Feeds:
    """Returns one sample. Raises the error of one that fails, and ClosedError once `stopped`."""
    started, names = perf_counter(), model.signature.select(outputs)
    batcher = model.batcher if isinstance(model.batcher, Batcher) else None
    if samples is None:
        feeds = _generate(model, _DISTINCT_ROWS if batcher else _RUNS_TO_REPLAY)
    else:
        feeds = [snapshot(each, model.reader) for each in islice(samples, _MOST_SAMPLES)]
        if not feeds:
            raise InputError("samples is empty. Give some feeds, or None to have them made.")
        if model.batcher:
            feeds = [_first_chunk(model.batcher, each, names) for each in feeds]
    alike = _by_shape(feeds)
    run_once = once_runner(model.sessions[0])
    _in_threads([(run_once(each[0], names) for each in alike)], stopped)

    shapes: Sequence[RunShape] = ()
    if batcher and (batches := _batches(batcher, model, feeds, names)):
        _in_threads([_checks(batcher, batches, model.sessions)], stopped)
        shapes = batches.shapes(every=any(map(_replays, model.sessions)))
    # All at once, so that a session's memory grows to what its workers need together.
    _in_threads([_first_runs(each, alike, shapes, names) for each in model.sessions], stopped)
    _log.info("%s: warmed up in %.2f s", model.label, perf_counter() - started)
    return feeds[0]


def _generate(model: PoolModel, count: int, shapes: Sequence[str] = ()) -> list[Feeds]:
    advice = "Pass samples, a list of feeds such as callers will send"
    try:
        workload = find_workload(model.sessions[0], InputFlags(shapes=shapes))
    except InputError as error:
        raise InputError(f"{model.label} refused the inputs made for it. {advice}.") from error
    return [workload.request(number) for number in range(count)]


def _first_chunk(batcher: Batcher | FixedBatcher, feeds: Feeds, names: Sequence[str]) -> Feeds:
    """Checked feeds, cut to the size of a chunk if the pool would split them."""
    request = Request(feeds, names, None, Meter())
    batcher.prepare(request)
    return chunks.next_feeds() if (chunks := batcher.chunks_of(request)) else request.feeds


def _by_shape(samples: Sequence[Feeds]) -> list[list[Feeds]]:
    alike: dict[object, list[Feeds]] = {}
    for feeds in samples:
        values = feeds.items() if isinstance(feeds, Mapping) else ()
        key = frozenset((name, getattr(value, "shape", None)) for name, value in values)
        alike.setdefault(key, []).append(feeds)
    return list(alike.values())


def _batches(
    batcher: Batcher, model: PoolModel, samples: Sequence[Feeds], names: Sequence[str]
) -> WarmupBatches | None:
    """None if no sample can merge. Too few samples are joined by generated ones of their shape."""
    batches = WarmupBatches(batcher, model.sessions[0], samples, names)
    if not batches.samples:
        return None
    if (missing := _DISTINCT_ROWS - sum(key.rows for _, key in batches.samples)) > 0:
        like, stacked = batches.samples[0][0], batcher.layout.stacked
        shapes = [f"{name}={list(np.shape(like[name]))}" for name in stacked if name in like]
        with suppress(InputError):
            made = _generate(model, missing, shapes)
            more = [{n: (each if n in stacked else like)[n] for n in like} for each in made]
            return WarmupBatches(batcher, model.sessions[0], [*samples, *more], names)
    return batches


def _checks(batcher: Batcher, batches: WarmupBatches, sessions: Sequence[Session]) -> Steps:
    # What has been checked is kept for each device, so one of its sessions is enough.
    for session in {each.device.name: each for each in sessions}.values():
        for requests in filter(None, batches.for_checks()):
            batcher.serve(requests, session)
            yield None


def _first_runs(
    session: Session,
    alike: Sequence[Sequence[Feeds]],
    shapes: Sequence[RunShape],
    names: Sequence[str],
) -> Steps:
    if shapes and shapes[0].layout.buckets:
        makers: list[Callable[[int], Feeds]] = [shape.feeds for shape in shapes]
    else:
        makers = [partial(_in_turn, samples) for samples in alike]
        for shape in shapes:
            with suppress(RunError):  # callers may never fill so large a batch
                yield once_runner(session)(shape.feeds(0), names)
    # Round by round, since a new shape makes the graphs before it due for another check.
    for turn in range(_RUNS_TO_REPLAY if _replays(session) else 1):
        for feeds_at in makers:
            yield session.run(feeds_at(turn), names)


def _in_turn(samples: Sequence[Feeds], turn: int) -> Feeds:
    return samples[turn % len(samples)]


def _replays(session: Session) -> bool:
    return session.options.capture_graph == "all"


def _in_threads(jobs: Sequence[Steps], stopped: Callable[[], bool]) -> None:
    """Run each job's steps on a thread of its own, where Ctrl-C cannot pass for a failed run."""
    errors: list[BaseException] = []
    abandoned = Latch()

    def work(job: Steps, finished: Latch) -> None:
        try:
            for _ in job:
                if errors or abandoned.is_set or stopped():
                    break
        except BaseException as error:
            errors.append(detached(error))
        finished.set()

    latches = [Latch() for _ in jobs]
    try:
        for args in zip(jobs, latches, strict=True):
            threading.Thread(target=work, args=args, name="ortkit-warmup", daemon=True).start()
        for latch in latches:
            latch.wait()
    finally:
        abandoned.set()
    if stopped():
        raise ClosedError("The Pool was closed during its warm-up.")
    if errors:
        raise errors.pop(0)
