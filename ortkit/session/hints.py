"""Guesses at output shapes, so that outputs can be written straight into reused buffers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from ortkit.memory.spec import Shape
from ortkit.session.inferred import InferredShapes, ShapesKey
from ortkit.session.signature import Signature

_MOST_REMEMBERED = 256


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
