"""The shapes that shape inference gives a model's outputs, for each shape of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from ortkit._util.memo import Memo
from ortkit.errors import ShapeError
from ortkit.lazy_model import NO_MODEL, Model
from ortkit.memory.spec import Shape
from ortkit.session.feeds import ShapesKey
from ortkit.session.signature import Signature

if TYPE_CHECKING:
    from ortkit.shapes.formula import Dim

_Query: TypeAlias = tuple[tuple[str, tuple[int | str, ...]], ...]

_MOST_INFERENCES = 8


class InferredShapes:
    """Predicts output shapes. Formulas are inferred once, and evaluated for each input shape.

    Outputs that have no formula are inferred from the concrete sizes, a limited number of times.
    """

    def __init__(self, model: Model, signature: Signature) -> None:
        self._model, self._signature = model, signature
        self._results: dict[_Query, dict[str, tuple[Dim, ...]]] = {}
        self._unknowable: set[str] = set()
        self._predictions: Memo[ShapesKey, dict[str, Shape]] = Memo()

    def predict(self, inputs: ShapesKey) -> Mapping[str, Shape]:
        """The outputs whose shapes follow from these. It never raises."""
        shapes = self._predictions.get(inputs)
        if shapes is None:
            shapes = self._evaluate(inputs, self._as_symbols(inputs))
            if self._signature.outputs.keys() - shapes.keys() - self._unknowable:
                shapes |= self._evaluate(inputs, inputs)
            self._predictions[inputs] = shapes
        return shapes

    def _as_symbols(self, inputs: ShapesKey) -> _Query:
        def symbols(name: str, rank: int) -> tuple[int | str, ...]:
            dims = self._signature.feedable[name].shape or (None,) * rank
            return tuple(f"{name}[{i}]" if dim is None else dim for i, dim in enumerate(dims))

        return tuple((name, symbols(name, len(shape))) for name, shape in sorted(inputs))

    def _evaluate(self, inputs: ShapesKey, query: _Query) -> dict[str, Shape]:
        actual = dict(inputs)
        sizes = {
            dim: size
            for name, dims in query
            for dim, size in zip(dims, actual[name], strict=False)
            if isinstance(dim, str)
        }
        shapes = {}
        for name, dims in self._dims_for(query).items():
            with suppress(ShapeError):  # a formula can divide by zero
                shapes[name] = tuple(d if isinstance(d, int) else d.evaluate(sizes) for d in dims)
        return shapes

    def _dims_for(self, query: _Query) -> dict[str, tuple[Dim, ...]]:
        if query not in self._results and len(self._results) < _MOST_INFERENCES:
            try:
                self._results[query] = self._infer(query)
            except (Exception, SystemExit):  # these are hints, and the run goes on without them
                self._model = NO_MODEL
        return self._results.get(query, {})

    def _infer(self, query: _Query) -> dict[str, tuple[Dim, ...]]:
        if (graph := self._model.graph) is None:
            return {}
        from ortkit.shapes.graph import infer  # imports onnx

        shapes = infer(graph.model, self._model.operators(), inputs=dict(query))
        self._unknowable |= shapes.value_dependent.intersection(shapes.outputs)
        found = {name: shapes[name].shape for name in shapes.outputs}
        known = {
            name: tuple(dim for dim in dims if dim is not None)
            for name, dims in found.items()
            if dims is not None and all(dim is not None for dim in dims)
        }
        if all(isinstance(dim, int) for _, dims in query for dim in dims):
            self._unknowable |= found.keys() - known.keys()  # other sizes would not help
        return known
