"""The checks of feeds that need the model's graph, which is read only when a feed calls for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from ortkit._util.text import format_shape
from ortkit.errors import InputError, LimitError, OrtkitError, RunError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import Shape
from ortkit.model.guards import refusal_in
from ortkit.model.source import ModelSource
from ortkit.runtime import NativeSession, fatal, message_of
from ortkit.session.signature import Signature
from ortkit.session.structure import KeptStructure

if TYPE_CHECKING:
    from ortkit.analysis.emptiness import FedShapes, Hazard
    from ortkit.analysis.limits import Limits
    from ortkit.model.graph import Graph
    from ortkit.shapes import Operators

_MOST_REMEMBERED = 256
_READS_A_TABLE = re.compile("Gather|Embed|Slice|EPContext")  # a compiled graph may hold any node
_STOPPED = "terminate flag"


class EmptyValueError(RunError):
    """As the InputError for an empty input, where it is an earlier piece that gave the value."""


class FeedGuard:
    """Refuses the feeds that would kill the process or get a wrong answer, and names limits.

    Feeds here are arrays, or what a FeedReader has checked.
    """

    def __init__(self, source: ModelSource, native: NativeSession, signature: Signature) -> None:
        self._signature = signature
        self._rules = fatal.rules_for(native.op_types or _recurrent_in_ort_file(source))
        self._may_have_tables = not native.op_types or bool(
            _READS_A_TABLE.search(" ".join(native.op_types))
        )
        # The CPU fails on an id beyond its table. Other providers read zeros, or the last row.
        self._checks_limits = (
            not native.only_on_cpu
            and self._may_have_tables
            and any(spec.dtype.kind in "iu" for spec in signature.inputs.values())
        )
        self.is_needed = bool(self._rules) or self._checks_limits
        """Whether `check` can refuse anything. For most models it cannot, and is not called."""
        self.reads_values = self._checks_limits
        """Whether `check` may refuse feeds of the very shapes that it has passed."""
        self.internal: Collection[str] = ()
        """The inputs of a piece that are not inputs of the whole model."""
        self.operators: Callable[[], Operators] = _no_operators
        must_last = self.is_needed or self._may_have_tables
        self._structure: KeptStructure | None = KeptStructure(source, must_last=must_last)
        self._hazards: dict[object, Hazard | None] = {}
        self._fitting: set[object] = set()

    def check(self, feeds: Mapping[str, Any]) -> None:
        """Before a run."""
        if self._rules:
            for value in feeds.values():
                if not value.size if type(value) is ndarray else is_empty(value):
                    self._check_empty(feeds)
                    break
        if self._checks_limits and (
            excess := self._id_beyond_table(feeds) or self._length_beyond_table(feeds)
        ):
            raise LimitError(excess)

    def explain(self, feeds: Mapping[str, Any], error: Exception) -> None:
        """After a failed run: raise a LimitError if an input beyond a limit is why it failed."""
        excess, failure = None, message_of(error)
        if refusal := refusal_in(failure):
            raise LimitError(refusal) from error
        if not self._may_have_tables or _STOPPED in failure:
            return
        # Whatever goes wrong here, the run's own error is the one to give.
        with suppress(Exception):
            excess = self._id_beyond_table(feeds) or self._excess_behind(failure, feeds)
        if excess:
            raise LimitError(excess) from error

    def close(self) -> None:
        """Let go of the graph. A run that is still to be checked finds the session closed."""
        self._structure, self._rules, self._checks_limits = None, {}, False
        self._graph = self._limits = None

    @property
    def graph(self) -> Graph | None:
        """The model without its weights. None for an .ort file, or if its file has changed."""
        return self._graph

    @cached_property
    def _graph(self) -> Graph | None:
        from ortkit.model.graph import read_graph  # imports onnx

        with suppress(OrtkitError):
            if self._structure and (source := self._structure.source()):
                return read_graph(source, guards=False)
        return None

    @cached_property
    def _limits(self) -> Limits | None:
        from ortkit.analysis.limits import Limits

        return Limits(self._graph, self.operators()) if self._graph else None

    def _check_empty(self, feeds: Mapping[str, Any]) -> None:
        shapes: dict[str, Shape | None] = {**_shapes(feeds)}
        shapes |= {name: None for name, v in feeds.items() if name not in shapes and is_empty(v)}
        # Most empty feeds are harmless whatever the other sizes are, so one answer serves them all.
        pattern = {
            name: None if shape is None else _with_named_dims(name, shape)
            for name, shape in shapes.items()
        }
        if self._hazard(pattern, {}) is None:
            return
        arrays = {name: _on_host(value) for name, value in feeds.items()}
        flags = {
            n: a for n, a in arrays.items() if a is not None and a.dtype == bool and a.size == 1
        }
        self.reads_values |= bool(flags)
        if hazard := self._hazard(shapes, flags):
            name = hazard.input
            problem = f"ONNX Runtime cannot run {hazard.node} on it, and would kill the process"
            if name in self.internal:
                raise EmptyValueError(f"The value {name!r} is empty. {problem}.")
            raise InputError(f"{describe_empty(name, feeds[name])} {problem}. Skip this call.")

    def _hazard(self, shapes: FedShapes, flags: Mapping[str, Array]) -> Hazard | None:
        key = (*shapes.items(), *[flag.item() for flag in flags.values()])
        with suppress(KeyError):
            return self._hazards[key]
        from ortkit.analysis.emptiness import Hazard, find_hazard

        if graph := self._graph:
            hazard = find_hazard(graph, self._rules, self.operators(), shapes, flags)
        else:  # with no graph to follow, only the likeliest case is refused
            name = next(name for name, shape in shapes.items() if shape is None or 0 in shape)
            op_type = next((each for each in fatal.RECURRENT if each in self._rules), None)
            hazard = Hazard(name, f"the model's {op_type}") if op_type else None
        if len(self._hazards) >= _MOST_REMEMBERED:
            self._hazards.clear()
        self._hazards[key] = hazard
        return hazard

    def _limits_for(self, feeds: Mapping[str, Any]) -> Limits | None:
        # A feed that replaces a weight may be a table of another size.
        return self._limits if feeds.keys() <= self._signature.inputs.keys() else None

    def _ids(self, name: str, feeds: Mapping[str, Any]) -> Array | None:
        ids = None if name in self.internal else _on_host(feeds.get(name))
        return ids if ids is not None and ids.size and ids.dtype.kind in "iu" else None

    def _id_beyond_table(self, feeds: Mapping[str, Any]) -> str | None:
        limits = self._limits_for(feeds)
        for name, valid in limits.id_ranges.items() if limits else ():
            if (ids := self._ids(name, feeds)) is not None:
                for index in (ids.argmax(), ids.argmin()):  # on few items, quicker than max and min
                    if ids.item(index) not in valid:
                        return _describe_id(name, ids.item(index), valid)
        return None

    def _length_beyond_table(self, feeds: Mapping[str, Any]) -> str | None:
        shapes = _shapes(feeds, but=self.internal)
        key = tuple(shapes.items())
        if key in self._fitting or (limits := self._limits_for(feeds)) is None:
            return None
        if not limits.fits(shapes):
            return limits.surely_too_long(shapes, {name: _on_host(feeds[name]) for name in shapes})
        if len(self._fitting) >= _MOST_REMEMBERED:
            self._fitting.clear()
        self._fitting.add(key)
        return None

    def _excess_behind(self, failure: str, feeds: Mapping[str, Any]) -> str | None:
        if (limits := self._limits_for(feeds)) is None:
            return None
        for name in feeds:
            ids = self._ids(name, feeds)
            if ids is not None and (found := limits.refused_id(name, failure)) and found[0] in ids:
                return _describe_id(name, *found)
        return limits.too_long(_shapes(feeds, but=self.internal), failure)


def is_empty(feed: Any) -> bool:
    """Whether a tensor has no items, or a sequence holds such a tensor."""
    if isinstance(feed, list):
        return any(map(is_empty, feed))
    return 0 in getattr(feed, "shape", ())


def describe_empty(name: str, feed: Any) -> str:
    if isinstance(feed, list):
        return f"Input {name!r} holds an empty tensor."
    return f"Input {name!r} is empty, with shape {format_shape(feed.shape)}."


def _describe_id(name: str, found: int, valid: range) -> str:
    return (
        f"Input {name!r} holds {found}, and the model's table for it ends at {valid.stop - 1}. "
        f"Keep its values from {max(valid.start, 0)} to below {valid.stop}."
    )


def _with_named_dims(name: str, shape: Shape) -> tuple[int | str, ...]:
    return tuple([f"{name}[{axis}]" if size else 0 for axis, size in enumerate(shape)])


def _shapes(feeds: Mapping[str, Any], but: Collection[str] = ()) -> dict[str, Shape]:
    return {
        name: value.shape
        for name, value in feeds.items()
        if isinstance(value, (ndarray, Buffer)) and name not in but
    }


def _on_host(feed: Any) -> Array | None:
    if isinstance(feed, Buffer):
        return None if feed.element.packed else feed.storage
    return feed if isinstance(feed, ndarray) else None


def _recurrent_in_ort_file(source: ModelSource) -> list[str]:
    """The runtime lists no nodes of an .ort file. A name there is its length and then its text."""
    if not source.is_ort_format:
        return []
    with source.open() as file:
        data = file.read()
    names = fatal.RECURRENT
    return [name for name in names if len(name).to_bytes(4, "little") + name.encode() in data]


def _no_operators() -> Operators:
    from ortkit.shapes import Operators

    return Operators()
