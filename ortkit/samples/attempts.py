"""The plans to try, the likeliest first."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.ports import Port
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import InputSignature
from ortkit.errors import InputError
from ortkit.samples.derived_dims import evaluate, find_derived_dims
from ortkit.samples.overrides import Overrides, bind
from ortkit.samples.plan import Plan
from ortkit.samples.sizes import candidates
from ortkit.samples.values import VARIANTS

_LIKELY_RANKS = (2, 4, 3, 1, 0)
_MOST_CHANGES = 3

_Choice = Mapping[Kind | Role, int]  # for each kind of dim or role, an index into its options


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
