"""Running the tasks of `child` in processes of their own, and saying how each one ended."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from ortkit._util.processes import describe_death, python_command


@dataclass(frozen=True)
class Outcome:
    facts: dict[str, Any]
    """All that the child had found when it ended."""
    failure: str | None
    """How it crashed, hung or gave up, if it did."""


def run_tasks(tasks: Sequence[Sequence[str]], timeout: float) -> list[Outcome]:
    """Run the tasks side by side. Each is a task's name and its arguments."""
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        children = []
        for index, task in enumerate(tasks):
            children.append(_Child(task, Path(folder, str(index)), timeout))
            cleanup.callback(children[-1].stop)
        return [child.outcome() for child in children]


class _Child:
    """It writes to files, which cannot fill up or be held open as a pipe can."""

    def __init__(self, task: Sequence[str], stem: Path, timeout: float) -> None:
        self._journal, self._output = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        self._timeout, self._deadline = timeout, monotonic() + timeout
        self._journal.touch()
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                python_command("ortkit.tools.doctor.child", str(self._journal), *task),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def outcome(self) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, self._deadline - monotonic()))
        status = self._process.returncode
        self.stop()
        facts = self._facts()
        stage, error = facts.pop("stage", "starting"), facts.pop("error", None)
        if facts.pop("finished", False) and status == 0:
            return Outcome(facts, error)
        if status is None:
            failure = f"It hung while {stage}, and was stopped after {self._timeout:g} s."
        else:
            failure = describe_death(status, stage, self._output)
        return Outcome(facts, f"{error} {failure}" if error else failure)

    def stop(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a stuck driver can make it unkillable
            self._process.wait(1)

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for line in self._journal.read_bytes().splitlines():
            with suppress(ValueError):  # a line that the crash cut short
                facts.update(json.loads(line))
        return facts
