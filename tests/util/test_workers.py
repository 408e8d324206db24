import os
import subprocess
import sys
import time
from contextlib import closing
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
    deadline = monotonic() + PATIENCE
    while is_running(pid) and monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(pid)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
