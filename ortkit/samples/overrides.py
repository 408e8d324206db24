"""What the user asked for, checked against the model: sizes to keep and values to use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from ortkit._util.text import format_shape, printable
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.defaults import fed_defaults
from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.ports import Port
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input, InputSignature
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec, shapes_conflict
from ortkit.samples.convert import convert, to_array
from ortkit.samples.flags import (
    InputFlags,
    parse_shape,
    parse_size,
    parse_values,
    split_assignments,
)


@dataclass(frozen=True)
class Overrides:
    seed: int
    dims: Sequence[str]  # as typed: which dims exist is not settled until every rank is
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)  # whole values
    fills: dict[str, NDArray[Any]] = field(default_factory=dict)  # one value for every element
    sources: dict[str, str] = field(default_factory=dict)
    from_file: frozenset[str] = frozenset()

    def shape(self, port: Port) -> tuple[int, ...] | None:
        if port.name in self.shapes:
            return self.shapes[port.name]
        if port.name in self.given and port.kind == "tensor":
            return tuple(self.given[port.name].shape)
        return None


def read_overrides(
    flags: InputFlags, analysis: ModelAnalysis, defaults: Mapping[str, TensorSpec]
) -> tuple[list[Port], Overrides]:
    """The inputs to feed, and what the flags say of them.

    An input in `defaults` is fed only if a flag names it, or a dim that no required input has.
    """
    if flags.seed < 0:
        raise InputError(f"--seed must be 0 or more, not {flags.seed}.")
    by_name = {port.name: port for port in analysis.ports}
    shapes = split_assignments("--shape", flags.shapes, by_name, "INPUT=1x3x224x224", defaults)
    texts = split_assignments("--value", flags.values, by_name, "INPUT=0.6,1,0.8", defaults)
    stored = flags.stored or {}
    named = {*shapes, *texts, *stored}
    by_name |= {p.name: p for p in fed_defaults(analysis, defaults, named, flags.dims)}
    overrides = Overrides(
        flags.seed,
        flags.dims,
        {name: parse_shape(text, f"--shape {printable(name)}") for name, text in shapes.items()},
        from_file=frozenset(stored.keys() - texts.keys()),
    )
    for name in sorted(overrides.from_file):
        overrides.given[name] = convert(stored[name], by_name[name], f"--inputs, {name!r}")
        overrides.sources[name] = "from --inputs"
    for name, text in texts.items():
        port, where = by_name[name], f"--value {printable(name)}"
        value = parse_values(text, where, is_text=port.category == "text")
        if isinstance(value, list | dict):
            overrides.given[name] = convert(value, port, where)
        else:
            overrides.fills[name] = to_array(value, port, where)
        overrides.sources[name] = "from --value"
    return list(by_name.values()), overrides


def bind(overrides: Overrides, signature: InputSignature) -> tuple[Overrides, dict[str, int]]:
    """The overrides with their values shaped to the inputs, and the sizes that they fix."""
    pins = _Pins(signature)
    for name, text in split_assignments("--dim", overrides.dims, signature.dims, "NAME=N").items():
        where = f"--dim {printable(name)}"
        pins.add(signature.dims[name], parse_size(text, where), where)
    given = dict(overrides.given)
    for each in signature.inputs:
        if each.name in overrides.shapes:
            pins.add_shape(each, overrides.shapes[each.name], f"--shape {printable(each.name)}")
        if each.name in overrides.from_file and each.port.kind == "tensor":
            given[each.name] = _with_unit_dims(given[each.name], each)
            pins.add_shape(each, given[each.name].shape, f"--inputs, {each.name!r}")
    for each in signature.inputs:
        if each.name in given.keys() - overrides.from_file and each.port.kind == "tensor":
            given[each.name] = _fit_typed_values(given[each.name], each, pins)
    return replace(overrides, given=given), pins.sizes


class _Pins:
    """The sizes that the user settled, each with the flag that did."""

    def __init__(self, signature: InputSignature) -> None:
        # A decoder or a streaming model starts with nothing in its cache.
        self._may_be_empty = {
            dim.name
            for each in signature.inputs
            for dim in each.dims
            if dim.kind is Kind.PAST
            or (each.role in (Role.CACHE, Role.STATE) and dim.kind is not Kind.BATCH)
        }
        self.sizes: dict[str, int] = {}
        self._origins: dict[str, str] = {}

    def add(self, dim: Dim, size: int, where: str) -> None:
        if size == 0 and dim.name not in self._may_be_empty:
            raise InputError(f"{where}: a size must be 1 or more, not 0.")
        origin = self._origins.setdefault(dim.name, where)
        if self.sizes.setdefault(dim.name, size) != size:
            raise InputError(
                f"{where} makes {dim.name!r} {size}, but {origin} makes it "
                f"{self.sizes[dim.name]}. Make them agree."
            )

    def add_shape(
        self, each: Input, shape: tuple[int, ...], where: str, *, skip: int | None = None
    ) -> None:
        if shapes_conflict(each.axes, shape):
            raise InputError(
                f"{where}: the shape {format_shape(shape)} does not fit. "
                f"The model takes {format_shape(each.port.shape)}."
            )
        for index, (axis, size) in enumerate(zip(each.axes, shape, strict=True)):
            if isinstance(axis, Dim) and index != skip:
                self.add(axis, size, where)


def _with_unit_dims(array: NDArray[Any], each: Input) -> NDArray[Any]:
    """Allow one item without its batch dim, and a one-element list for a scalar."""
    if array.ndim + 1 == len(each.axes) and (each.batch_axis == 0 or each.axes[0] == 1):
        shape = (1, *array.shape)
        if not shapes_conflict(each.axes, shape):
            return array.reshape(shape)
    return array.reshape(()) if array.size == 1 and not each.axes else array


def _fit_typed_values(array: NDArray[Any], each: Input, pins: _Pins) -> NDArray[Any]:
    where = f"--value {printable(each.name)}"
    if array.ndim == 1 and len(each.axes) != 1:
        array = array.reshape(_shape_for(array.size, each, pins.sizes, where))
    batch = each.batch_axis
    is_one_row = batch is not None and array.shape[batch : batch + 1] == (1,)
    pins.add_shape(each, array.shape, where, skip=batch if is_one_row else None)
    return array


def _shape_for(count: int, each: Input, sizes: Mapping[str, int], where: str) -> list[int]:
    """The shape of a flat list of values: the whole input if it can be, or else one row."""
    known = [sizes.get(axis.name) if isinstance(axis, Dim) else axis for axis in each.axes]
    one_row = [1 if index == each.batch_axis else size for index, size in enumerate(known)]
    for shape in (known, one_row):
        settled = math.prod(size for size in shape if size is not None)
        is_exact = None not in shape and settled == count
        if is_exact or (shape.count(None) == 1 and settled and count % settled == 0):
            return [count // settled if size is None else size for size in shape]
    raise InputError(
        f"{where}: {count} values do not fill the shape {format_shape(each.port.shape)}. "
        "Give one value for every element, or one for all, or add --shape."
    )
