"""What a shape function sees: the Python form of WinML's IMLOperatorShapeInferenceContext."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeGuard

from numpy.typing import DTypeLike

from ortkit._util.text import suggest
from ortkit.errors import ShapeError, TensorError
from ortkit.memory.dtypes import Array, DType, element_of
from ortkit.shapes.algebra import is_equal, is_less, maximum
from ortkit.shapes.formula import Dim, Formula, UndecidedError, as_dim, bounds, terms, unknown
from ortkit.shapes.results import Edge

_REQUIRED: Any = object()


class GuardedFormula(Formula):
    """A Formula that compares as the number it stands for, and refuses to guess.

    If `n == 1` were simply False, a shape function would take a branch that is wrong for some n.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula | numbers.Real):
            return super().__eq__(other)
        return self._decided(is_equal(as_dim(self), as_dim(other)), other)

    def __lt__(self, other: Dim) -> bool:
        return self._decided(is_less(as_dim(self), as_dim(other)), other)

    def __gt__(self, other: Dim) -> bool:
        return self._decided(is_less(as_dim(other), as_dim(self)), other)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> Dim:
        return guard(maximum(as_dim(self), -as_dim(self)))

    def __lshift__(self, bits: int) -> Dim:
        return self * (1 << operator.index(bits))

    def __rshift__(self, bits: int) -> Dim:
        return self // (1 << operator.index(bits))

    def _needs_number(self, *_: object) -> NoReturn:
        raise UndecidedError(f"{self} is symbolic, and a number is needed")

    # What works on an int must not be an error here, even where it has no formula.
    __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = __invert__ = _needs_number
    __rlshift__ = __rrshift__ = __rpow__ = __round__ = __trunc__ = bit_length = _needs_number

    def __hash__(self) -> int:
        raise UndecidedError(f"{self} is symbolic, so it cannot be looked up")

    def _apply(self, operation: Callable[[Dim, Dim], Dim], left: object, right: object) -> Dim:
        return guard(super()._apply(operation, left, right))

    def _decided(self, answer: bool | None, other: object) -> bool:
        if answer is None:
            raise UndecidedError(f"how {self} compares with {other} depends on the sizes")
        return answer


def guard(dim: Dim) -> Dim:
    return dim if isinstance(dim, int) else GuardedFormula(terms(dim))


class MisuseError(ShapeError):
    """A shape function broke a rule of its context. The message already names the node."""


@dataclass
class CallState:
    """The inputs and results of one call to a shape function. An omitted input is None."""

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

    A dim is an int or a Formula, and arithmetic works on both. Asking for what is not yet known,
    such as whether a symbolic dim is 1, ends the function and leaves the outputs unknown. Inputs
    and outputs are given by index. A bad index, an omitted input, or any use after the shape
    function has returned raises ShapeError.

    Example:
        >>> def repeat_shape(ctx):
        ...     *outer, last = ctx.input_shape(0)
        ...     ctx.set_output_shape(0, [*outer, last * ctx.attribute("times", 2)])
    """

    def __init__(self, state: CallState) -> None:
        self._state = state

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
        """The node's attributes, with the operator's defaults for those that it lacks."""
        return self._open("attributes").attributes

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """Get one of `attributes`.

        Args:
            name: The attribute's name.
            default: What to return if the node lacks it.

        Raises:
            ShapeError: It is missing, and no default was given.
        """
        attributes = self._open(f"attribute({name!r})").attributes
        if name in attributes:
            return attributes[name]
        if default is _REQUIRED:
            raise self._misuse(f"it has no attribute {name!r}. {suggest(name, attributes)}")
        return default

    def is_input_valid(self, index: int) -> bool:
        """Whether input `index` is present: False if it is omitted or out of range."""
        inputs = self._open(f"is_input_valid({index!r})").inputs
        return _is_index(index, inputs) and inputs[index] is not None

    def is_output_valid(self, index: int) -> bool:
        """Whether output `index` is present: False if it is omitted or out of range."""
        names = self._open(f"is_output_valid({index!r})").output_names
        return _is_index(index, names) and bool(names[index])

    def input_edge(self, index: int) -> Edge:
        """Get an input's kind, dtype and shape."""
        edge = self._input("input_edge", index)
        if edge.dtype is None:
            raise UndecidedError(f"the type of input {index} is not known")
        return edge if edge.shape is None else replace(edge, shape=_guarded(edge.shape))

    def input_rank(self, index: int) -> int:
        """Get a tensor input's number of dims. Raises ShapeError for a non-tensor."""
        return len(self._shape("input_rank", index))

    def input_shape(self, index: int) -> tuple[Dim, ...]:
        """Get a tensor input's dims: ints in a run, and ints or Formulas before one."""
        return self._shape("input_shape", index)

    def constant_input(self, index: int) -> Array | None:
        """Get an input's contents, read-only, or None if they are not known before the run."""
        self._check_index("constant_input", index, "input")
        if (array := self._state.constants[index]) is None:
            return None
        view = array.view()
        view.flags.writeable = False
        return view

    def set_output_shape(self, index: int, shape: Iterable[Dim | None] | None) -> None:
        """Set an output's shape.

        Args:
            index: The output's position.
            shape: Its dims, each an int, a Formula or None if unknown. None for an unknown rank.

        Raises:
            ShapeError: A dim is negative or is not a whole number.
        """
        self._check_index("set_output_shape", index, "output")
        if isinstance(shape, str | bytes) or not isinstance(shape, Iterable | None):
            raise self._misuse(f"the shape of output {index} is a sequence of dims, not {shape!r}.")
        dims = None if shape is None else tuple(self._checked_dim(index, dim) for dim in shape)
        self._state.shapes[index] = dims

    def set_output_type(self, index: int, dtype: DTypeLike) -> None:
        """Set an output's dtype. By default it is the one the model declares, or else input 0's.

        Raises:
            ShapeError: ONNX has no such type.
        """
        self._check_index("set_output_type", index, "output")
        try:
            self._state.dtypes[index] = element_of(dtype).dtype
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
        if (edge := self._state.inputs[index]) is None:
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
        state = self._open(f"{method}({index!r})")
        listed = state.inputs if side == "input" else state.output_names
        if not _is_index(index, listed):
            raise self._misuse(
                f"{method} was asked for {side} {index!r}, but {side}_count is {len(listed)}."
            )

    def _open(self, use: str) -> CallState:
        if not self._state.is_open:
            raise self._misuse(
                f"{use} was used after the shape function returned. Do not keep the context."
            )
        return self._state

    def _misuse(self, problem: str) -> MisuseError:
        return MisuseError(f"{self._state.label}: {problem}")


def _is_index(index: object, items: Sequence[object]) -> TypeGuard[int]:
    return isinstance(index, numbers.Integral) and 0 <= int(index) < len(items)


def _guarded(shape: Iterable[Dim | None]) -> tuple[Dim, ...]:
    return tuple(guard(unknown() if dim is None else dim) for dim in shape)
