"""A model's inputs as it declares them, with what its graph demands of each."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import onnx

from ortkit.analysis.demands import Demands, find_demands
from ortkit.model.graph import Graph

if TYPE_CHECKING:
    from ortkit.memory.spec import TensorSpec
    from ortkit.session import Session

# Names that exporters give to every free dim alike, so sharing one does not mean sharing a size.
_PLACEHOLDERS = {"", "?", "-1", "*", "none", "null", "unk", "unknown", "dynamic", "dyn"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

DeclaredShape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Port:
    """One input. For a sequence or a map, `dtype` and `shape` describe the values in it."""

    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None
    kind: str = "tensor"
    demands: Demands = field(default_factory=Demands)
    has_text_keys: bool = True

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def category(self) -> str:
        """One of "text", "bool", "int" and "float"."""
        if self.dtype.kind in "OUS":
            return "text"
        if self.dtype.kind == "b":
            return "bool"
        return "int" if "int" in self.dtype.name else "float"

    @property
    def limits(self) -> Any:
        """The dtype's `iinfo` or `finfo`."""
        describe: Any = ml_dtypes.iinfo if self.category == "int" else ml_dtypes.finfo
        return describe(self.dtype)


def read_ports(session: Session, graph: Graph | None) -> list[Port]:
    return [read_port(name, spec, graph) for name, spec in session.inputs.items()]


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
        shape = _declared_shape(_element(graph.inputs[name]))
    if shape is not None:
        shape = tuple(_dim(dim) for dim in shape)
    rank = None if shape is None else len(shape)
    demands = find_demands(graph, name, rank) if graph else Demands()
    if shape and demands.layout.is_broadcast:  # so its dims need not match their namesakes
        shape = tuple(dim if isinstance(dim, int) else None for dim in shape)
    has_text_keys = spec.key_dtype is None or spec.key_dtype.kind == "O"
    return Port(name, spec.dtype, shape, spec.kind, demands, has_text_keys)


def _element(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    if declared.HasField("optional_type"):
        return _element(declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return _element(declared.sequence_type.elem_type)
    return declared.tensor_type


def _declared_shape(tensor: onnx.TypeProto.Tensor) -> DeclaredShape | None:
    if not tensor.HasField("shape"):
        return None
    dims = tensor.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in dims)


def _dim(dim: int | str | None) -> int | str | None:
    if isinstance(dim, str):
        if dim.isdecimal():
            return int(dim)
        return None if dim.strip().lower() in _PLACEHOLDERS else dim
    return dim if dim is not None and dim >= 0 else None
