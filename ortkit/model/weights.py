"""Reading a model's large weights one at a time, by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from io import BufferedIOBase

from onnx import TensorProto, numpy_helper

from ortkit.memory.dtypes import Array
from ortkit.model import wire
from ortkit.model.external import ExternalWeights, UnreachableError, external_weights
from ortkit.model.reading import set_inline, stored_bytes
from ortkit.model.source import ModelSource

# Field numbers are those of onnx.proto.
_GRAPH, _NODE, _INITIALIZER = 7, 1, 5
_TENSOR_NAME, _NODE_OUTPUT, _NODE_OP_TYPE = 8, 2, 4
_PATH_TO_NODE_TENSOR = (5, 5)  # attribute, t


class StoredWeights:
    """The initializers and the Constant tensors of a model's main graph."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def read(self, name: str) -> Array | None:
        """None if there is no such weight, or its file is out of reach. Raises ModelError."""
        if name not in self._places:
            return None
        with self._source.open() as file:
            tensor = TensorProto.FromString(wire.read(file, self._places[name]))
        with suppress(UnreachableError, OSError, ValueError):
            if tensor.data_location == TensorProto.EXTERNAL:
                for entry in (each for each in tensor.external_data if each.key == "location"):
                    entry.value = self._external.locations[entry.value]
                set_inline(tensor, stored_bytes(tensor, self._external.folder))
            return numpy_helper.to_array(tensor)
        return None

    @cached_property
    def _external(self) -> ExternalWeights:
        return external_weights(self._source)

    @cached_property
    def _places(self) -> dict[str, wire.Span]:
        with self._source.open() as file:
            tensors = _children(file, wire.whole(file), _GRAPH, _INITIALIZER)
            places = {_text(file, tensor, _TENSOR_NAME): tensor for tensor in tensors}
            for node in _children(file, wire.whole(file), _GRAPH, _NODE):
                if _text(file, node, _NODE_OP_TYPE) == "Constant":
                    for tensor in _children(file, node, *_PATH_TO_NODE_TENSOR):
                        places[_text(file, node, _NODE_OUTPUT)] = tensor
        return places


def _children(file: BufferedIOBase, span: wire.Span, *path: int) -> Iterator[wire.Span]:
    """The fields at the end of a path of field numbers."""
    for number, child in wire.fields(file, span):
        if number == path[0]:
            yield from _children(file, child, *path[1:]) if path[1:] else (child,)


def _text(file: BufferedIOBase, span: wire.Span, number: int) -> str:
    return wire.read(file, next(_children(file, span, number), (0, 0))).decode(errors="replace")
