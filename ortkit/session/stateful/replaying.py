"""Steps under `capture_graph`: those that recur on the same buffers are replayed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ortkit.memory.buffer import Buffer
from ortkit.session.replay import ReplayRunner, Resident

_MOST_WITHOUT_A_GRAPH = 4


class StateStep(NamedTuple):
    feeds: Mapping[str, Any]
    """Checked: a Buffer for each tensor."""
    state: Mapping[str, Buffer]
    """By input."""
    results: tuple[str, ...]
    """The outputs to bring to the host."""
    linked: tuple[str, ...]
    """The outputs to leave on the device."""
    targets: Mapping[str, Buffer]
    """Where those of `linked` whose shapes are foreseen should go."""
    number: int


class StepReplayer:
    """A state has a graph for its even steps and one for its odd steps, or one if it is in place.

    A capture or a check executes a step several times, which does not advance the state: a step
    writes other buffers than it reads, or writes the same tokens to the same places in its cache.
    """

    def __init__(self, runner: ReplayRunner) -> None:
        self._runner = runner
        self._residents: dict[Hashable, Resident] = {}

    def run(self, step: StateStep, run_plainly: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if len(step.targets) < len(step.linked):
            self._runner.count_plain_run()
            return run_plainly()
        arrays = {
            name: buffer.storage
            for name, buffer in step.feeds.items()
            if buffer.storage is not None and buffer.element.in_numpy
        }
        inputs = {name: buffer for name, buffer in step.feeds.items() if name not in arrays}
        inputs |= step.state
        key = (*inputs.values(), *step.targets.values())
        if key not in self._residents:
            self._forget_the_oldest()
            self._residents[key] = Resident(inputs, step.targets)
        return self._runner.run_on(self._residents[key], arrays, step.results, run_plainly)

    def _forget_the_oldest(self) -> None:
        unused = [key for key, resident in self._residents.items() if not resident.graphs]
        for key in unused[:-_MOST_WITHOUT_A_GRAPH]:
            del self._residents[key]
