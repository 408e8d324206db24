"""A few facts about an ONNX file, cheap enough for every session: they are read without onnx."""

from __future__ import annotations

from typing import NamedTuple

from ortkit.model import wire
from ortkit.model.source import ModelSource

# Field numbers are those of onnx.proto.
_GRAPH, _OPSET_IMPORT, _FUNCTIONS = 7, 8, 25
_INPUT, _OUTPUT = 11, 12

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
    model = wire.Message(source.skimmed())
    opsets = {each.text(1) or "ai.onnx": each.integer(2) for each in model.messages(_OPSET_IMPORT)}
    if _GRAPH not in model or not opsets:
        return None
    graph = model.message(_GRAPH)
    return Outline(opsets, _shapes(graph, _INPUT), _shapes(graph, _OUTPUT), _FUNCTIONS in model)


def outline_if_any(source: ModelSource) -> Outline | None:
    """None for an .ort file, and for one that is damaged, which loading it will explain."""
    try:
        return None if source.is_ort_format else read_outline(source)
    except wire.MalformedError:
        return None


def _shapes(graph: wire.Message, ports: int) -> dict[str, _Dims | None]:
    tensor_types = {each.text(1): each.message(2).message(1) for each in graph.messages(ports)}
    return {
        name: tuple(map(_dim, each.message(2).messages(1))) if 2 in each else None
        for name, each in tensor_types.items()
    }


def _dim(dim: wire.Message) -> int | str | None:
    is_fixed = 1 in dim and dim.integer(1) >= 0  # a negative size is a free dim
    return dim.integer(1) if is_fixed else dim.text(2) or None
