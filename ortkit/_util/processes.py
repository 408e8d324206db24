"""Starting a child process, watching what it uses, and saying how it ended."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_TAIL_BYTES = 200
_WINDOWS_EXCEPTIONS = 0xC0000000


def python_command(module: str) -> list[str]:
    """A command that calls the module's `main`, with this process's import path."""
    code = (
        "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
        f"from {module} import main; main()"
    )
    path = json.dumps([os.fspath(entry) for entry in sys.path])
    return [sys.executable, "-P", "-c", code, path]


def shell_line(words: list[str]) -> str:
    """A command, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def tree_usage(pid: int) -> tuple[float, int]:
    """The CPU seconds and resident bytes of a process and its descendants."""
    import psutil

    seconds, resident = 0.0, 0
    with suppress(psutil.Error, OSError):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                seconds += sum(process.cpu_times()[:4])  # its own, and its ended children's
                resident += process.memory_info().rss
    return seconds, resident


def kill_descendants(pid: int) -> None:
    import psutil

    with suppress(psutil.Error, OSError):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                process.kill()


def describe_death(status: int, stage: str, log: Path) -> str:
    """A sentence or two on a process that ended too soon, and whose output went to `log`."""
    return f"It {_ending(status)} while {stage}.{_last_output(log)}"


def _ending(status: int) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status) or f'signal {-status}'})"
    if status >= _WINDOWS_EXCEPTIONS:
        return f"crashed (exception {status:#x})"
    return f"ended its process with status {status}"


def _last_output(log: Path) -> str:
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = output.read().decode(errors="replace").strip().splitlines()
    return f" Its last output: {lines[-1].strip()}" if lines else ""
