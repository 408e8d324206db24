"""Reading a model's large weights one at a time, by name."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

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
        with self._source.encoded() as data:
            tensor = TensorProto.FromString(data.read(*self._places[name]))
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
        with self._source.encoded() as data:
            model = (0, len(data))
            places = {
                wire.text(data, tensor, _TENSOR_NAME): tensor
                for tensor in wire.children(data, model, _GRAPH, _INITIALIZER)
            }
            for node in wire.children(data, model, _GRAPH, _NODE):
                if wire.text(data, node, _NODE_OP_TYPE) == "Constant":
                    for tensor in wire.children(data, node, *_PATH_TO_NODE_TENSOR):
                        places[wire.text(data, node, _NODE_OUTPUT)] = tensor
        return places
