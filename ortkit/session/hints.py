"""Guesses at output shapes, so that outputs can be written straight into reused buffers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from ortkit._util.memo import Memo
from ortkit.errors import ShapeError
from ortkit.lazy_model import NO_MODEL, Model
from ortkit.memory.spec import Shape
from ortkit.session.signature import Signature

if TYPE_CHECKING:
    from ortkit.shapes.formula import Dim

_MOST_REMEMBERED = 256

ShapesKey: TypeAlias = tuple[tuple[str, Shape], ...]
_Query: TypeAlias = tuple[tuple[str, tuple[int | str, ...]], ...]

_MOST_INFERENCES = 8


class ShapeHints:
    """Shapes as seen before, declared or inferred. A wrong guess costs one more run, once."""

    def __init__(
        self, signature: Signature, names: Sequence[str], inferred: InferredShapes | None
    ) -> None:
        self._signature = signature
        self._names = names
        self._inferred = inferred
        self._misinferred: set[str] = set()
        self._last_inferred: tuple[ShapesKey, Mapping[str, Shape]] = ((), {})
        self._seen: dict[ShapesKey, dict[str, Shape]] = {}
        self._misdeclared: set[str] = set()
        # The runtime never writes a bound output that is also an input.
        self._unbindable = set(signature.passed_through)

    def can_bind(self, inputs: ShapesKey, name: str, shape: Shape) -> bool:
        """Whether it is worth handing the runtime a buffer of this shape for an output."""
        # The runtime lets either of these pass for the other, so a wrong guess would go unseen.
        if shape in ((), (1,)) and self._seen.get(inputs, {}).get(name) != shape:
            return False
        return name not in self._unbindable and self._signature.outputs[name].admits(shape)

    def predict(self, inputs: ShapesKey, sized: Collection[str] = ()) -> dict[str, Shape]:
        """The likely shapes of the outputs, other than those that the caller has `sized`."""
        known = {**self.declared(inputs), **self._seen.get(inputs, {})}
        names = [name for name in self._names if name not in sized]
        missing = set(names).difference(known, self._unbindable, self._misinferred)
        if missing and self._inferred is not None:
            inferred = self._inferred.predict(inputs)
            guesses = {name: inferred[name] for name in missing & inferred.keys()}
            self._last_inferred = inputs, guesses
            known |= guesses
        return {name: known[name] for name in names if name in known}

    def declared(self, inputs: ShapesKey) -> dict[str, Shape]:
        """The outputs whose every dim is fixed, or named after an input's."""
        sizes: dict[int | str | None, int] = {}
        for name, shape in inputs:
            dims = self._signature.feedable[name].shape or ()
            sizes.update(
                (d, size) for d, size in zip(dims, shape, strict=False) if isinstance(d, str)
            )
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in spec.shape)
            for name, spec in self._signature.outputs.items()
            if spec.shape is not None
            and name not in self._misdeclared
            and all(isinstance(dim, int) or dim in sizes for dim in spec.shape)
        }

    def learn(self, inputs: ShapesKey, actual: Mapping[str, Shape]) -> None:
        """Take note of the shapes that the runtime allocated."""
        declared, seen = self.declared(inputs), self._seen.pop(inputs, {})
        inferred = self._last_inferred[1] if self._last_inferred[0] == inputs else {}
        for name, shape in actual.items():
            if inferred.get(name, shape) != shape:
                self._misinferred.add(name)
            if declared.get(name, shape) != shape:
                self._misdeclared.add(name)
            if seen.get(name, shape) != shape:  # so it depends on values, or on chance
                self._unbindable.add(name)
        self._seen[inputs] = {**seen, **actual}
        if len(self._seen) > _MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]

    def give_up(self, names: Iterable[str]) -> None:
        self._unbindable.update(names)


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
