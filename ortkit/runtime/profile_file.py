"""Reading the profiler's file, an event at a time.

It looks like JSON, but can reach a gigabyte, and before 1.31 names go into it unescaped.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ortkit.errors import RunError
from ortkit.runtime.loader import version

_HEAD = re.compile(
    r'\{"cat" : "(?P<category>\w+)","pid" :-?\d+,"tid" :(?P<thread>-?\d+),'
    r'"dur" :(?P<duration>-?\d+),"ts" :(?P<start>-?\d+),"ph" : "X","name" :"'
)
_AFTER_NAME = '","args" : '
_NODE_SUFFIX, _RUN_NAME = "_kernel_time", "model_run"
_FIRST_TO_ESCAPE = (1, 31)
_DECODER = json.JSONDecoder()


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
    """The runs and nodes in a profile that began at `origin_ns`, in no certain order."""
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
