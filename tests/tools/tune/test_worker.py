from time import monotonic

import pytest

from ortkit.tools.tune import worker


@pytest.mark.slow
def test_a_slow_start_is_no_hang(monkeypatch):
    *command, code, path = worker.python_command(worker.__name__)
    slowly = [*command, f"import time; time.sleep(1); {code}", path]
    monkeypatch.setattr(worker, "python_command", lambda module: slowly)
    crew = worker.WorkerProcesses()
    try:
        assert crew.take().call(int, "working", 1, monotonic() + 60) == 0
        assert crew.seconds_to_hire > 1
    finally:
        crew.close()
