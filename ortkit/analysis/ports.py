"""A model's inputs as it declares them, with what its graph demands of each."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TypeProto, ValueInfoProto
from onnx.shape_inference import infer_shapes

from ortkit.analysis.usage import Usage
from ortkit.analysis.usage.axes import find_layout, follow_axes
from ortkit.analysis.usage.values import trace_contents
from ortkit.errors import ModelError
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph
from ortkit.model.names import dim_label, without_placeholder
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.shapes import Operators
from ortkit.shapes.protos import declared_dims, declared_edge, tensor_types

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

DeclaredShape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Port:
    """One input. For a sequence or a map, `dtype` and `shape` describe the values in it."""

    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None
    kind: str = "tensor"
    usage: Usage = field(default_factory=Usage)
    has_text_keys: bool = True

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    def dim_name(self, axis: int) -> str:
        """The name of a free dim. One that the model leaves unnamed is called INPUT[AXIS]."""
        return dim_label(self.name, axis, (self.shape or ())[axis])

    @property
    def category(self) -> str:
        """One of "text", "bool", "int" and "float"."""
        if self.dtype.kind in "OUS":
            return "text"
        if self.dtype.kind == "b":
            return "bool"
        return "int" if "int" in self.dtype.name else "float"

    @property
    def dtype_name(self) -> str:
        return "string" if self.category == "text" else self.dtype.name

    @property
    def limits(self) -> Any:
        """The dtype's `iinfo` or `finfo`."""
        describe: Any = ml_dtypes.iinfo if self.category == "int" else ml_dtypes.finfo
        return describe(self.dtype)


def mentions(name: str, pattern: str) -> bool:
    """Whether whole words of `name` match `pattern`, in which a space stands between words."""
    return re.search(rf"\b(?:{pattern})\b", " ".join(words(name))) is not None


def words(name: str) -> list[str]:
    """The words of a name in any style: "serving_default_inputIds:0" holds "input" and "ids"."""
    return [word.lower() for word in _WORD.findall(name)]


def read_port(name: str, spec: TensorSpec, graph: Graph | None) -> Port:
    shape = () if spec.kind == "map" else spec.shape
    if spec.kind != "map" and not shape and graph and name in graph.inputs:
        # The runtime has no shape for a sequence's items, and gives unknown rank as rank 0.
        shape = next(map(declared_dims, tensor_types(graph.inputs[name])), None)
    if shape is not None:
        shape = tuple(_dim(dim) for dim in shape)
    rank = None if shape is None else len(shape)
    usage = Usage(find_layout(graph, name, rank), trace_contents(graph, name)) if graph else Usage()
    # An input that the graph expands may be smaller than other inputs with the same dim names.
    if shape and usage.layout.is_broadcast:
        shape = tuple(dim if isinstance(dim, int) else None for dim in shape)
    has_text_keys = spec.key_dtype is None or spec.key_dtype.kind == "O"
    return Port(name, spec.dtype, shape, spec.kind, usage, has_text_keys)


def follow_ports(graph: Graph, ports: Iterable[Port], operators: Operators) -> None:
    """Complete the ports' layouts, with one inference for all of them."""
    tensors = [p for p in ports if p.kind == "tensor" and not p.usage.layout.is_broadcast]
    layouts = {port.name: port.usage.layout for port in tensors}
    follow_axes(graph, layouts, {port.name: port.shape or () for port in tensors}, operators)


def input_specs(graph: Graph) -> dict[str, TensorSpec]:
    """The declared types of a graph's inputs. Raises ModelError for an unusable type."""
    return {name: _usable_spec(f"Input {name!r}", each) for name, each in graph.inputs.items()}


def declared_specs(source: ModelSource) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    """A model's inputs and outputs as its file declares them. Raises ModelError."""
    model = read_structure(source)
    if not all(value.type.WhichOneof("value") for value in model.graph.output):
        model = infer_shapes(model)  # an output may leave its type to be inferred
    inputs, outputs = input_specs(Graph(model)), model.graph.output
    return inputs, {v.name: _usable_spec(f"Output {v.name!r}", v.type) for v in outputs}


def tensor_specs(values: Iterable[ValueInfoProto]) -> dict[str, TensorSpec]:
    """The declared types of those values that are tensors."""
    return {
        value.name: TensorSpec(declared_dims(value.type.tensor_type), edge.dtype)
        for value in values
        if (edge := declared_edge(value.type)).kind == "tensor" and edge.dtype is not None
    }


def _usable_spec(what: str, declared: TypeProto) -> TensorSpec:
    outer, dims = declared_edge(declared), declared_dims(declared.tensor_type)
    edge, optional = outer.inner or outer, outer.inner is not None
    if edge.kind is None or edge.kind == "optional" or edge.dtype is None:
        raise ModelError(f"{what} has no type that ortkit can pass. Export it again.")
    return TensorSpec(dims, edge.dtype, kind=edge.kind, optional=optional, key_dtype=edge.key_dtype)


def _dim(dim: int | str | None) -> int | str | None:
    if isinstance(dim, str):
        return int(dim) if dim.isdecimal() else without_placeholder(dim)
    return dim if dim is not None and dim >= 0 else None
