"""A few facts about an ONNX file, cheap enough for every session.

They are read from the encoding: the onnx package takes longer to import than the runtime does.
"""

from __future__ import annotations

from typing import NamedTuple

from ortkit.model import wire
from ortkit.model.source import ModelSource

# Field numbers are those of onnx.proto.
_GRAPH, _OPSET_IMPORT, _FUNCTIONS = 7, 8, 25
_INPUT, _OUTPUT = 11, 12
_PATH_TO_SHAPE = (2, 1, 2)  # type, tensor_type, shape

_Dims = tuple[int | str | None, ...]


class Outline(NamedTuple):
    opsets: dict[str, int]
    inputs: dict[str, _Dims | None]
    """Declared shapes. None is an unknown rank, which the runtime reports as it does a scalar."""
    outputs: dict[str, _Dims | None]
    has_functions: bool

    @property
    def dim_names(self) -> list[str]:
        """Those of the inputs' free dims, each once."""
        declared = (dim for shape in self.inputs.values() for dim in shape or ())
        return list(dict.fromkeys(dim for dim in declared if isinstance(dim, str)))


def read_outline(source: ModelSource) -> Outline | None:
    """None for a well-formed message that is not a whole model. Raises wire.MalformedError."""
    with source.encoded() as data:
        model = (0, len(data))
        opsets = {
            wire.text(data, entry, 1) or "ai.onnx": wire.integer(data, entry, 2) or 0
            for entry in wire.children(data, model, _OPSET_IMPORT)
        }
        graph = next(wire.children(data, model, _GRAPH), None)
        if graph is None or not opsets:
            return None
        shapes: dict[int, dict[str, _Dims | None]] = {_INPUT: {}, _OUTPUT: {}}
        for number, wire_type, value in wire.fields(data, graph):
            if number in shapes and wire_type == wire.NESTED:
                shapes[number][wire.text(data, value, 1)] = _declared_shape(data, value)
        has_functions = any(wire.children(data, model, _FUNCTIONS))
    return Outline(opsets, shapes[_INPUT], shapes[_OUTPUT], has_functions)


def outline_if_any(source: ModelSource) -> Outline | None:
    """None for an .ort file, and for one that is damaged, which loading it will explain."""
    try:
        return None if source.is_ort_format else read_outline(source)
    except wire.MalformedError:
        return None


def _declared_shape(data: wire.Data, value: wire.Span) -> _Dims | None:
    shape = next(wire.children(data, value, *_PATH_TO_SHAPE), None)
    if shape is None:
        return None
    return tuple(_dim(data, dim) for dim in wire.children(data, shape, 1))


def _dim(data: wire.Data, dim: wire.Span) -> int | str | None:
    size = wire.integer(data, dim, 1)
    if size is not None and size >= 0:  # a negative size is a free dim
        return size
    return wire.text(data, dim, 2) or None
