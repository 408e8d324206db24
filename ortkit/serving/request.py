"""A request, which ends exactly once, and the runs that serve requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ortkit.runtime import RunControl
from ortkit.serving.future import PoolFuture, claim, settle
from ortkit.serving.stats import Meter, Outcome
from ortkit.serving.waiting import Latch, WorkerThread, wait_for_answer
from ortkit.session import Session, model_of, runner_of
from ortkit.session.feeds import Feeds

if TYPE_CHECKING:
    from ortkit.serving.batch_key import BatchKey  # imports onnx

Outputs: TypeAlias = dict[str, Any]
Answer: TypeAlias = Outputs | BaseException


class Scheduler(Protocol):
    """Decides which of the waiting requests share the next run."""

    def patience(self, waiting: Collection[Request]) -> float:
        """How many more seconds to wait for other requests."""

    def choose(self, waiting: Collection[Request]) -> Sequence[Request]:
        """The requests of the next run, starting with the oldest."""


class Responder(Protocol):
    """What the queue and the workers need of the model that answers a request."""

    sessions: tuple[Session, ...]
    grouping: Scheduler | None

    def serve(self, requests: Sequence[Request], session: Session) -> None: ...


class Request:
    """One call to a pool. Only `submit` pays for a Future, which is slow to use."""

    model: Responder
    """The one that answers it: the pool's model at the time that it was queued."""

    def __init__(self, feeds: Feeds, outputs: Any, timeout: float | None, meter: Meter) -> None:
        self.arrived = perf_counter()
        self.feeds = feeds
        self.outputs = outputs
        self.timeout = timeout
        self.key: BatchKey | None = None
        """Set if the request can be merged with others."""
        self.add_chunk: Callable[[Request, Outputs], Answer | None] | None = None
        """Set if it runs in chunks. It takes a chunk's outputs, and gives the answer at the end."""
        self.future: PoolFuture | None = None
        self.run: tuple[RunControl, Sequence[Request]] | None = None
        """The run's cancel handle, and the requests that share the run."""
        self.done = False
        self.meter = meter
        self._started: float | None = None
        self._answer: Answer | None = None
        self._ended = Latch()

    def claim(self) -> None:
        """It is leaving the queue: end it if its future was cancelled, which it cannot be later."""
        if self.future is not None and not claim(self.future):
            self.end(None, "cancelled")

    def start(self) -> bool:
        """Whether it is still wanted. Each worker that takes it calls this."""
        if self.future is not None:
            self.claim()
        with self.meter.lock:
            if self.done:
                return False
            if self._started is None:
                self._started = perf_counter()
                self.meter.running += 1
        return True

    def answer(self, answer: Answer) -> None:
        """End it with a run's outputs or error, unless it has more chunks to run."""
        whole = self.add_chunk(self, answer) if self.add_chunk and type(answer) is dict else answer
        if whole is not None:
            self.end(whole, "completed" if type(whole) is dict else "failed")

    def end(self, answer: Answer | None, outcome: Outcome) -> None:
        """Give the caller this answer, unless it has one. A cancelled future takes None."""
        meter, now = self.meter, perf_counter()
        with meter.lock:
            if self.done:
                return
            self.done, self._answer = True, answer
            started = self._started
            if started is None:
                started = now
            else:
                meter.running -= 1
            if self.future is not None:
                self.future.queue_ms = (started - self.arrived) * 1000
                self.future.compute_ms = (now - started) * 1000
            meter.outcomes[outcome] += 1
            if outcome == "completed":
                meter.queue.add(started - self.arrived)
                meter.compute.add(now - started)
                meter.latency.add(now - self.arrived)
        self.deliver()

    def deliver(self) -> None:
        """Stop its run, and wake its caller. If Ctrl-C cut that short, this may be repeated."""
        if (run := self.run) and all(request.done for request in run[1]):
            run[0].terminate = True
        if self.future is None:
            self._ended.set()
        elif self._answer is not None:
            try:
                settle(self.future, self._answer)
            except BaseException as error:
                # A callback's SystemExit must not stop the pool, but Ctrl-C must reach its caller.
                on_main_thread = threading.current_thread() is threading.main_thread()
                if on_main_thread and isinstance(error, KeyboardInterrupt):
                    raise

    def result(self, workers: Sequence[WorkerThread]) -> Outputs:
        """Wait for `workers` to answer a request that has no future."""
        if not self._ended.is_set:
            wait_for_answer(self._ended, workers, has_deadline=self.timeout is not None)
        answer, self._answer = self._answer, None
        if isinstance(answer, dict):
            return answer
        assert answer is not None
        try:
            raise answer
        finally:
            del answer  # or the error and this frame would hold each other


def run_for(
    requests: Sequence[Request],
    session: Session,
    feeds: Feeds,
    outputs: Iterable[str] | None,
    *,
    once: bool = False,
) -> Answer | None:
    """Run the model for as long as any of the requests still waits. None if none does."""
    control = model_of(session).native.new_control()
    run = control, requests
    for request in requests:
        request.run = run
    try:
        if all(request.done for request in requests):
            return None
        run_model = once_runner(session) if once else runner_of(session).run
        return run_model(feeds, outputs, control)
    except BaseException as error:
        return None if control.terminate else detached(error)
    finally:
        for request in requests:
            request.run = None


def once_runner(session: Session) -> Callable[..., Outputs]:
    """The `run` for checks, whose shapes must not use up a replaying session's graphs."""
    runner = runner_of(session)
    return getattr(runner, "run_once", runner.run)


def serve_alone(request: Request, session: Session) -> Answer | None:
    """The answer of a run of its own, counted but not yet given. None if it is not wanted."""
    answer = run_for((request,), session, request.feeds, request.outputs)
    if type(answer) is dict:
        rows, width = (request.key.rows, request.key.width) if request.key else (1, 1)
        request.meter.count_run(rows, rows * width)
    return answer


def detached(error: BaseException) -> BaseException:
    """`error` without its tracebacks, whose frames lead to other callers' data."""
    pending: list[BaseException | None] = [error]
    while pending:
        if (link := pending.pop()) is not None and link.__traceback__ is not None:
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__]
    return error
