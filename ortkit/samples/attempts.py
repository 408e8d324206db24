"""The plans to try, the likeliest first, and the realistic sizes that they are made from."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.dims import EXTENTS, Dim, Kind
from ortkit.analysis.ports import Port
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import InputSignature
from ortkit.errors import InputError
from ortkit.samples.derived_dims import evaluate, find_derived_dims
from ortkit.samples.overrides import Overrides, bind
from ortkit.samples.plan import Plan
from ortkit.samples.values import VARIANTS

_LIKELY_RANKS = (2, 4, 3, 1, 0)
_MOST_CHANGES = 3

_Choice = Mapping[Kind | Role, int]  # for each kind of dim or role, an index into its options

_USUAL = {
    Kind.BATCH: (1, 2),
    Kind.TOKENS: (64, 32, 16, 77, 128, 256, 384, 512, 8, 1),
    Kind.PAST: (64, 0, 1),
    Kind.SAMPLES: (48000, 16000, 512, 1024, 1536, 256, 32768, 160000, 480000),
    Kind.FRAMES: (256, 128, 100, 3000, 1500, 512, 1024, 64, 32, 16, 1),
    Kind.SIDE: (224, 256, 512, 640, 384, 320, 128, 448, 518, 336, 299, 416, 112, 96, 64, 32, 28),
    Kind.GRID: (64, 32, 128, 96, 16, 224, 256, 14, 8, 7),
    Kind.CLIP: (16, 8, 32, 4, 2, 1),
    Kind.CHANNELS: (3, 1, 4, 2),
    Kind.FEATURES: (128, 80, 64, 256, 384, 512, 768, 1024, 40, 32, 16, 8, 4, 3, 2, 1),
    Kind.KERNEL: (3, 1),
    Kind.PARTS: (4, 8, 2, 1, 3, 9, 12, 16, 32),
    Kind.COUNT: (128, 16, 4, 3, 2, 1),
}
# The smallest sizes to which a slow model's guessed dims are reduced.
SMALLEST_REALISTIC = {
    Kind.TOKENS: 16,
    Kind.SAMPLES: 16000,
    Kind.FRAMES: 64,
    Kind.SIDE: 64,
    Kind.GRID: 16,
}
STREAMING_CHUNK = 512  # a model that carries state is fed sound a few milliseconds at a time


def plans(ports: Sequence[Port], overrides: Overrides, analysis: ModelAnalysis) -> Iterator[Plan]:
    """Every plausible plan. Where ranks are unknown, the guesses at them are interleaved."""
    streams: list[Iterator[Plan]] = []
    first_error = None
    for ranked in _with_ranks(_named_apart(ports, overrides), overrides):
        operators = analysis.model.operators()
        signature = InputSignature(ranked, analysis.max_length, analysis.graph, operators)
        try:
            streams += _streams(signature, *bind(overrides, signature))
        except InputError as error:
            first_error = first_error or error
    if first_error and not streams:
        raise first_error
    return (plan for turn in itertools.zip_longest(*streams) for plan in turn if plan)


def _named_apart(ports: Sequence[Port], overrides: Overrides) -> list[Port]:
    """Drop a dim's name where the user's shapes give that name two sizes.

    Exporters reuse names such as "height" for unrelated dims, and the runtime never compares them.
    """
    sizes: dict[str, int] = {}
    apart = []
    for port in ports:
        dims, given = list(port.shape or ()), overrides.shape(port) or ()
        for axis in range(1, len(dims)) if len(given) == len(dims) else ():
            if (
                isinstance(name := dims[axis], str)
                and sizes.setdefault(name, given[axis]) != given[axis]
            ):
                dims[axis] = None
        apart.append(replace(port, shape=tuple(dims)) if dims else port)
    return apart


def _with_ranks(ports: Sequence[Port], overrides: Overrides) -> Iterator[list[Port]]:
    def known_rank(port: Port) -> int | None:
        given = overrides.shape(port)
        return port.usage.layout.rank if given is None else len(given)

    is_open = any(port.shape is None and known_rank(port) is None for port in ports)
    for guess in _LIKELY_RANKS if is_open else _LIKELY_RANKS[:1]:
        ranks = [guess if (rank := known_rank(port)) is None else rank for port in ports]
        yield [
            replace(port, shape=(None,) * rank) if port.shape is None else port
            for port, rank in zip(ports, ranks, strict=True)
        ]


def _streams(
    signature: InputSignature, overrides: Overrides, pinned: dict[str, int]
) -> Iterator[Iterator[Plan]]:
    """Plans that meet the graph's equations, and others, as an equation's branch may not run."""
    pinned = pinned | _past_implied(signature, overrides, pinned)
    free = {
        dim.name: dim
        for dim in signature.dims.values()
        if dim.name not in pinned and not _is_derived(dim, signature)
    }
    derived = find_derived_dims(signature, pinned, free)
    for tied in (derived, {}) if derived else (derived,):
        chosen = [dim for name, dim in free.items() if name not in tied]
        reasons = {
            name: "fits the rest of the model" if isinstance(size, int) else f"the same as {size}"
            for name, size in tied.items()
        }
        sizes = pinned | {dim.name: 1 for dim in chosen}
        yield _variants(Plan(signature, overrides, sizes, reasons, derived=tied), chosen, pinned)


def _variants(base: Plan, chosen: list[Dim], pinned: dict[str, int]) -> Iterator[Plan]:
    signature, overrides = base.signature, base.overrides
    options = {dim: list(candidates(dim, signature, pinned).items()) for dim in chosen}
    counts: dict[Kind | Role, int] = {}
    for dim, sizes in options.items():
        counts[dim.kind] = max(counts.get(dim.kind, 0), len(sizes))
    for each in signature.inputs:
        if each.name not in overrides.sources:
            counts[each.role] = VARIANTS.get(each.role, 1)
    trusted = {Kind.BATCH} | {dim.kind for dim in options if dim.demanded}
    for choice in _choices(counts, trusted):
        picks = {d.name: s[min(choice.get(d.kind, 0), len(s) - 1)] for d, s in options.items()}
        yield replace(
            base,
            sizes=pinned | {name: size for name, (size, _) in picks.items()},
            reasons={**base.reasons, **{name: reason for name, (_, reason) in picks.items()}},
            variants={role: index for role, index in choice.items() if isinstance(role, Role)},
        )


def _is_derived(dim: Dim, signature: InputSignature) -> bool:
    plain = {name: 1 for name in signature.dims if name.isidentifier()}
    return dim.kind is Kind.TOTAL or evaluate(dim.name, plain) is not None


def _past_implied(
    signature: InputSignature, overrides: Overrides, pinned: dict[str, int]
) -> dict[str, int]:
    """A mask of a given length leaves the past whatever the new tokens do not take."""
    pasts = [dim.name for dim in signature.of_kind(Kind.PAST)]
    totals = [dim for dim in signature.of_kind(Kind.TOTAL) if dim.name in pinned]
    if not totals or pinned.keys() & pasts:
        return {}
    tokens = {dim.name: pinned.get(dim.name, 1) for dim in signature.of_kind(Kind.TOKENS)}
    new = Plan(signature, overrides, tokens).new_tokens(totals[0])
    return tokens | dict.fromkeys(pasts, max(0, pinned[totals[0].name] - new))


def _choices(counts: _Choice, trusted: set[Kind]) -> Iterator[_Choice]:
    """No change from the first guess, then each single change, then pairs, and so on."""
    for changes in range(_MOST_CHANGES + 1):
        choices = (
            dict(zip(keys, indices, strict=True))
            for keys in itertools.combinations(counts, changes)
            for indices in itertools.product(*(range(1, counts[key]) for key in keys))
        )
        yield from sorted(
            choices, key=lambda choice: (len(choice.keys() & trusted), sum(choice.values()))
        )


def candidates(dim: Dim, signature: InputSignature, pinned: Mapping[str, int]) -> dict[int, str]:
    """The sizes to try for `dim`, in order, each with the reason for it."""
    sizes = dict.fromkeys(dim.demanded, "fits the rest of the model")
    alike = {name: pinned[name] for name in pinned if signature.dims[name].kind is dim.kind}
    for name, size in alike.items():
        if _goes_with(dim, name, signature):
            sizes.setdefault(size, f"the same as {name}")
    limit = _length_limit(dim, signature, pinned)
    positions = signature.limits.get(dim.name, signature.max_length)
    for size in _usual(dim, signature):
        if limit is not None and size > limit:
            sizes.setdefault(limit, f"the model has {positions} positions")
        else:
            sizes.setdefault(size, _why_usual(dim, size))
        # Try the size of a like dim second, as the model may need the two to be equal.
        for name in alike if dim.kind not in (Kind.FEATURES, Kind.CHANNELS, Kind.COUNT) else ():
            sizes.setdefault(alike[name], f"the same as {name}")
    return sizes


def halved(size: int) -> int:
    """About half of `size`, as a power of two, which strides and windows divide evenly."""
    return 1 << max(0, (size * 3 // 5).bit_length() - 1)


def _goes_with(dim: Dim, other: str, signature: InputSignature) -> bool:
    """A request has one batch and one past, and an image is square unless it is told otherwise."""
    if dim.kind in (Kind.SIDE, Kind.GRID, Kind.KERNEL):
        return any({dim.name, other} <= {d.name for d in each.dims} for each in signature.inputs)
    return dim.kind in (Kind.BATCH, Kind.PAST)


def _why_usual(dim: Dim, size: int) -> str:
    if size == 1 and dim.kind in EXTENTS:
        return "only 1, as the model rejected more"
    return "one item" if size == 1 and dim.kind is Kind.BATCH else "a usual size"


def _usual(dim: Dim, signature: InputSignature) -> tuple[int, ...]:
    first, *rest = _USUAL[dim.kind]
    if dim.kind is Kind.BATCH:  # another input may have its batch fixed
        leading = (each.axes[0] for each in signature.inputs if len(each.axes) > 1)
        return (first, *(size for size in leading if isinstance(size, int) and size), *rest)
    if dim.kind is Kind.SAMPLES and signature.has(Role.STATE):
        return (STREAMING_CHUNK, first, *rest)
    if dim.kind is Kind.TOKENS and signature.has(Role.CACHE):  # many take one new token only
        return (first, 1, *rest)
    return (first, *rest)


def _length_limit(dim: Dim, signature: InputSignature, pinned: Mapping[str, int]) -> int | None:
    if signature.max_length is None or dim.kind not in (Kind.TOKENS, Kind.PAST, Kind.FRAMES):
        return None
    # Where it is not known which length the positions are for, every guess stays within them.
    lengths = (each.name for each in signature.of_kind(Kind.TOKENS, Kind.FRAMES))
    limits = signature.limits or dict.fromkeys(lengths, signature.max_length)
    pasts = [each.name for each in signature.of_kind(Kind.PAST)]
    if dim.kind is Kind.PAST:  # past and new tokens share the positions
        left = [most - pinned[name] for name, most in signature.limits.items() if name in pinned]
        return max(0, min(left, default=signature.max_length // 2))
    if (most := limits.get(dim.name)) is None or not pasts:
        return most
    return max(1, most - max((pinned[name] for name in pasts if name in pinned), default=most // 2))
