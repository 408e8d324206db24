import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ortkit._util.processes import tree_usage
from ortkit.timing import cpu_load


@pytest.fixture
def measure(monkeypatch):
    """The warning after each CPU has spent the given (busy, idle) seconds. Only two are ours."""

    def measure(*cpus, own):
        def counters(cpus, own):
            times = [
                SimpleNamespace(user=50 + busy, idle=9 + idle, guest=busy) for busy, idle in cpus
            ]
            monkeypatch.setattr(psutil, "cpu_times", lambda percpu: times)
            monkeypatch.setattr(cpu_load, "tree_usage", lambda pid: (3 + own, 0))

        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: [0, 1], raising=False)
        counters([(0, 0)] * len(cpus), 0)
        load = cpu_load.CpuLoad()
        with load.measuring():
            counters(cpus, own)
        return load.warning()

    return measure


def test_other_processes_are_a_warning_and_our_own_are_not(measure):
    assert "other processes took 50% of the CPU" in measure((10, 0), (10, 0), own=10)
    assert measure((10, 0), (10, 0), own=19) is None


def test_cpus_that_we_may_not_use_do_not_count(measure):
    assert measure((10, 0), (0, 10), (10, 0), (10, 0), own=10) is None


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_moment_or_a_counter_that_stands_still_is_no_warning(measure, seconds):
    assert measure((seconds, 0), (seconds, 0), own=0) is None


def test_a_childs_cpu_time_is_our_own():
    code = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        alone = sum(psutil.Process().cpu_times()[:4])
        together = tree_usage(os.getpid())[0]
        child.communicate(b"\n")
    assert together - alone > 0.2
