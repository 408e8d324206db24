"""One complete choice of sizes and values, from which feeds can be made."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input, InputSignature
from ortkit.errors import ShapeError
from ortkit.samples.derived_dims import evaluate
from ortkit.samples.overrides import Overrides
from ortkit.samples.values import ValueSpec, generate
from ortkit.shapes import Formula

_SEQUENCE_ITEMS = 4
_MAP_KEYS = 8


@dataclass(frozen=True)
class Plan:
    """Dims that are missing from `sizes` are worked out from the others."""

    signature: InputSignature
    overrides: Overrides
    sizes: Mapping[str, int]
    reasons: Mapping[str, str] = field(default_factory=dict)  # for the sizes that were guessed
    variants: Mapping[Role, int] = field(default_factory=dict)  # which of a role's values to use
    derived: Mapping[str, int | Formula] = field(default_factory=dict)  # tied by the graph

    def __post_init__(self) -> None:
        sizes = dict(self.sizes)
        for name, formula in self.derived.items():
            with suppress(ShapeError):  # it cannot be worked out, so the size stays as it is
                sizes[name] = formula if isinstance(formula, int) else formula.evaluate(sizes)
            sizes[name] = max(sizes.get(name, 1), 0)
        object.__setattr__(self, "sizes", sizes)

    def is_guessed(self, dim: Dim) -> bool:
        """Whether neither the user nor the graph has settled a dim."""
        return dim.name in self.reasons and dim.name not in self.derived and not dim.demanded

    def size(self, axis: int | Dim) -> int:
        if isinstance(axis, int):
            return axis
        if axis.name in self.sizes:
            return self.sizes[axis.name]
        if axis.kind is Kind.TOTAL:
            return self.past + self.new_tokens(axis)
        return evaluate(axis.name, self.sizes) or 0

    def shape(self, each: Input) -> tuple[int, ...]:
        return tuple(self.size(axis) for axis in each.axes)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {each.name: self.shape(each) for each in self.signature.inputs}

    @property
    def past(self) -> int:
        """The number of tokens that a decoder has seen before this run."""
        return max(
            (self.sizes.get(d.name, 0) for d in self.signature.of_kind(Kind.PAST)), default=0
        )

    def resized(self, sizes: Mapping[str, int], reason: str | None = None) -> Self:
        reasons = dict.fromkeys(sizes, reason) if reason else {}
        return replace(self, sizes={**self.sizes, **sizes}, reasons={**self.reasons, **reasons})

    def feeds(self) -> dict[str, Any]:
        return {each.name: self.feed(each) for each in self.signature.inputs}

    def feed(self, each: Input) -> Any:
        if each.name in self.overrides.given:
            return self._given(each)
        spec = self._spec(each, self.shape(each))
        if each.port.kind == "sequence":
            return [self._values(each, spec) for _ in range(_SEQUENCE_ITEMS)]
        if each.port.kind == "map":
            return self._map(each, spec)
        return self._values(each, spec)

    def generated(self, each: Input, shape: tuple[int, ...]) -> NDArray[Any]:
        """The values that an input would have if the user had given none."""
        return generate(each.role, self._spec(each, shape))[0]

    def source(self, each: Input) -> str:
        """Why an input has the values that it has."""
        small = tuple(min(size, 4) for size in self.shape(each))  # only the description is used
        given = self.overrides.sources.get(each.name)
        return given or generate(each.role, self._spec(each, small))[1]

    def _values(self, each: Input, spec: ValueSpec) -> Any:
        if each.name in self.overrides.fills:
            return np.full(spec.shape, self.overrides.fills[each.name], each.port.dtype)
        return generate(each.role, spec)[0]

    def _map(self, each: Input, spec: ValueSpec) -> dict[Any, Any]:
        keys = each.port.usage.contents.keys or [
            str(key) if each.port.has_text_keys else key for key in range(_MAP_KEYS)
        ]
        return {key: self._values(each, spec).item() for key in keys}

    def _given(self, each: Input) -> Any:
        """The user's values, their rows repeated or cut to fill the batch."""
        value, axis = self.overrides.given[each.name], each.batch_axis
        if axis is None or value.shape[axis] == self.size(each.axes[axis]):
            return value
        return np.take(value, np.arange(self.size(each.axes[axis])) % value.shape[axis], axis)

    def _spec(self, each: Input, shape: tuple[int, ...]) -> ValueSpec:
        subject = self.signature.subject(each)
        return ValueSpec(
            port=each.port,
            shape=shape,
            # A stream for each input, so that giving one does not change the others.
            rng=np.random.default_rng([self.overrides.seed, self.signature.inputs.index(each)]),
            variant=self.variants.get(each.role, 0),
            past=self.past,
            subject=subject.name if subject else "",
            subject_shape=self.shape(subject) if subject else (),
            extents=tuple(self.size(axis) for axis in subject.extents) if subject else (),
        )

    def new_tokens(self, total: Dim) -> int:
        mask = next(each for each in self.signature.inputs if total in each.dims)
        subject = self.signature.subject(mask)
        return self.size(subject.extents[-1]) if subject else 1
