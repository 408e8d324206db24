"""The words for what was guessed, and for why nothing ran."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ortkit._util.text import format_shape, printable
from ortkit.analysis.dims import Basis, Dim, Kind
from ortkit.analysis.roles import COMPANIONS, Role
from ortkit.analysis.signature import Input
from ortkit.samples.plan import Plan

_MOST_LISTED = 3
_LONGEST_CAUSE = 240
_BASES = {
    Basis.GRAPH: "by its use in the graph",
    Basis.STATED: "by its name",
    Basis.NAME: "by its name",
    Basis.POSITION: "by its place in the shape",
}

Rejection = tuple[Plan, Exception]


def describe_shapes(plan: Plan) -> str:
    shapes = plan.shapes().items()
    return _listed(f"{printable(name)} {format_shape(shape)}" for name, shape in shapes)


def describe_sizes(plan: Plan) -> Iterator[str]:
    """A line for each size that the user did not set. Dims chosen alike share a line."""
    names = defaultdict(list)
    for dim in plan.signature.dims.values():
        if reason := _reason(plan, dim):
            names[plan.size(dim), reason].append(printable(dim.name))
    for (size, reason), alike in names.items():
        yield f"{_listed(alike)} = {size}: {printable(reason)}"


def describe_rejections(rejections: Sequence[Rejection], accepted: Plan) -> Iterator[str]:
    for plan, error in rejections[:_MOST_LISTED]:
        yield f"rejected {_difference(plan, accepted)}: {cause(error)}"
    if len(rejections) > _MOST_LISTED:
        yield f"rejected {len(rejections) - _MOST_LISTED} more guesses"


def describe_failure(rejections: Sequence[Rejection]) -> str:
    plan, error = rejections[0]
    if not plan.signature.inputs:
        return f"The model takes no inputs, and failed to run: {cause(error)}"
    others = f", and {len(rejections) - 1} other guesses" if len(rejections) > 1 else ""
    lines = [f"The model rejected {describe_shapes(plan)}{others}: {cause(error)}"]
    return "\n".join([*lines, *(list(broken_demands(plan)) or [_advice(plan, str(error))])])


def cause(error: Exception) -> str:
    """The part of a runtime error that says what was wrong, on one line."""
    text = " ".join(str(error).rpartition("Status Message: ")[2].split())
    # A long one starts with a source file and a C++ signature, and ends with the reason.
    return printable(text if len(text) <= _LONGEST_CAUSE else f"...{text[-_LONGEST_CAUSE:]}")


def _reason(plan: Plan, dim: Dim) -> str | None:
    if dim.name not in plan.sizes:
        return dim.kind.value if dim.kind is Kind.TOTAL else "worked out from its name"
    if dim.name not in plan.reasons:
        return None
    return f"{dim.kind.value}, {_BASES[dim.basis]}; {plan.reasons[dim.name]}"


def _difference(plan: Plan, accepted: Plan) -> str:
    changes = []
    for each, kept in zip(plan.signature.inputs, accepted.signature.inputs, strict=True):
        if plan.shape(each) != accepted.shape(kept):
            changes.append(f"{each.name} {format_shape(plan.shape(each))}")
        elif plan.source(each) != accepted.source(kept):
            changes.append(f"{each.name} as {plan.source(each)}")
    return printable(_listed(changes))


def broken_demands(plan: Plan) -> Iterator[str]:
    """Where what the user gave goes against what the graph demands."""
    pasts = plan.signature.of_kind(Kind.PAST)
    past = max((plan.size(dim) for dim in pasts if dim.name not in plan.reasons), default=0)
    for dim in plan.signature.dims.values():
        size, limit = plan.size(dim), plan.signature.limits.get(dim.name)
        if dim.name not in plan.sizes or dim.name in plan.reasons:
            continue
        if limit and size + past > limit:
            room = max(1, limit - past)
            yield f"It has positions for {limit} tokens. Try {_dim_flag(dim, room)}."
        elif dim.demanded and size not in dim.demanded:
            yield f"Its weights fit {_dim_flag(dim, dim.demanded[0])}."
    for each in plan.signature.inputs:
        indices = each.port.usage.contents.indices
        values = plan.overrides.given.get(each.name, plan.overrides.fills.get(each.name))
        if not indices or not isinstance(values, np.ndarray) or each.port.category == "text":
            continue
        if np.any((values >= indices.stop) | (values < indices.start)):
            yield f"Give {each.name!r} values from {indices.start} to {indices.stop - 1}."


def _advice(plan: Plan, message: str) -> str:
    """The flags to set, for the inputs that are the likeliest to be at fault."""
    inputs = sorted(
        plan.signature.inputs,
        key=lambda each: (
            f"'{each.name}'" not in message,
            each.name in plan.overrides.sources,
            each.role in COMPANIONS or each.role is Role.CACHE,
        ),
    )
    flags = [flag for each in inputs[:_MOST_LISTED] for flag in _flags_for(each)]
    return f"Set {', '.join(flags)}, or give real data with --inputs."


def _flags_for(each: Input) -> Iterator[str]:
    name = shlex.quote(printable(each.name))
    if any(dim.kind is not Kind.BATCH for dim in each.dims):
        sizes = (str(axis) if isinstance(axis, int) else "N" for axis in each.axes)
        yield f"--shape {name}={'x'.join(sizes)}"
    if each.role not in (Role.PIXELS, Role.WAVEFORM) or len(each.dims) < 2:
        yield f"--value {name}=V"


def _dim_flag(dim: Dim, size: int) -> str:
    return f"--dim {shlex.quote(printable(f'{dim.name}={size}'))}"


def _listed(items: Iterable[str]) -> str:
    listed = list(items)
    more = len(listed) - _MOST_LISTED
    return ", ".join(listed[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
