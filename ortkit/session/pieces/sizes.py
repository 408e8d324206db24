"""The shapes that an SDK may be given, and those that it must return. It checks neither itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial

from ortkit._util.memo import Memo
from ortkit.analysis.equal_dims import EqualDims, named_shapes
from ortkit.analysis.lookups import SizedLookups
from ortkit.errors import RunError, ShapeError
from ortkit.lazy_model import Model
from ortkit.memory.spec import Shape
from ortkit.model import flow
from ortkit.model.graph import Graph
from ortkit.model.names import dim_label
from ortkit.session.feeds import ShapesKey
from ortkit.session.inferred_shapes import InferredShapes
from ortkit.session.signature import Signature
from ortkit.shapes import Edge, Formula, Operators, Shapes
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.results import Rejection


class Sizes:
    """Checks most calls with formulas, and infers from a call's own sizes only if they disagree."""

    def __init__(self, model: Model, graph: Graph, signature: Signature) -> None:
        self._graph, self._operators, self._inputs = graph, model.operators(), signature.inputs
        self._predicted = InferredShapes(model, signature)
        self._lookups = SizedLookups(graph, self._operators)
        self._infer = lru_cache(4)(partial(_infer, graph, self._operators))
        self._accepted: Memo[ShapesKey, Mapping[str, Shape]] = Memo()
        self._harmless: set[object] = set()

    def predict(self, inputs: ShapesKey) -> Mapping[str, Shape]:
        """The outputs' likely shapes. Raises RunError if the inputs do not fit each other."""
        if (outputs := self._accepted.get(inputs)) is None:
            self._check(inputs)
            outputs = self._accepted[inputs] = self._predicted.predict(inputs)
        return outputs

    def confirmed(self, name: str, inputs: ShapesKey) -> Edge:
        """What is certain of an output."""
        return self._infer(inputs).get(name, Edge())

    def _check(self, inputs: ShapesKey) -> None:
        """Some SDKs crash on sizes that do not broadcast, or read zeros beyond a short axis."""
        self._lookups.check(inputs)
        sizes = {dim_label(name, i): size for name, shape in inputs for i, size in enumerate(shape)}
        unequal = tuple(not _is_zero(gap, sizes) for gap in self._equations)
        # Unequal sizes may broadcast. They then do so in every call whose same axes have size 1.
        pattern = unequal, tuple(size == 1 for size in sizes.values())
        if any(unequal) and pattern not in self._harmless and (shapes := self._infer(inputs)):
            always_run = set(map(flow.node_name, self._graph.model.graph.node))
            for stop in shapes.stops:
                if isinstance(stop, Rejection) and stop.node in always_run:
                    raise RunError(f"The model cannot take inputs of these shapes. {stop}")
            self._harmless.add(pattern)

    @cached_property
    def _equations(self) -> list[Formula]:
        inputs = named_shapes(self._inputs, lambda name, axis, _: dim_label(name, axis))
        return EqualDims(self._graph, inputs, self._operators).equations


def _is_zero(formula: Formula, sizes: Mapping[str, int]) -> bool:
    with suppress(ShapeError):  # it has a size that only a run can know
        return formula.evaluate(sizes) == 0
    return True


def _infer(graph: Graph, operators: Operators, inputs: ShapesKey) -> Shapes:
    return infer_if_possible(graph.model, operators, dict(inputs))[0]
