"""A model's first runs, checks and captures, done before its callers arrive."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from ortkit.errors import ClosedError, InputError, RunError
from ortkit.samples import InputFlags, find_workload
from ortkit.serving.batching import Batcher, FixedBatcher
from ortkit.serving.batching.examples import ExampleBatches, largest_group
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request, detached, once_runner
from ortkit.serving.snapshot import snapshot
from ortkit.serving.stats import Meter
from ortkit.serving.waiting import Latch
from ortkit.session import Session
from ortkit.session.feeds import Feeds

Steps: TypeAlias = Iterator[object]
"""Work that can be given up after any item."""
FeedMakers: TypeAlias = Sequence[Callable[[int], Feeds]]
"""For each shape, what gives its feeds for the nth run, with other values if there are any."""

_MOST_SAMPLES = 256
_DISTINCT_ROWS = 32  # enough for the first checks of merging, which need 16
_RUNS_TO_REPLAY = 3  # a plain run, the capture, and the check with other values
_log = logging.getLogger(__name__)


def warm_up(
    model: PoolModel, samples: Iterable[Feeds] | None, outputs: Any, stopped: Callable[[], bool]
) -> Feeds:
    """Returns one sample. Raises the error of one that fails, and ClosedError once `stopped`."""
    started, names = perf_counter(), model.signature.select(outputs)
    if samples is None:
        feeds = _generate(model, _DISTINCT_ROWS if isinstance(model, Batcher) else _RUNS_TO_REPLAY)
    else:
        feeds = [snapshot(each, model.reader) for each in islice(samples, _MOST_SAMPLES)]
        if not feeds:
            raise InputError("samples is empty. Give some feeds, or None to have them made.")
        if isinstance(model, Batcher | FixedBatcher):
            feeds = [_first_chunk(model, each, names) for each in feeds]
    shapes, run_once = _by_shape(feeds), once_runner(model.sessions[0])
    _in_threads([(run_once(each(0), names) for each in shapes)], stopped)

    full_batches: FeedMakers = ()
    if isinstance(model, Batcher) and (batches := _batches(model, feeds, names)):
        _in_threads([_checks(model, batches)], stopped)
        full_batches = list(batches.shapes(every=any(map(_replays, model.sessions))))
        if model.layout.has_buckets and full_batches:  # callers' runs will have only these shapes
            shapes, full_batches = full_batches, ()
    # All at once, so that a session's memory grows to what its workers need together.
    _in_threads([_first_runs(s, shapes, full_batches, names) for s in model.sessions], stopped)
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


def _by_shape(samples: Sequence[Feeds]) -> FeedMakers:
    alike: dict[object, list[Feeds]] = {}
    for feeds in samples:
        values = feeds.items() if isinstance(feeds, Mapping) else ()
        key = frozenset((name, getattr(value, "shape", None)) for name, value in values)
        alike.setdefault(key, []).append(feeds)
    return [partial(_in_turn, each) for each in alike.values()]


def _batches(
    batcher: Batcher, samples: Sequence[Feeds], names: Sequence[str]
) -> ExampleBatches | None:
    """None if no sample can merge. Too few samples are joined by generated ones of their shape."""
    if not (group := largest_group(batcher, samples, names)):
        return None
    if (missing := _DISTINCT_ROWS - sum(key.rows for _, key in group)) > 0:
        like, stacked = group[0][0], batcher.layout.axes
        shapes = [f"{name}={list(np.shape(like[name]))}" for name in stacked if name in like]
        with suppress(InputError):
            made = _generate(batcher, missing, shapes)
            more = [{n: (each if n in stacked else like)[n] for n in like} for each in made]
            group = largest_group(batcher, [*samples, *more], names)
    return ExampleBatches(batcher, group)


def _checks(batcher: Batcher, batches: ExampleBatches) -> Steps:
    # What has been checked is kept for each device, so one of its sessions is enough.
    for session in {each.device.name: each for each in batcher.sessions}.values():
        for requests in filter(None, batches.for_checks()):
            batcher.serve(requests, session)
            yield None


def _first_runs(
    session: Session, shapes: FeedMakers, full_batches: FeedMakers, names: Sequence[str]
) -> Steps:
    for feeds_at in full_batches:
        with suppress(RunError):  # callers may never fill so large a batch
            yield once_runner(session)(feeds_at(0), names)
    # Round by round, since a new shape makes the graphs before it due for another check.
    for turn in range(_RUNS_TO_REPLAY if _replays(session) else 1):
        for feeds_at in shapes:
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
