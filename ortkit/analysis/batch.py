"""The axes along which a pool can stack requests.

Each input's batch axis is the one that `InputSignature` finds. Stacking also needs those axes to be
of one size, which this module judges. An input with no batch axis offers its leading dim instead.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ortkit.analysis.dims import Basis, Dim, Kind
from ortkit.analysis.model import ModelAnalysis
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.memory.spec import TensorSpec
from ortkit.model.names import meaningful_name

# PyTorch's dynamo may give one dim several such names, but never gives two dims one.
_DYNAMO_NAME = re.compile(r"s\d+")


@dataclass(frozen=True)
class BatchAxes:
    name: str | None
    """The name of the batch dim, if it has a meaningful one."""
    axes: dict[str, int] = field(default_factory=dict)
    """The inputs that have the batch dim, each with its axis."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The inputs that have, or may have, the batch dim under another name, each with that name."""


@dataclass(frozen=True)
class _Offer:
    """The axis of one input that is the likeliest to hold its rows."""

    input: Input
    axis: int
    dim: Dim
    name: str

    @property
    def is_known_batch(self) -> bool:
        return self.dim.kind is Kind.BATCH and self.dim.basis >= Basis.STATED

    @property
    def is_stated_batch(self) -> bool:
        return self.dim.kind is Kind.BATCH and self.dim.basis is Basis.STATED


def find_batch_axes(
    analysis: ModelAnalysis, outputs: Mapping[str, TensorSpec], padded: Collection[str]
) -> BatchAxes:
    """Choose the batch dim from among the dims that are not in `padded`."""
    inputs = analysis.signature.inputs
    shapes = {each.name: analysis.specs[each.name].shape or () for each in inputs}
    offers = [offer for each in inputs if (offer := _offer(each, shapes[each.name], padded))]
    offers = [offer for offer in offers if not _has_other_use(offer.input, offer.axis)] or offers
    leads_output = {spec.shape[0] for spec in outputs.values() if spec.shape}
    main = max(
        (offer for offer in offers if offer.name),
        key=lambda offer: (offer.is_stated_batch, offer.is_known_batch, offer.name in leads_output),
        default=None,
    )
    found = BatchAxes(main.name if main else None)
    for each in inputs:
        shape = shapes[each.name]
        free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
        # Where no dim is named, an input's only free axis is its batch, as in a recurrent state.
        is_only_choice = len(free) == 1 and not main and not meaningful_name(shape[free[0]])
        if main and main.name in shape:
            found.axes[each.name] = shape.index(main.name)
        elif offers and is_only_choice and not _has_other_use(each, free[0]):
            found.axes[each.name] = free[0]
    inner_dims = {dim for shape in shapes.values() for dim in shape[1:]}
    for offer in (offer for offer in offers if offer.input.name not in found.axes):
        may_be_rows = offer.axis == 0 and offer.name not in inner_dims
        is_dynamo = main and all(_DYNAMO_NAME.fullmatch(each.name) for each in (main, offer))
        is_state = offer.is_known_batch and offer.input.role is Role.STATE
        is_batch = offer.is_stated_batch or is_state or (is_dynamo and may_be_rows)
        if is_batch or not offer.name:
            found.axes[offer.input.name] = offer.axis
        if offer.name and (is_batch or may_be_rows):
            found.renamed[offer.input.name] = offer.name
    return found


def _offer(
    each: Input, shape: tuple[int | str | None, ...], padded: Collection[str]
) -> _Offer | None:
    unpadded = [axis for axis, dim in enumerate(shape) if dim not in padded]
    axis = each.batch_axis if each.batch_axis in unpadded else next(iter(unpadded), None)
    if axis is None or not isinstance(dim := each.axes[axis], Dim):
        return None
    return _Offer(each, axis, dim, meaningful_name(shape[axis]))


def _has_other_use(each: Input, axis: int) -> bool:
    """Whether the graph shows that an axis is not the batch."""
    dim = each.axes[axis]
    is_other = isinstance(dim, Dim) and dim.kind is not Kind.BATCH and dim.basis is Basis.GRAPH
    return is_other or axis in each.port.usage.layout.time_axes
