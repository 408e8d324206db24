"""Sessions that record each node's time or save the graph that they run, and reading the record."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ortkit.errors import RunError
from ortkit.runtime.loader import version
from ortkit.runtime.session import NativeSession

Clock: TypeAlias = Callable[[], int]

MOST_EVENTS = 1_000_000
"""The runtime's limit for one session, after which it records nothing."""

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"

_HEAD = re.compile(
    r'\{"cat" : "(?P<category>\w+)","pid" :-?\d+,"tid" :(?P<thread>-?\d+),'
    r'"dur" :(?P<duration>-?\d+),"ts" :(?P<start>-?\d+),"ph" : "X","name" :"'
)
_AFTER_NAME = '","args" : '
_NODE_SUFFIX, _RUN_NAME = "_kernel_time", "model_run"
_FIRST_TO_ESCAPE = (1, 31)
_DECODER = json.JSONDecoder()


class ProfiledSession(NativeSession):
    """The runtime opens its file in `folder` at once, and fills it when profiling ends."""

    def __init__(self, folder: Path, model: str | bytes, settings: Any, *others: Any) -> None:
        settings.enable_profiling = True
        settings.profile_file_prefix = str(_new_stem(folder))
        super().__init__(model, settings, *others)

    def _adopt(self, session: Any) -> None:
        super()._adopt(session)
        self._origin_ns: int = session.get_profiling_start_time_ns()
        self.clock = _clock_near(self._origin_ns)
        """The one that events are timed by."""

    def end_profiling(self) -> Iterator[Event]:
        """What was recorded. The runtime may abort if a run is under way."""
        with self.lock, self.guard:
            path = Path(self._open_holder().core.end_profiling())
        if not path.is_file():
            raise RunError(f"The runtime could not write {path}. Set TMPDIR to another folder.")
        return read_events(path, self._origin_ns)


class SavingSession(NativeSession):
    """Saves its optimised graph in `folder`. It is not for timing: some providers then run less.

    The runtime refuses to load if a provider compiles nodes, which it cannot save.
    """

    def __init__(self, folder: Path, model: str | bytes, settings: Any, *others: Any) -> None:
        stem = _new_stem(folder)
        self.graph_file = stem.with_suffix(".onnx")
        settings.optimized_model_filepath = str(self.graph_file)
        settings.add_session_config_entry(_WEIGHTS_FILE, f"{stem.name}.data")  # or 2 GB is the most
        super().__init__(model, settings, *others)


def _new_stem(folder: Path) -> Path:
    return folder / os.urandom(6).hex()


def _clock_near(now_ns: int) -> Clock:
    """C++'s high_resolution_clock is the time of day on Linux, and a counter elsewhere."""
    clocks: list[Clock] = [time.time_ns, time.perf_counter_ns]
    if (raw := getattr(time, "CLOCK_MONOTONIC_RAW", None)) is not None:
        clocks.append(partial(time.clock_gettime_ns, raw))
    return min(clocks, key=lambda clock: abs(clock() - now_ns))


class NodeCall(NamedTuple):
    name: str
    """For a node that has none, its type and index, as in "Relu_3"."""
    position: int
    """Its index in its own graph, which may be a body."""
    op_type: str
    provider: str
    input_shapes: tuple[tuple[int, ...], ...]
    output_bytes: int


class Event(NamedTuple):
    start_ns: int
    end_ns: int
    thread: int
    node: NodeCall | None
    """None for a whole run, which is recorded after all its nodes."""


def read_events(path: Path, origin_ns: int) -> Iterator[Event]:
    """The runs and nodes in a profile that began at `origin_ns`, in no certain order.

    The file looks like JSON, but can reach a gigabyte, and before 1.31 its names are not escaped.
    """
    escaped = version() >= _FIRST_TO_ESCAPE
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        try:
            for head, rest in _records(lines):
                name, _, arguments = rest.rpartition(_AFTER_NAME)
                if head["category"] == "Node" and name.endswith(_NODE_SUFFIX):
                    name = json.loads(f'"{name}"') if escaped else name.replace(os.linesep, "\n")
                    yield _event(head, origin_ns, _node(name, _DECODER.raw_decode(arguments)[0]))
                elif head["category"] == "Session" and name == _RUN_NAME:
                    yield _event(head, origin_ns, None)
        except (ValueError, KeyError) as error:
            raise RunError(
                f"Cannot read the runtime's profile: {error}. Check that {path.parent.parent} "
                "has room, or set TMPDIR to another folder."
            ) from error


def _records(lines: Iterable[str]) -> Iterator[tuple[re.Match[str], str]]:
    """Each event's fixed fields, and its text from the name on, which may span lines."""
    head, rest = None, ""
    for line in lines:
        if following := _HEAD.match(line):
            if head:
                yield head, rest
            head, rest = following, line[following.end() :]
        else:
            rest += line
    if head is None or not rest.rstrip().endswith("\n]"):
        raise ValueError("it is cut short, or in an unknown form")
    yield head, rest


def _event(head: re.Match[str], origin_ns: int, node: NodeCall | None) -> Event:
    start_ns = origin_ns + 1000 * int(head["start"])
    return Event(start_ns, start_ns + 1000 * int(head["duration"]), int(head["thread"]), node)


def _node(name: str, arguments: dict[str, Any]) -> NodeCall:
    typed_shapes = arguments.get("input_type_shape") or ()  # as in [{"float": [1, 4]}]
    return NodeCall(
        name.removesuffix(_NODE_SUFFIX),
        int(arguments["node_index"]),
        arguments["op_name"],
        arguments["provider"],
        tuple(tuple(shape) for typed in typed_shapes for shape in typed.values()),
        int(arguments.get("output_size", 0)),
    )
