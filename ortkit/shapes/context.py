"""What a shape function sees: the Python form of WinML's IMLOperatorShapeInferenceContext."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from numpy.typing import DTypeLike

from ortkit._util.text import suggest
from ortkit.errors import ShapeError, TensorError
from ortkit.memory.dtypes import Array, DType, element_of
from ortkit.shapes.formula import Dim, Formula, UndecidedError, as_dim, bounds, unknown
from ortkit.shapes.guarded import guard
from ortkit.shapes.results import Edge

_REQUIRED: Any = object()


class MisuseError(ShapeError):
    """A shape function broke a rule of its context. The message already names the node."""


@dataclass
class Exchange:
    """The questions and answers of one call to a shape function. An omitted input is None."""

    label: str
    attributes: Mapping[str, Any]
    inputs: Sequence[Edge | None]
    constants: Sequence[Array | None]
    output_names: Sequence[str]
    shapes: dict[int, tuple[Dim | None, ...] | None] = field(default_factory=dict)
    dtypes: dict[int, DType] = field(default_factory=dict)
    is_open: bool = True


class ShapeContext:
    """One node's inputs and attributes, and the place to put its output shapes.

    A dim is an int or a Formula, and arithmetic works on both. A question that has no answer yet,
    such as whether a symbolic dim is 1, ends the function and leaves the outputs unknown.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    @property
    def input_count(self) -> int:
        """How many inputs the node lists, omitted ones included."""
        return len(self._open("input_count").inputs)

    @property
    def output_count(self) -> int:
        """How many outputs the node lists, omitted ones included."""
        return len(self._open("output_count").output_names)

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The node's attributes, over the operator's defaults."""
        return self._open("attributes").attributes

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """One of `attributes`. If it is missing, `default`, or without that an error."""
        attributes = self._open(f"attribute({name!r})").attributes
        if name in attributes:
            return attributes[name]
        if default is _REQUIRED:
            raise self._misuse(f"it has no attribute {name!r}. {suggest(name, attributes)}")
        return default

    def is_input_valid(self, index: int) -> bool:
        """False for an omitted input or a bad index."""
        inputs = self._open(f"is_input_valid({index!r})").inputs
        return _is_index(index, inputs) and inputs[index] is not None

    def is_output_valid(self, index: int) -> bool:
        """False for an omitted output or a bad index."""
        names = self._open(f"is_output_valid({index!r})").output_names
        return _is_index(index, names) and bool(names[index])

    def input_edge(self, index: int) -> Edge:
        """What kind of value an input is, and its dtype."""
        edge = self._input("input_edge", index)
        if edge.dtype is None:
            raise UndecidedError(f"the type of input {index} is not known")
        return edge if edge.shape is None else replace(edge, shape=_guarded(edge.shape))

    def input_rank(self, index: int) -> int:
        """How many dims a tensor input has."""
        return len(self._shape("input_rank", index))

    def input_shape(self, index: int) -> tuple[Dim, ...]:
        """A tensor input's dims: numbers in a run, and perhaps formulas before one."""
        return self._shape("input_shape", index)

    def constant_input(self, index: int) -> Array | None:
        """An input's contents, read-only, or None if they are not known before the run."""
        self._check_index("constant_input", index, "input")
        if (array := self._exchange.constants[index]) is None:
            return None
        view = array.view()
        view.flags.writeable = False
        return view

    def set_output_shape(self, index: int, shape: Iterable[Dim | None] | None) -> None:
        """None stands for an unknown dim, or for a shape of unknown rank."""
        self._check_index("set_output_shape", index, "output")
        if isinstance(shape, str | bytes) or not isinstance(shape, Iterable | None):
            raise self._misuse(f"the shape of output {index} is a sequence of dims, not {shape!r}.")
        dims = None if shape is None else tuple(self._checked_dim(index, dim) for dim in shape)
        self._exchange.shapes[index] = dims

    def set_output_type(self, index: int, dtype: DTypeLike) -> None:
        """Without this call an output has the dtype that the model declares, or else input 0's."""
        self._check_index("set_output_type", index, "output")
        try:
            self._exchange.dtypes[index] = element_of(dtype).dtype
        except TensorError as error:
            raise self._misuse(f"output {index} cannot have that type. {error}") from None

    def _shape(self, method: str, index: int) -> tuple[Dim, ...]:
        edge = self._input(method, index)
        if edge.kind not in ("tensor", None):
            raise self._misuse(
                f"input {index} is of the kind {edge.kind!r}, and only a tensor has a shape. "
                f"Check input_edge({index}).kind first."
            )
        if edge.shape is None:
            raise UndecidedError(f"the rank of input {index} is not known")
        return _guarded(edge.shape)

    def _input(self, method: str, index: int) -> Edge:
        self._check_index(method, index, "input")
        if (edge := self._exchange.inputs[index]) is None:
            raise self._misuse(f"input {index} is omitted. Check is_input_valid({index}) first.")
        return edge

    def _checked_dim(self, index: int, dim: object) -> Dim | None:
        if dim is None:
            return None
        if isinstance(dim, bool) or not isinstance(dim, Formula | numbers.Integral):
            raise self._misuse(
                f"output {index} was given the dim {dim!r}. "
                "A dim is a whole number, arithmetic on input dims, or None."
            )
        if bounds(size := as_dim(dim))[1] < 0:
            raise self._misuse(
                f"output {index} was given the negative dim {size}. For an unknown dim, give None."
            )
        return size

    def _check_index(self, method: str, index: int, side: str) -> None:
        exchange = self._open(f"{method}({index!r})")
        listed = exchange.inputs if side == "input" else exchange.output_names
        if not _is_index(index, listed):
            raise self._misuse(
                f"{method} was asked for {side} {index!r}, but {side}_count is {len(listed)}."
            )

    def _open(self, use: str) -> Exchange:
        if not self._exchange.is_open:
            raise self._misuse(
                f"{use} was used after the shape function returned. Do not keep the context."
            )
        return self._exchange

    def _misuse(self, problem: str) -> MisuseError:
        return MisuseError(f"{self._exchange.label}: {problem}")


def _is_index(index: object, items: Sequence[object]) -> TypeGuard[int]:
    return isinstance(index, numbers.Integral) and 0 <= int(index) < len(items)


def _guarded(shape: Iterable[Dim | None]) -> tuple[Dim, ...]:
    return tuple(guard(unknown() if dim is None else dim) for dim in shape)
