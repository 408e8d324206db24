"""A model opened as an application would open it: a Session, or a Pool for concurrent callers."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeAlias

from ortkit.engine import Engine
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.serving import Pool
from ortkit.session import Session
from ortkit.timing.rounds import Call

Feeds: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Target:
    """What is being timed. The engine that opened it closes it."""

    run: Callable[[Feeds], Mapping[str, Any]]
    sessions: Sequence[Session]
    """One for each worker that the callers can keep busy."""
    options: Options
    callers: int
    load_ms: float
    pool: Pool | None = None

    @property
    def session(self) -> Session:
        return self.sessions[0]


def open_target(
    engine: Engine,
    model: ModelSource,
    options: Options,
    callers: int | None = None,
    *,
    with_pool: bool = False,
) -> Target:
    """`with_pool` opens a pool even for a lone caller, whose own calls still go round it."""
    callers = callers or options.pool_size
    engine.device(options.provider)  # importing the runtime and the plugin is no part of loading
    alone = options.pool_size == callers == 1 and not (options.devices or options.batching)
    start = perf_counter()
    if alone and not with_pool:
        session = engine.session(model, options)
        return Target(session.run, [session], session.options, callers, _ms_since(start))
    pool = engine.pool(model, options)
    run = pool.sessions[0].run if alone else pool.run
    return Target(run, pool.sessions[:callers], pool.options, callers, _ms_since(start), pool)


def on_a_free_worker(calls: Sequence[Call], callers: int) -> Call:
    """One call out of one per worker, for bindings and scratchpads, which a Pool does not hold.

    As in a Pool, callers beyond the number of workers wait their turn.
    """
    return calls[0] if callers == 1 else _Turns(calls)


class _Turns:
    """First come, first served. With a plain queue, whoever has just finished would barge in."""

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


def _ms_since(start: float) -> float:
    return (perf_counter() - start) * 1000
