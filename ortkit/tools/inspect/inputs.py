"""A model's inputs and free dims, named as `ortkit bench` names them, with their valid ranges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ortkit._util.text import format_names, printable
from ortkit.analysis import ModelAnalysis
from ortkit.analysis.defaults import fed_defaults
from ortkit.analysis.dims import Basis, Dim, Kind
from ortkit.analysis.ports import Port, read_port
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import InputSignature
from ortkit.analysis.usage import ValueUse
from ortkit.errors import InputError
from ortkit.memory.spec import TensorSpec
from ortkit.samples.derived_dims import evaluate, find_derived_dims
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
    def __init__(
        self, analysis: ModelAnalysis, defaults: Mapping[str, TensorSpec], dim_flags: Sequence[str]
    ) -> None:
        self._defaults = defaults
        self._specs = {
            **analysis.specs,
            **{n: replace(s, optional=True) for n, s in defaults.items()},
        }
        fed = [*analysis.ports, *fed_defaults(analysis, defaults, (), dim_flags)]
        unfed = (read_port(name, spec, None) for name, spec in defaults.items())
        self._ports = list({port.name: port for port in (*analysis.ports, *unfed, *fed)}.values())
        ranked = [port for port in fed if port.shape is not None]
        operators = analysis.model.operators()
        self._signature = InputSignature(ranked, analysis.max_length, analysis.graph, operators)
        self.may_be_zero = tuple(dim.name for dim in self._signature.of_kind(Kind.PAST))
        self._ranked = {each.name: each for each in self._signature.inputs}
        texts = split_assignments("--dim", dim_flags, self._signature.dims, "NAME=N")
        self.sizes = {name: self._size(name, text) for name, text in texts.items()}

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Those of the tensors whose rank is known. A dim that was given no size has a name."""
        # Some exports call a mask's length "past + 1", however many new tokens there are.
        pasts = dict.fromkeys(self.may_be_zero, 1)
        named = (name for name in self._signature.dims if evaluate(name, pasts) is None)
        worked_out = {name: evaluate(name, self.sizes) for name in named}
        sizes = {name: size for name, size in worked_out.items() if size} | self.sizes
        return {
            name: tuple(dim if isinstance(dim, int) else sizes.get(dim, dim) for dim in shape)
            for name, shape in self._signature.shapes().items()
        }

    def facts(self) -> Iterator[InputFacts]:
        shapes = self.shapes()
        for port in self._ports:
            has_default = port.name in self._defaults
            shape = shapes.get(port.name, port.shape if has_default else None)
            spec = replace(self._specs[port.name], shape=shape)
            indices = port.usage.contents.indices
            yield InputFacts(
                name=port.name,
                type=str(spec),
                kind=spec.kind,
                dtype=port.dtype_name,
                shape=spec.shape,
                range=(indices[0], indices[-1]) if indices else None,
                demand=self._demand(port),
                optional=spec.optional,
                has_default=has_default,
            )

    def dims(self) -> list[DimFacts]:
        limits, dims = self._signature.limits, self._signature.dims
        of_weights = {
            d.name for e in self._ranked.values() if e.role is Role.WEIGHTS for d in e.dims
        }
        derived = find_derived_dims(self._signature, (), dims).items()
        fits = {name: (n,) for name, n in derived if isinstance(n, int) and name in of_weights}
        return [
            DimFacts(
                name=dim.name,
                meaning=_meaning(dim),
                size=self.sizes.get(dim.name),
                max=limits.get(dim.name),
                max_includes=self.may_be_zero if dim.name in limits else (),
                fits=fits.get(dim.name, dim.demanded),
            )
            for dim in dims.values()
        ]

    def _size(self, name: str, text: str) -> int:
        where = f"--dim {printable(name)}"
        size = parse_size(text, where)
        if size == 0 and self._signature.dims[name].kind is not Kind.PAST:
            raise InputError(f"{where}: a size must be 1 or more, not 0.")
        return size

    def _demand(self, port: Port) -> str | None:
        contents, each = port.usage.contents, self._ranked.get(port.name)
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
