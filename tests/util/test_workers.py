import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from time import monotonic

import psutil
import pytest

from ortkit._util import workers
from ortkit._util.workers import TaskFailed, WorkerProcesses

PATIENCE = 60  # a guard against hanging, not a measure of speed


@pytest.fixture
def processes():
    with closing(WorkerProcesses(prepare=int)) as processes:
        yield processes


def script(code):
    return partial(exec, f"import os, sys, time\nfrom ortkit._util.workers import note\n{code}", {})


def failure(worker, code, *limits, **more):
    with pytest.raises(TaskFailed) as raised:
        worker.call(script(code), "working", *limits or [PATIENCE], **more)
    return raised.value.status, str(raised.value)


@pytest.mark.slow
def test_a_slow_start_is_no_hang(processes, monkeypatch):
    *command, code, path = workers.python_command(workers.__name__)
    slowly = [*command, f"import time; time.sleep(1); {code}", path]
    monkeypatch.setattr(workers, "python_command", lambda module: slowly)
    assert processes.take().call(int, "working", 1, monotonic() + 60) == 0
    assert processes.seconds_to_start > 1


def test_a_worker_outlives_errors_and_its_streams_are_not_the_pipes(processes):
    worker = processes.take()
    assert failure(worker, "print('noise', flush=True); assert sys.stdin.read(), 'empty'") == (
        "failed",
        "It raised AssertionError: empty.",
    )
    pid = worker.call(os.getpid, "working", PATIENCE)
    processes.give_back(worker)
    assert processes.call(os.getpid, "working", PATIENCE, monotonic() + PATIENCE) == pid


def test_notes_outlast_a_crash_and_name_its_stage(processes):
    worker = processes.take()
    code = "note(found=1); note(stage='probing'); print('oh', flush=True); os._exit(3)"
    assert failure(worker, code) == (
        "crashed",
        "It ended its process with status 3 while probing. Its last output: oh",
    )
    assert worker.notes["found"] == 1


def test_a_timeout_is_a_hang_and_a_deadline_is_not(processes):
    worker = processes.take()
    assert failure(worker, "time.sleep(600)", 0.2)[0] == "hung"
    assert not worker.alive
    assert failure(processes.take(), "time.sleep(600)", PATIENCE, monotonic())[0] == "unfinished"


def test_an_extension_is_only_for_a_task_that_makes_progress(processes, monkeypatch):
    monkeypatch.setattr(workers, "_STALL_SECONDS", 0.7)
    worker = processes.take()
    busy = script("end = time.monotonic() + 1\nwhile time.monotonic() < end: pass")
    assert worker.call(busy, "working", 0.01, extension=PATIENCE) is None
    assert failure(worker, "time.sleep(600)", 0.01, extension=PATIENCE)[0] == "hung"


def test_a_busy_subprocess_is_progress_and_is_stopped_with_its_worker(processes, monkeypatch):
    monkeypatch.setattr(workers, "_STALL_SECONDS", 0.7)
    worker = processes.take()
    code = """
import subprocess
child = subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"])
note(child=child.pid)
child.wait()
"""
    status, reason = failure(worker, code, 0.5, extension=1.5)
    assert (status, reason.startswith("It was still busy working")) == ("unfinished", True)
    assert ends(worker.notes["child"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_crash_is_seen_though_a_fork_holds_the_pipe(processes):
    worker = processes.take()
    code = "pid = os.fork()\nif not pid: time.sleep(60)\nnote(fork=pid); os._exit(3)"
    assert failure(worker, code, 30)[0] == "crashed"
    psutil.Process(worker.notes["fork"]).kill()


@pytest.mark.slow
def test_a_hung_worker_ends_after_its_parent_is_killed(tmp_path):
    code = """
import os, threading, time
from functools import partial
from ortkit._util.workers import WorkerProcesses
worker = WorkerProcesses().take()
print(worker.call(os.getpid, "", 60), flush=True)
threading.Timer(0.5, os._exit, [0]).start()
worker.call(partial(time.sleep, 600), "", 2)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pid = int(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert ends(pid)


def ends(pid):
    deadline = monotonic() + PATIENCE
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True
