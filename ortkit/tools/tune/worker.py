"""A process that runs functions for the tuner, so that a crash or a hang costs only itself."""

import faulthandler
import importlib
import math
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import IO, Any, TypeVar

from ortkit import runtime
from ortkit._util.processes import describe_death, python_command
from ortkit.errors import ClosedError, OrtkitError
from ortkit.plugin.hooks import describe
from ortkit.report.formats.tune import Status

_T = TypeVar("_T")

_GREETING = b"ortkit worker\n"  # what the interpreter prints as it starts comes before this
_ORPHAN_SECONDS = 5
_DYING_SECONDS = 1


class CandidateFailed(OrtkitError):
    """A candidate cannot go on. The message is the reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return CandidateFailed, (self.status, str(self))


class Worker:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._began, self._greeted = monotonic(), False
        self.seconds_to_start: float | None = None
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                python_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                # A worker that is killed cannot remove its temporary files.
                env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(log.parent)),
                start_new_session=True,  # Ctrl-C is for the tuner, which then stops its workers
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, work: Callable[[], _T], stage: str, patience: float, deadline: float) -> _T:
        """What `work` returns there. It hangs if it takes more than `patience` seconds."""
        if self.seconds_to_start is None:
            # Starting Python can take seconds on a busy machine, and is no fault of the work's.
            self._ask(_get_ready, stage, math.inf, deadline)
            self.seconds_to_start = monotonic() - self._began
        return self._ask(work, stage, patience, deadline)

    def _ask(self, work: Callable[[], _T], stage: str, patience: float, deadline: float) -> _T:
        seconds = min(patience, deadline - monotonic())
        replies: SimpleQueue[Any] = SimpleQueue()
        try:
            if seconds > 0:
                task = pickle.dumps((work, seconds))
                threading.Thread(target=self._exchange, args=(task, replies), daemon=True).start()
            reply = replies.get(timeout=max(seconds, 0))
        except Empty:
            self.stop()
            if seconds < patience:
                raise CandidateFailed("unfinished", f"The time ran out while {stage}.") from None
            reason = f"It was still {stage} after {seconds:.1f} s, and was stopped."
            raise CandidateFailed("hung", reason) from None
        if isinstance(reply, EOFError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_DYING_SECONDS)
            self.stop()
            raise CandidateFailed(
                "crashed", describe_death(self._process.returncode or 0, stage, self._log)
            )
        if isinstance(reply, CandidateFailed):
            raise reply
        return reply  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a stuck driver can make it unkillable
            self._process.wait(_DYING_SECONDS)
            for pipe in self._pipes:
                with suppress(OSError):
                    pipe.close()

    @property
    def _pipes(self) -> tuple[IO[bytes], IO[bytes]]:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        return self._process.stdin, self._process.stdout

    def _exchange(self, task: bytes, replies: SimpleQueue[Any]) -> None:
        """On a thread of its own, because a pipe takes no timeout on Windows."""
        inbox, outbox = self._pipes
        try:
            inbox.write(task)
            inbox.flush()
            self._greeted = self._greeted or any(line.endswith(_GREETING) for line in outbox)
            replies.put(pickle.load(outbox))
        except Exception:
            replies.put(EOFError())


class WorkerProcesses:
    """The workers of one search. Starting one is slow, so one that is free is used again."""

    def __init__(self) -> None:
        self._logs = tempfile.TemporaryDirectory(prefix="ortkit-", ignore_cleanup_errors=True)
        self._lock = threading.Lock()
        self._hired: list[Worker] = []
        self._free: list[Worker] = []
        self._closed = False

    @property
    def seconds_to_hire(self) -> float:
        return max((worker.seconds_to_start or 0 for worker in self._hired), default=0)

    def take(self) -> Worker:
        with self._lock:
            if self._closed:
                raise ClosedError("The search was stopped.")
            if self._free:
                return self._free.pop()
            self._hired.append(Worker(Path(self._logs.name, f"{len(self._hired)}.log")))
            return self._hired[-1]

    def give_back(self, worker: Worker) -> None:
        if worker.alive:
            self._free.append(worker)

    def dismiss_all(self) -> None:
        with self._lock:
            self._free.clear()
            for worker in self._hired:
                worker.stop()

    def close(self) -> None:
        """Safe from any thread."""
        self._closed = True
        self.dismiss_all()
        self._logs.cleanup()


def main() -> None:
    """The worker's side."""
    inbox, outbox = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a plugin prints goes to the log
    with suppress(OSError):  # if memory runs out, Linux is to pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    outbox.write(_GREETING)
    outbox.flush()
    with suppress(EOFError, BrokenPipeError):
        while True:
            work, seconds = pickle.load(inbox)
            # Should the tuner be killed, this ends a hang, even one that holds the GIL.
            faulthandler.dump_traceback_later(seconds + _ORPHAN_SECONDS, exit=True)
            reply = _attempt(work)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, outbox)
            outbox.flush()
    os._exit(0)


def _get_ready() -> None:
    importlib.import_module("ortkit.bench.target")
    runtime.load()


def _attempt(work: Callable[[], object]) -> object:
    try:
        return work()
    except CandidateFailed as unfit:
        return unfit
    except OrtkitError as error:
        return CandidateFailed("failed", str(error))
    except Exception as error:
        return CandidateFailed("failed", f"It raised {describe(error)}.")
