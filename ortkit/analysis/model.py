"""One model's graph, inferred shapes and inputs, each worked out once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from onnx import TensorProto

from ortkit import ops
from ortkit.analysis.equal_dims import named_shapes
from ortkit.analysis.ports import Port, input_specs, read_port
from ortkit.analysis.signature import InputSignature
from ortkit.analysis.usage import AxisUse, find_max_length
from ortkit.analysis.usage.axes import time_axis
from ortkit.errors import ShapeError
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph, operand
from ortkit.model.source import ModelSource
from ortkit.ops import Trait
from ortkit.shapes import Edge, Formula, Operators
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.value import Value

# Formulas are exact at 0 and 1, so one that equals a dim at every real size often has other
# text, such as "(n or m)". They are compared by their values at these sizes instead.
_PROBE_SIZES, _OTHER_SIZE = (96, 160), 64
_SHORT_FLOATS = {TensorProto.BFLOAT16: "bfloat16", TensorProto.FLOAT16: "float16"}


class Readable(Protocol):
    """What an analysis needs of `ortkit.lazy_model.Model`, which makes it."""

    @property
    def source(self) -> ModelSource: ...
    @property
    def graph(self) -> Graph | None: ...
    @property
    def operators(self) -> Callable[[], Operators]: ...


class ModelAnalysis:
    """What pools, sample inputs and `inspect` know about a model. Get one from `Model.analysis`."""

    def __init__(self, model: Readable, specs: Mapping[str, TensorSpec] | None = None) -> None:
        self.model, self.graph = model, model.graph
        """None for an .ort file, which is judged by `specs` alone."""
        self.specs = input_specs(self.graph) if specs is None and self.graph else specs or {}
        self.ports = [read_port(name, spec, self.graph) for name, spec in self.specs.items()]
        self._follow_into_recurrent_layers()

    @cached_property
    def max_length(self) -> int | None:
        """The longest sequence that the model has positions for."""
        return find_max_length(self.graph) if self.graph else None

    @cached_property
    def precision(self) -> str:
        """The shortest float in which the model has weights, whatever its outputs are cast to."""
        weights = self.graph.model.graph.initializer if self.graph else ()
        types = {each.data_type for each in weights if len(each.dims) > 1}
        return next((name for code, name in _SHORT_FLOATS.items() if code in types), "float32")

    @cached_property
    def signature(self) -> InputSignature:
        """The role of each input of known rank, and the meaning of each of its dims."""
        return InputSignature([p for p in self.ports if p.shape is not None], self.max_length)

    @property
    def shapes(self) -> Mapping[str, Edge]:
        """Every value's shape, as formulas of `Port.dim_name`. Empty if inference fails."""
        return self._inferred[0]

    @property
    def values(self) -> Mapping[str, Value]:
        """The same, with the contents of small constants and of computed shapes."""
        return self._inferred[1]

    @cached_property
    def _inferred(self) -> tuple[Mapping[str, Edge], Mapping[str, Value]]:
        specs = {p.name: replace(self.specs[p.name], shape=p.shape or None) for p in self.ports}
        if self.graph is None:
            return {}, {}
        return infer_if_possible(self.graph.model, self.model.operators(), named_shapes(specs))

    def rank(self, value: str) -> int:
        """The rank of a value, or 0 if it is not known."""
        return len(self.shapes.get(value, Edge()).shape or ())

    def axes_along(self, value: str, dims: Collection[str], *, exact: bool = True) -> set[int]:
        """The axes of `value` that are as long as the input dims `dims`, which are of one size.

        Without `exact`, the axes whose length depends on those dims in any way.
        """
        axes = set()
        for axis, dim in enumerate(self.shapes.get(value, Edge()).shape or ()):
            if isinstance(dim, Formula) and not dim.names.isdisjoint(dims):
                with suppress(ShapeError):  # a formula can divide by zero
                    sizes = tuple(
                        dim.evaluate({n: size if n in dims else _OTHER_SIZE for n in dim.names})
                        for size in _PROBE_SIZES
                    )
                    if sizes == _PROBE_SIZES or (not exact and sizes[0] != sizes[1]):
                        axes.add(axis)
        return axes

    def corrected_output(self, name: str, spec: TensorSpec) -> TensorSpec:
        """An output's declared type, with the dims that inference contradicts replaced."""
        inferred = self.shapes.get(name, Edge()).shape
        if spec.shape is None or inferred is None:
            return spec
        declared = spec.shape if len(spec.shape) == len(inferred) else (None,) * len(inferred)
        names = self._declared_dims
        dims = (
            str(new) if isinstance(new, Formula) and (isinstance(old, int) or new in names) else old
            for old, new in zip(declared, inferred, strict=True)
        )
        return replace(spec, shape=tuple(dims))

    @cached_property
    def _declared_dims(self) -> set[object]:
        return {dim for port in self.ports for dim in port.shape or ()}

    def _follow_into_recurrent_layers(self) -> None:
        """Find the input axes that become a recurrent layer's time and batch, at any depth."""
        for node in self.graph.nodes if self.graph else ():
            for port in self.ports if ops.has(node, Trait.RECURRENT) else ():
                data, time, layout = operand(node, 0), time_axis(node), port.usage.layout
                if steps := self._sources(port, data, time, exact=False):
                    layout.time_axes |= steps
                    for axis in self._sources(port, data, 1 - time, exact=True):
                        layout.uses.setdefault(axis, AxisUse.BATCH)

    def _sources(self, port: Port, value: str, axis: int, *, exact: bool) -> set[int]:
        """The axes of an input that set the length of one axis of `value`."""
        return {
            own
            for own in range(port.rank)
            if axis in self.axes_along(value, [port.dim_name(own)], exact=exact)
        }
