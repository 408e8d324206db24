"""Checking feeds against the model's limits. The graph is read only when a feed calls for it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from ortkit._util.memo import Memo
from ortkit._util.text import format_shape
from ortkit.errors import InputError, LimitError, OrtkitError
from ortkit.lazy_model import NO_MODEL, Model
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.model.guards import GOT_EMPTY, refusal_in
from ortkit.model.source import ModelSource
from ortkit.runtime import NativeSession, fatal, message_of
from ortkit.session.feeds import tensor_shapes
from ortkit.session.signature import Signature

if TYPE_CHECKING:
    from ortkit.analysis.limits import Limits
    from ortkit.model.graph import Graph

_READS_A_TABLE = re.compile("Gather|Embed|Slice|EPContext")  # a compiled graph may hold any node
_STOPPED = "terminate flag"


class FeedLimits:
    """Refuses the feeds that are beyond a limit of the model, and explains the runs that fail.

    Feeds here are arrays, or what a FeedReader has checked.
    """

    def __init__(
        self,
        model: Model,
        native: NativeSession,
        signature: Signature,
        positions: float,
        copy: Callable[[Buffer, Buffer], None],
        internal: Collection[str],
    ) -> None:
        """`positions` is the length up to which no input is worth reading the graph for.

        `copy` copies from the device, after the work that is queued there. `internal` names the
        inputs of a piece that are not inputs of the whole model.
        """
        self._model, self._signature, self._copy, self._internal = model, signature, copy, internal
        self._recurrent = recurrent_in_ort_file(model.source)
        self._may_have_tables = not native.op_types or bool(
            _READS_A_TABLE.search(" ".join(native.op_types))
        )
        self.reads_values = (
            not native.only_on_cpu
            and self._may_have_tables
            and any(spec.dtype.kind in "iu" for spec in signature.inputs.values())
        )
        """Whether `check` always reads ids. Only the CPU itself refuses one beyond its table."""
        self._longest_unchecked = (
            0 if positions < math.inf and not native.only_on_cpu else positions
        )
        self.is_needed = bool(self._recurrent) or self.reads_values or positions < math.inf
        """Whether `check` can refuse anything. For most models it cannot, and is not called."""
        self._fitting: Memo[object, bool] = Memo()

    def check(self, feeds: Mapping[str, Any]) -> None:
        """Before a run."""
        if not self.is_needed:
            return
        if self._recurrent:
            refuse_empty(feeds, self._recurrent[0], self._internal)
        if self._may_exceed(feeds) and (limits := self._limits_for(feeds)):
            excess = self._id_beyond_table(feeds, limits)
            if excess := excess or self._length_beyond_table(feeds, limits):
                raise LimitError(excess)

    def ids_to_check(self, feeds: Mapping[str, Array]) -> Mapping[str, range] | None:
        """For arrays that `check` has passed: the valid ids in others of the same shapes.

        None if those need the whole of `check`, as their valid length depends on their values.
        """
        if not (self._may_exceed(feeds) and (limits := self._limits_for(feeds))):
            return {}
        if not limits.fits(tensor_shapes(feeds)):
            return None
        return {name: valid for name, valid in limits.id_ranges.items() if feeds[name].size}

    def explain(self, feeds: Mapping[str, Any], error: BaseException) -> None:
        """After a failed run: raise an InputError if the feeds are why it failed."""
        failure = message_of(error)
        if (excess := refusal_in(failure)) and GOT_EMPTY in excess:
            excess = _describe_empty(feeds, self._internal) + excess
        if not excess and self._may_have_tables and _STOPPED not in failure:
            with suppress(Exception):  # whatever goes wrong here, the run's own error is given
                if limits := self._limits_for(feeds):
                    excess = self._id_beyond_table(feeds, limits)
                    excess = excess or self._excess_behind(failure, feeds, limits)
        if excess:
            raise LimitError(excess) from error
        self._signature.check_shared_dims(tensor_shapes(feeds))

    def close(self) -> None:
        """Let go of the graph. A run that is still to be checked finds the session closed."""
        self._model, self.is_needed, self._limits = NO_MODEL, False, None

    @property
    def graph(self) -> Graph | None:
        """The graph that was loaded, without its weights. None if it cannot be read."""
        with suppress(OrtkitError):
            return self._model.graph
        return None

    @cached_property
    def _limits(self) -> Limits | None:
        from ortkit.analysis.limits import Limits

        return Limits(graph, self._model.operators()) if (graph := self.graph) else None

    def _may_exceed(self, feeds: Mapping[str, Any]) -> bool:
        """On the CPU, feeds with no long axis may run, as a failure costs no more than a run."""
        if self.reads_values:
            return True
        longest = self._longest_unchecked
        for feed in feeds.values():
            for size in getattr(feed, "shape", ()):
                if size > longest:
                    return True
        return False

    def _limits_for(self, feeds: Mapping[str, Any]) -> Limits | None:
        # A feed that replaces a weight may be a table of another size.
        return self._limits if feeds.keys() <= self._signature.inputs.keys() else None

    def _items(self, name: str, feeds: Mapping[str, Any]) -> Array | None:
        """An input's items on the host, or None if it is empty or is not a plain tensor."""
        feed = None if name in self._internal else feeds.get(name)
        if not isinstance(feed, (ndarray, Buffer)) or 0 in feed.shape:
            return None
        if isinstance(feed, ndarray):
            return feed
        if feed.element.packed:
            return None
        if (items := feed.storage) is None:
            items = np.empty(feed.shape, feed.dtype)
            self._copy(feed, Buffer.from_array(items))
        return items

    def _id_beyond_table(self, feeds: Mapping[str, Any], limits: Limits) -> str | None:
        for name, valid in limits.id_ranges.items():
            if (ids := self._items(name, feeds)) is not None:
                for index in (ids.argmax(), ids.argmin()):  # on few items, quicker than max and min
                    if ids.item(index) not in valid:
                        return _describe_id(name, ids.item(index), valid)
        return None

    def _length_beyond_table(self, feeds: Mapping[str, Any], limits: Limits) -> str | None:
        key = tuple([(name, getattr(feed, "shape", None)) for name, feed in feeds.items()])
        if key in self._fitting:
            return None
        shapes = tensor_shapes(feeds, but=self._internal)
        if not limits.fits(shapes):
            return limits.surely_too_long(shapes, lambda name: self._items(name, feeds))
        self._fitting[key] = True
        return None

    def _excess_behind(self, failure: str, feeds: Mapping[str, Any], limits: Limits) -> str | None:
        for name in feeds:
            ids = self._items(name, feeds) if (found := limits.refused_id(name, failure)) else None
            if found and ids is not None and ids.dtype.kind in "iu" and found[0] in ids:
                return _describe_id(name, *found)
        return limits.too_long(tensor_shapes(feeds, but=self._internal), failure)


def refuse_empty(feeds: Mapping[str, Any], op_type: str, internal: Collection[str] = ()) -> None:
    """For a model that has this operator, and can take no guard ahead of it."""
    if empty := _describe_empty(feeds, internal):
        raise InputError(
            f"{empty}ONNX Runtime may crash on that in the model's {op_type}. Skip this call."
        )


def _describe_empty(feeds: Mapping[str, Any], internal: Collection[str]) -> str:
    for name, feed in feeds.items():
        if name not in internal and _is_empty(feed):
            if isinstance(feed, list):
                return f"Input {name!r} holds an empty tensor. "
            return f"Input {name!r} is empty, with shape {format_shape(feed.shape)}. "
    return ""


def _is_empty(feed: Any) -> bool:
    """Whether a tensor has no items, or a sequence holds such a tensor."""
    if isinstance(feed, list):
        return any(map(_is_empty, feed))
    return 0 in getattr(feed, "shape", ())


def _describe_id(name: str, found: int, valid: range) -> str:
    return (
        f"Input {name!r} holds {found}, and the model's table for it ends at {valid.stop - 1}. "
        f"Keep its values from {max(valid.start, 0)} to below {valid.stop}."
    )


def recurrent_in_ort_file(source: ModelSource) -> list[str]:
    """An .ort file can take no guards. It stores a name as its length and then its text."""
    if not source.is_ort_format:
        return []
    with source.open() as file:
        data = file.read()
    names = fatal.RECURRENT
    return [name for name in names if len(name).to_bytes(4, "little") + name.encode() in data]
