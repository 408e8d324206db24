"""What inference reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ortkit._util.text import format_shape, printable
from ortkit.memory.dtypes import DType
from ortkit.shapes.formula import Dim


@dataclass(frozen=True)
class Edge:
    """What is known of one value in a graph. Whatever is not known is None.

    Only a tensor has a shape. For the other kinds, `dtype` is that of their items, and
    `key_dtype` is set for maps and for sequences of maps. Strings have dtype `object`.
    """

    shape: tuple[Dim | None, ...] | None = None
    """A tensor's dims, or None if its rank is unknown."""
    dtype: DType | None = None
    """The dtype of a tensor, or of a container's items."""
    _: KW_ONLY
    kind: Literal["tensor", "sequence", "map", "optional"] | None = "tensor"
    """What sort of value it is."""
    key_dtype: DType | None = None
    """The dtype of a map's keys."""
    inner: Edge | None = None
    """What an optional holds when it is not empty."""

    def __str__(self) -> str:
        if self.inner is not None:
            return f"optional {self.inner}"
        text = dtype_text(self.dtype)
        if self.key_dtype is not None:
            text = f"map from {dtype_text(self.key_dtype)} to {text}"
        if self.kind == "sequence":
            text = f"sequence of {text}"
        elif self.shape is not None:
            text += " " + format_shape(None if dim is None else str(dim) for dim in self.shape)
        elif self.kind == "tensor":
            text += " of unknown rank"
        return text


@dataclass(frozen=True)
class Stop:
    """A node whose output shapes could not be fully inferred."""

    node: str
    """The node's name, or else that of its first output."""
    op_type: str
    """The node's operator."""
    reason: str
    """Why its shapes are not known."""

    def __str__(self) -> str:
        return printable(f"{self.op_type} node {self.node!r}: {self.reason}")


class Rejection(Stop):
    """A stop at a node whose inputs onnx finds invalid, and not merely unknown."""


@dataclass(frozen=True, eq=False, repr=False)
class Shapes(Mapping[str, Edge]):
    """The shape and dtype of each value of a model, by name, in every valid run.

    Example:
        >>> print(ortkit.Engine().infer_shapes("model.onnx")["y"])
        float32 [n, 4]
    """

    _edges: Mapping[str, Edge]
    inputs: tuple[str, ...]
    """The names of the model's inputs."""
    outputs: tuple[str, ...]
    """The names of the model's outputs."""
    stops: tuple[Stop, ...]
    """The nodes at which inference stopped, in graph order, without those downstream of them."""
    value_dependent: frozenset[str]
    """The values whose shapes depend on the inputs' contents, or on random numbers."""
    fed: frozenset[str] = frozenset()
    """The values whose own contents depend on those. The rest follow from weights and sizes."""

    def __getitem__(self, name: str) -> Edge:
        return self._edges[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._edges)

    def __len__(self) -> int:
        return len(self._edges)

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name!r}: {self[name]}" for name in self.outputs)
        return f"<Shapes of {len(self)} values; {outputs}>"


def dtype_text(dtype: DType | None) -> str:
    return "unknown type" if dtype is None else "string" if dtype.kind == "O" else dtype.name
