"""Which positions of the inputs are only padding, and where those lie in an output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.samples.plan import Plan


@dataclass(frozen=True)
class Padding:
    real: NDArray[np.bool_]
    """Rows by positions, false where there is padding."""
    dim: int | str | None
    """The dim of the positions, as the model declares it."""

    def axes_in(self, shape: Shape, declared: Sequence[int | str | None] | None) -> list[int]:
        """The axes of an output that run along these positions."""
        rows, positions = self.real.shape
        if not shape or shape[0] != rows:
            return []
        dims = declared if declared and len(declared) == len(shape) else [None] * len(shape)
        alike = [axis for axis in range(1, len(shape)) if shape[axis] == positions]
        if isinstance(self.dim, str) and (named := [a for a in alike if dims[a] == self.dim]):
            return named
        # A fixed dim is as long as a free one only by chance, as 384 features are for 384 tokens.
        possible = [a for a in alike if dims[a] == self.dim or not isinstance(dims[a], int)]
        return possible[:1]


def find_padding(plan: Plan) -> Iterator[Padding]:
    for each in plan.signature.inputs:
        if each.port.kind == "tensor" and each.role in (Role.MASK, Role.PADDING, Role.LENGTH):
            find = _from_lengths if each.role is Role.LENGTH else _from_mask
            for padding in find(plan, each, plan.feed(each)):
                if padding.real.any() and not padding.real.all():
                    yield padding


def _from_mask(plan: Plan, each: Input, mask: NDArray[Any]) -> Iterator[Padding]:
    if mask.ndim != 2:
        return
    is_additive = each.port.category == "float" and bool((mask < 0).any())
    real = mask == 0 if each.role is Role.PADDING or is_additive else mask != 0
    yield Padding(real, _declared(each, 1))
    # A decoder's mask covers its past too, and its outputs only the new tokens at the end.
    if plan.past and (subject := plan.signature.subject(each)):
        yield Padding(real[:, plan.past :], _declared(subject, _position_axis(subject)))


def _from_lengths(plan: Plan, each: Input, lengths: NDArray[Any]) -> Iterator[Padding]:
    if lengths.ndim == 1 and (subject := plan.signature.subject(each)):
        axis = _position_axis(subject)
        real = np.arange(plan.shape(subject)[axis]) < lengths[:, None]
        yield Padding(real, _declared(subject, axis))


def _position_axis(subject: Input) -> int:
    return subject.axes.index(subject.extents[-1])


def _declared(each: Input, axis: int) -> int | str | None:
    return each.port.shape[axis] if each.port.shape else None


def real_values(a: Any, b: Any, spec: TensorSpec, padding: Sequence[Padding]) -> Any:
    """True where the output is not at a padded position, or None if none of it is."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        return None
    real = np.ones(a.shape, bool)
    found = [(each, axis) for each in padding for axis in each.axes_in(a.shape, spec.shape)]
    # A mask that matches an axis by its dim's name overrules those that match only by length.
    dims = dict(enumerate(spec.shape or ()))
    named = [(each, axis) for each, axis in found if each.dim and dims.get(axis) == each.dim]
    for each, axis in named or found:
        real &= np.expand_dims(each.real, [other for other in range(1, a.ndim) if other != axis])
    return None if real.all() else real
