"""A model's inputs and free dims, named as `ortkit bench` names them, with their valid ranges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ortkit._util.text import format_names, printable
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.demands import ValueUse
from ortkit.analysis.dims import Basis, Dim, Kind
from ortkit.analysis.ports import Port
from ortkit.analysis.roles import Role
from ortkit.errors import InputError
from ortkit.samples.flags import parse_size, split_assignments
from ortkit.tools.inspect.contract import DimFacts, InputFacts

_DEMANDS = {
    ValueUse.MASK: "a mask of 0s and 1s",
    ValueUse.LAST_POSITION: "each row's last position",
    ValueUse.POSITION: "positions",
    ValueUse.SHAPE: "a shape",
    ValueUse.POSITIVE: "values above 0",
}


class Inputs:
    def __init__(self, analysis: ModelAnalysis, dim_flags: Sequence[str]) -> None:
        self._specs, self._ports, self._signature = (
            analysis.specs,
            analysis.ports,
            analysis.signature,
        )
        self._ranked = {each.name: each for each in self._signature.inputs}
        texts = split_assignments("--dim", dim_flags, self._signature.dims, "NAME=N")
        self.sizes = {name: self._size(name, text) for name, text in texts.items()}

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Those of the tensors whose rank is known. A dim that was given no size has a name."""
        return {
            name: tuple(
                axis if isinstance(axis, int) else self.sizes.get(axis.name, axis.name)
                for axis in each.axes
            )
            for name, each in self._ranked.items()
            if each.port.kind == "tensor"
        }

    def facts(self) -> Iterator[InputFacts]:
        shapes = self.shapes()
        for port in self._ports:
            spec = replace(self._specs[port.name], shape=shapes.get(port.name))
            indices = port.demands.contents.indices
            yield InputFacts(
                name=port.name,
                type=str(spec),
                kind=spec.kind,
                dtype=port.dtype_name,
                shape=spec.shape,
                range=(indices[0], indices[-1]) if indices else None,
                demand=self._demand(port),
            )

    def dims(self) -> list[DimFacts]:
        positioned = self._positioned_dim()
        return [
            DimFacts(
                name=dim.name,
                meaning=_meaning(dim),
                size=self.sizes.get(dim.name),
                max=self._signature.max_length if dim == positioned else None,
                fits=dim.demanded,
            )
            for dim in self._signature.dims.values()
        ]

    def _positioned_dim(self) -> Dim | None:
        """The dim that the table of positions bounds, unless that could be one of several."""
        lengths = set(self._signature.of_kind(Kind.TOKENS, Kind.FRAMES))
        if len(lengths) > 1:
            of_ids = (each.dims for each in self._signature.inputs if each.role is Role.IDS)
            lengths &= {dim for dims in of_ids for dim in dims}
        return lengths.pop() if len(lengths) == 1 else None

    def _size(self, name: str, text: str) -> int:
        where = f"--dim {printable(name)}"
        size = parse_size(text, where)
        if size == 0 and self._signature.dims[name].kind is not Kind.PAST:
            raise InputError(f"{where}: a size must be 1 or more, not 0.")
        return size

    def _demand(self, port: Port) -> str | None:
        contents, each = port.demands.contents, self._ranked.get(port.name)
        if contents.indices:
            return f"values from {contents.indices[0]} to {contents.indices[-1]}"
        if contents.keys:
            return f"one of {format_names(contents.keys)}"
        if each and each.role is Role.LENGTH and (subject := self._signature.subject(each)):
            return f"the length of each row of {subject.name}"
        if each and each.role in (Role.MASK, Role.PADDING):
            return _DEMANDS[ValueUse.MASK]
        return next((words for use, words in _DEMANDS.items() if use in contents.uses), None)


def _meaning(dim: Dim) -> str:
    is_guess = dim.basis is Basis.POSITION and dim.kind is not Kind.COUNT
    return f"probably {dim.kind.value}" if is_guess else dim.kind.value
