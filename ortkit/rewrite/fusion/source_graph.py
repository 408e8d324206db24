"""The user's model, indexed for fusing. Only its top-level graph is ever rewritten."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortkit.model import flow
from ortkit.model.external import external_weights
from ortkit.model.graph import Graph
from ortkit.model.reading import read_whole
from ortkit.model.source import ModelSource
from ortkit.rewrite.editing import import_contrib_operators
from ortkit.shapes import Operators
from ortkit.shapes.formula import Dim
from ortkit.shapes.graph import infer

KnownDims: TypeAlias = tuple[Dim, ...]


class SourceGraph(Graph):
    def __init__(self, source: ModelSource) -> None:
        self.external = external_weights(source)
        super().__init__(read_whole(source, self.external.locations))
        graph = self.model.graph
        fed = {value.name for value in graph.input}
        self.weights = {each.name: each for each in graph.initializer if each.name not in fed}
        """The initializers that no feed can replace."""
        self._shapes = infer(source, Operators(), strict=False)

    def float_shape(self, value: str) -> KnownDims | None:
        """The shape that a float32 value has in every run, if all of it is known."""
        edge = self._shapes.get(value)
        if edge is None or edge.shape is None or edge.dtype != np.float32:
            return None
        known = tuple(dim for dim in edge.shape if dim is not None)
        return known if len(known) == len(edge.shape) else None

    def between(self, inputs: Collection[str], output: str) -> list[NodeProto] | None:
        """The nodes that compute `output`, if they need nothing but `inputs` and weights."""
        made_by = {name: node for name, node in self.made_by.items() if name not in inputs}
        nodes = flow.nodes_behind([output], made_by)
        needed = {name for node in nodes for name in flow.reads(node)}
        is_closed = needed <= {*inputs, *self.weights, *flow.producers(nodes)}
        return nodes if is_closed and needed.issuperset(inputs) else None

    def model_of(
        self,
        nodes: Iterable[NodeProto],
        inputs: Iterable[onnx.ValueInfoProto],
        outputs: Iterable[str],
        weights: Iterable[TensorProto],
    ) -> ModelProto:
        """A model under this one's opsets, with the fused operators' as well."""
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(list(nodes), "part", list(inputs), results, list(weights))
        model = ModelProto(
            ir_version=self.model.ir_version, opset_import=self.model.opset_import, graph=graph
        )
        import_contrib_operators(model)
        return model
