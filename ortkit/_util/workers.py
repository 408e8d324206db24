"""Running functions in child processes, where a crash or a hang costs only that process."""

import faulthandler
import math
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic
from typing import IO, Any, TypeVar, cast

from ortkit._util.json_values import plain
from ortkit._util.processes import describe_death, kill_descendants, python_command, tree_usage
from ortkit._util.scratch import working_folder
from ortkit._util.text import describe_error
from ortkit.errors import ClosedError, OrtkitError

_T = TypeVar("_T")

_GREETING = b"ortkit worker\n"  # what the interpreter prints as it starts comes before this
_ORPHAN_SECONDS, _LONGEST_TIMER_SECONDS = 5, 1e6
_DYING_SECONDS, _POLL_SECONDS = 1, 0.1
_STALL_SECONDS, _PROGRESS_CPU_SECONDS, _PROGRESS_BYTES = 2, 0.04, 1 << 20

_to_parent: IO[bytes]  # set only in a worker


class TaskFailed(OrtkitError):
    """The message says why. A worker's `status` is "failed", "crashed", "hung" or "unfinished"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self))


class Worker:
    """One child process, which runs one task at a time. Get it from `WorkerProcesses.take`."""

    def __init__(self, log: Path, prepare: Callable[[], object] | None) -> None:
        self._log, self._prepare, self._began = log, prepare, monotonic()
        self._greeted = False
        self._exchange: threading.Thread | None = None
        self.seconds_to_start = 0.0
        self.notes: dict[str, Any] = {}
        """What its tasks have passed to `note`."""
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                python_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                # A worker that is killed cannot remove its temporary files.
                env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(log.parent)),
                start_new_session=True,  # Ctrl-C goes to the parent, which then stops its workers
            )
        self._pipes = cast("list[IO[bytes]]", [self._process.stdin, self._process.stdout])

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        task: Callable[[], _T],
        stage: str,
        timeout: float,
        deadline: float = math.inf,
        *,
        extension: float = 0,
    ) -> _T:
        """Run a picklable `task` there, and return its result or raise TaskFailed.

        It has "hung" after `timeout` seconds, but gets up to `extension` more while it makes
        progress. At the end of those, or at the `deadline`, it is "unfinished". Either one stops
        the worker. `stage` completes "while ..." in messages.
        """
        if prepare := self._prepare:
            # Starting Python can take seconds on a busy machine, which the timeout leaves out.
            self._prepare = None
            self.call(prepare, stage, math.inf, deadline)
            self.seconds_to_start = monotonic() - self._began
        self.notes["stage"] = stage
        reply: Future[_T] = Future()
        start = monotonic()
        hangs_at, end = start + timeout, min(start + timeout + extension, deadline)
        if end > start:
            request = pickle.dumps((task, end - start))
            exchange = threading.Thread(target=self._talk, args=(request, reply), daemon=True)
            exchange.start()
            self._exchange = exchange
        self._wait(reply, min(hangs_at, end))
        has_hung = hangs_at <= end and (not extension or self._stalls(reply, end))
        if reply.done():
            return reply.result()
        status, seconds = self._process.poll(), f"{round(monotonic() - start, 1):g} s"
        self.stop()
        stage = self.notes["stage"]
        if status is not None:
            raise TaskFailed("crashed", describe_death(status, stage, self._log))
        if has_hung:
            raise TaskFailed("hung", f"It hung while {stage}, and was stopped after {seconds}.")
        if end < deadline:
            raise TaskFailed("unfinished", f"It was still busy {stage} after {seconds}.")
        raise TaskFailed("unfinished", f"The time ran out while {stage}.")

    def exit(self, timeout: float) -> None:
        """End it normally, with its exit handlers. Raises TaskFailed if they crash or hang."""
        try:
            self.call(sys.exit, "exiting", timeout)
        except TaskFailed:
            if self._process.returncode != 0:
                raise

    def stop(self) -> None:
        """Kill it, and the processes that it started. Safe from any thread."""
        if self.alive:
            kill_descendants(self._process.pid)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a stuck driver can make it unkillable
            self._process.wait(_DYING_SECONDS)
        if self._exchange:
            self._exchange.join(_DYING_SECONDS)  # it may have notes left to read
            if self._exchange.is_alive():  # closing a pipe would wait for that thread's read
                return
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.close()

    def _wait(self, reply: Future[_T], end: float) -> bool:
        """Whether the task is still running. Polls, as a fork of the worker can hold the pipe."""
        while not reply.done() and self.alive:
            if (left := end - monotonic()) <= 0:
                return True
            wait([reply], min(left, _POLL_SECONDS))
        return False

    def _stalls(self, reply: Future[_T], end: float) -> bool:
        """Wait for as long as the worker or its children use the CPU or read into memory."""
        before = tree_usage(self._process.pid)
        while self._wait(reply, min(monotonic() + _STALL_SECONDS, end)) and monotonic() < end:
            after = tree_usage(self._process.pid)
            seconds, resident = (abs(new - old) for new, old in zip(after, before, strict=True))
            if seconds < _PROGRESS_CPU_SECONDS and resident < _PROGRESS_BYTES:
                return True
            before = after
        return False

    def _talk(self, request: bytes, reply: Future[_T]) -> None:
        """Runs on a thread of its own, because a pipe takes no timeout on Windows."""
        to_child, from_child = self._pipes
        try:
            to_child.write(request)
            to_child.flush()
            self._greeted = self._greeted or any(line.endswith(_GREETING) for line in from_child)
            while (message := pickle.load(from_child))[0] == "note":
                self.notes |= message[1]
            (reply.set_result if message[0] == "result" else reply.set_exception)(message[1])
        except (EOFError, OSError, pickle.UnpicklingError):
            pass  # the process is ending, and its status will say how
        except Exception:
            self._process.kill()  # nothing after an unreadable message can be trusted


class WorkerProcesses:
    """Starts workers and reuses free ones. Each runs `prepare` before its first task."""

    def __init__(self, prepare: Callable[[], object] | None = None) -> None:
        self._prepare = prepare
        self._cleanup = ExitStack()
        self._logs = self._cleanup.enter_context(working_folder())
        self._lock = threading.Lock()
        self._started: list[Worker] = []
        self._free: list[Worker] = []
        self._closed = False

    @property
    def seconds_to_start(self) -> float:
        return max((worker.seconds_to_start for worker in self._started), default=0)

    def take(self) -> Worker:
        with self._lock:
            if self._closed:
                raise ClosedError("The workers were stopped.")
            if self._free:
                return self._free.pop()
            log = self._logs / f"{len(self._started)}.log"
            self._started.append(Worker(log, self._prepare))
            return self._started[-1]

    def give_back(self, worker: Worker) -> None:
        if worker.alive:
            self._free.append(worker)

    def call(self, task: Callable[[], _T], stage: str, timeout: float, deadline: float) -> _T:
        """`Worker.call` on any free worker."""
        worker = self.take()
        try:
            return worker.call(task, stage, timeout, deadline)
        finally:
            self.give_back(worker)

    def stop_all(self) -> None:
        with self._lock:
            self._free.clear()
            for worker in self._started:
                worker.stop()

    def close(self) -> None:
        """Safe from any thread."""
        self._closed = True
        self.stop_all()
        self._cleanup.close()


def note(**facts: object) -> None:
    """From a task, add to `Worker.notes`, which outlast a crash. `stage` renames the stage."""
    _send("note", plain(facts))


def main() -> None:
    """The worker's side."""
    global _to_parent
    from_parent, _to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A plugin must not reach the pipes: it reads nothing, and prints to the log.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(OSError):  # if memory runs out, Linux is to pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    _to_parent.write(_GREETING)
    with suppress(EOFError, BrokenPipeError):
        while True:
            task, seconds = pickle.load(from_parent)
            # If the parent has been killed, this ends a hang, even one that holds the GIL.
            seconds = min(seconds + _ORPHAN_SECONDS, _LONGEST_TIMER_SECONDS)
            faulthandler.dump_traceback_later(seconds, exit=True)
            reply = _attempt(task)
            faulthandler.cancel_dump_traceback_later()
            _send(*reply)
    os._exit(0)


def _attempt(task: Callable[[], object]) -> tuple[str, object]:
    try:
        return "result", task()
    except TaskFailed as failure:
        return "error", failure
    except OrtkitError as error:
        return "error", TaskFailed("failed", str(error))
    except Exception as error:
        return "error", TaskFailed("failed", f"It raised {describe_error(error)}.")


def _send(kind: str, value: object) -> None:
    pickle.dump((kind, value), _to_parent)
    _to_parent.flush()
