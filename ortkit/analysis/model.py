"""One model's graph, inferred shapes and inputs, each worked out once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from onnx import TensorProto

from ortkit.analysis.equal_dims import named_shapes
from ortkit.analysis.limits import position_limits
from ortkit.analysis.ports import Port, follow_ports, input_specs, read_port
from ortkit.analysis.signature import InputSignature
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph
from ortkit.model.source import ModelSource
from ortkit.shapes import Edge, Formula, Operators
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.value import Value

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
        self._ports = [read_port(name, spec, self.graph) for name, spec in self.specs.items()]

    @cached_property
    def ports(self) -> list[Port]:
        """Each input, with how the graph uses it."""
        if self.graph:
            follow_ports(self.graph, self._ports, self.model.operators())
        return self._ports

    @cached_property
    def max_length(self) -> int | None:
        """The longest sequence that the model has positions for."""
        limits = position_limits(self.graph) if self.graph else ()
        return min((limit for _, limit in limits), default=None)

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
        specs = {p.name: replace(self.specs[p.name], shape=p.shape or None) for p in self._ports}
        if self.graph is None:
            return {}, {}
        return infer_if_possible(self.graph.model, self.model.operators(), named_shapes(specs))

    def rank(self, value: str) -> int:
        """The rank of a value, or 0 if it is not known."""
        return len(self.shapes.get(value, Edge()).shape or ())

    def corrected_output(self, name: str, spec: TensorSpec) -> TensorSpec:
        """An output's declared type, with the dims that inference contradicts replaced."""
        inferred = self.shapes.get(name, Edge()).shape
        if spec.shape is None or inferred is None:
            return spec
        declared = spec.shape if len(spec.shape) == len(inferred) else (None,) * len(inferred)
        names = {dim for port in self._ports for dim in port.shape or ()}
        dims = (
            str(new) if isinstance(new, Formula) and (isinstance(old, int) or new in names) else old
            for old, new in zip(declared, inferred, strict=True)
        )
        return replace(spec, shape=tuple(dims))
