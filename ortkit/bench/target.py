"""A model opened as an application would open it: a Session, or a Pool for concurrent callers."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from ortkit._util.json_values import plain
from ortkit.engine import Engine, parts_of
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.report.environment import describe_environment
from ortkit.report.formats.bench import DeviceFacts, ModelFacts
from ortkit.serving import Pool
from ortkit.session import Session, replayed_runs
from ortkit.session.feeds import Feeds as Feeds
from ortkit.timing.rounds import Call


@dataclass(frozen=True)
class BenchTarget:
    """What is being timed. The engine that opened it closes it."""

    run: Callable[[Feeds], Mapping[str, Any]]
    sessions: Sequence[Session]
    """One for each worker that the callers can keep busy."""
    options: Options
    callers: int
    load_ms: float
    pool: Pool | None
    not_installed: Sequence[str]

    @property
    def session(self) -> Session:
        return self.sessions[0]

    def sending(self, requests: Sequence[Feeds], first: int = 0) -> Call:
        """A call that runs the next of `requests` each time, cycling from index `first`."""
        run, feeds = self.run, islice(cycle(requests), first % len(requests), None)
        return lambda: run(next(feeds))

    def solo_reason(self) -> str | None:
        """Why a pool that was asked to merge requests does not."""
        reason = self.pool.stats().solo_reason if self.pool and self.options.batching else None
        return reason and reason.rstrip(".")

    def replayed_runs(self) -> int | None:
        """How many runs and steps a captured graph has answered. None without `capture_graph`."""
        if not self.options.capture_graph:
            return None
        return sum(replayed_runs(session) or 0 for session in set(self.sessions))

    def describe(self, model: ModelSource) -> dict[str, Any]:
        """The fields that say what ran, in the reports of bench, compare and profile."""
        session = self.session
        return {
            "model": ModelFacts.of(model),
            "provider": session.provider,
            "device": DeviceFacts.of(session.device),
            "placement": dict(session.placement()),
            "fallbacks": dict(session.fallbacks),
            "not_installed": tuple(self.not_installed),
            "options": plain(self.options),
            "unapplied": dict(session.unapplied),
            "environment": describe_environment(),
        }


def open_target(
    engine: Engine,
    model: ModelSource,
    options: Options,
    callers: int | None = None,
    *,
    with_pool: bool = False,
) -> BenchTarget:
    """`with_pool` opens a pool even for a lone caller, though `run` then bypasses it."""
    callers = callers or options.pool_size
    engine.device(options.provider)  # importing the runtime and the plugin is no part of loading
    alone = options.pool_size == callers == 1 and not (options.devices or options.batching)
    start = perf_counter()
    pool = None if alone and not with_pool else engine.pool(model, options)
    sessions = pool.sessions if pool else [engine.session(model, options)]
    load_ms = (perf_counter() - start) * 1000
    # Of the providers that were passed over, those that nobody installed or asked for.
    named = [options.provider] if isinstance(options.provider, str) else options.provider
    is_installed = parts_of(engine).selector.is_installed
    absent = [name for name in sessions[0].fallbacks if not (name in named or is_installed(name))]
    run = pool.run if pool and not alone else sessions[0].run
    applied = (pool or sessions[0]).options
    return BenchTarget(run, sessions[:callers], applied, callers, load_ms, pool, absent)


def on_a_free_worker(calls: Sequence[Call], callers: int) -> Call:
    """One call out of one per worker, for bindings and scratchpads, which a Pool does not hold.

    As in a Pool, callers beyond the number of workers wait their turn.
    """
    return calls[0] if callers == 1 else _FairQueue(calls)


class _FairQueue:
    """First come, first served. A plain queue would favour the caller that has just finished."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._lock = threading.Lock()
        self._idle = list(calls)
        self._waiting: deque[SimpleQueue[Call]] = deque()

    def __call__(self) -> object:
        call = self._take()
        try:
            return call()
        finally:
            self._hand_on(call)

    def _take(self) -> Call:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            place: SimpleQueue[Call] = SimpleQueue()
            self._waiting.append(place)
        return place.get()

    def _hand_on(self, call: Call) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(call)
            else:
                self._idle.append(call)
