"""The operands on which the runtime's kernels kill or hang the process, or read what is not there.

benchmarks/empty_inputs.py finds them. Each rule is as narrow as its findings allow, because the
same operators must go on taking other empty operands, such as a cache with nothing in it yet.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ortkit.runtime.loader import version

GUARD_MARK = "ortkit guard"
"""What the name of every node that ortkit adds against these holds."""


class Empty(NamedTuple):
    """An operand with a size of 0 on one of the axes `start:stop`."""

    slot: int
    start: int = 0
    stop: int | None = None
    rank: int | None = None
    """The only rank that the operator takes."""
    unless: int | None = None
    """Another operand. If that is empty too, no harm is done."""


class Items(NamedTuple):
    """Integer operands that hold these values at one position, after broadcasting."""

    values: Mapping[int, int]
    """By slot."""


class Outside(NamedTuple):
    """An integer operand with an item that is not in `valid`."""

    slot: int
    valid: range
    rank: int | None = None
    """The only rank at which that does harm."""


class Index(NamedTuple):
    """Indices beyond an axis of a table."""

    slot: int
    table: int
    axis: int
    from_end: bool = True
    """Whether a negative index is valid."""
    in_tuples: bool = False
    """Whether the last axis of the indices holds one for each axis of the table, from `axis` on."""


class Call(NamedTuple):
    """What a rule may ask of a node."""

    domain: str
    attributes: Mapping[str, Any]
    dtype: str
    """That of the first input, or "" if it is not known."""


Hazard: TypeAlias = Empty | Items | Outside | Index
Rule: TypeAlias = Callable[[Call], Sequence[Hazard]]

_LEAST = {"int32": -(2**31), "int64": -(2**63)}
_POSITIVE = range(1, 2**31)


def _always(*hazards: Hazard) -> Rule:
    return lambda _: hazards


def _on(slot: int, axis: int) -> Empty:
    return Empty(slot, axis, axis + 1 or None)


def _no_batch(x: Call) -> list[Hazard]:
    return [_on(0, 0) if x.attributes.get("layout") else Empty(0, 1, rank=3)]


def _no_items_to_compare(x: Call) -> list[Hazard]:
    axis = x.attributes.get("axis", -1)
    return [] if axis == -1 else [Empty(0, axis + 1)]


def _no_volume(x: Call) -> list[Hazard]:
    return [] if len(x.attributes.get("kernel_shape", ())) == 2 else [Empty(0, 2, -1)]


def _overflow(x: Call) -> list[Hazard]:
    """The least integer has no positive counterpart, so the processor cannot divide it by -1."""
    dtype = "" if x.attributes.get("fmod") else x.dtype or "int64"
    return [Items({0: _LEAST[dtype], 1: -1})] if dtype in _LEAST else []


def _by_zero(x: Call) -> list[Hazard]:
    return [] if "float" in x.dtype or x.attributes.get("fmod") else [Items({1: 0})]


def _beyond_the_angles(x: Call) -> list[Hazard]:
    slot, table = (1, 2) if x.domain else (3, 1)
    return [Index(slot, table, 0, from_end=False)]


_NOT_YET = (2**31, 0)
# By the first version known to be free of the fault.
_FATAL: dict[tuple[int, int], dict[str, Rule]] = {
    _NOT_YET: {
        "ConvTranspose": _no_volume,
        "Div": _overflow,
        "DynamicQuantizeLSTM": _no_batch,
        "FeatureVectorizer": _always(_on(0, 0)),
        "GRU": _always(Empty(0, rank=3)),
        "GroupQueryAttention": _always(_on(0, 0), _on(0, 2)),
        "InstanceNormalization": lambda x: [] if x.dtype == "float32" else [Empty(0, 2)],
        "LSTM": _no_batch,
        "MultiHeadAttention": _always(_on(0, -1), _on(2, -1)),
        "QAttention": _always(_on(5, 0)),
        "RotaryEmbedding": _always(_on(0, -1)),
        "STFT": _always(Empty(2), Outside(3, _POSITIVE)),
        "SkipLayerNormalization": _always(Empty(1, unless=0)),
        "SkipSimplifiedLayerNormalization": _always(Empty(1, unless=0)),
        "Unique": _no_items_to_compare,
    },
    (1, 32): {
        "Attention": lambda x: [] if x.domain else [Empty(1, 1, -2)],  # no heads
        "Conv": _always(_on(1, 1)),
        "ConvTranspose": _always(Empty(0, 2)),
        "DFT": _always(Empty(0, 1)),
        "MoE": _always(_on(0, -1), _on(1, -1)),
        "Mod": _overflow,
        "QuantizeLinear": _always(Empty(1)),
        "TopK": _always(Empty(0)),
    },
    (1, 30): {
        "Attention": lambda x: [Outside(3, range(2**31), rank=1)] if x.domain else [],
        "BiasGelu": _always(Empty(1)),
        "Col2Im": _always(Empty(2), Outside(2, _POSITIVE)),
        "DFT": _always(Items({2: -1})),
        "Div": _by_zero,
        "Einsum": _always(*map(Empty, range(8))),
        "FastGelu": _always(Empty(1)),
        "GridSample": _always(Empty(0, 2)),
        "LRN": _always(_on(0, 1)),
        "LpNormalization": lambda x: [_on(0, x.attributes.get("axis", -1))],
        "Mod": _by_zero,
        "MultiHeadAttention": _always(Empty(0)),
        "OneHot": _always(Empty(0)),
        "RNN": _always(_on(0, 0)),
        "RotaryEmbedding": lambda x: [_on(2, -1), *_beyond_the_angles(x)],
        "SkipLayerNormalization": _always(_on(0, -1)),
        "SkipSimplifiedLayerNormalization": _always(_on(0, -1)),
        "Trilu": _always(Outside(1, range(-(2**62), 2**62))),
    },
}
# The CPU fails on these. Other providers read zeros or the last row, or drop what is written.
_UNCHECKED: dict[str, Rule] = {
    "Gather": lambda x: [Index(1, 0, x.attributes.get("axis", 0))],
    "GatherBlockQuantized": lambda x: [Index(1, 0, x.attributes.get("gather_axis", 0))],
    "GatherElements": lambda x: [Index(1, 0, x.attributes.get("axis", 0))],
    "GatherND": lambda x: [Index(1, 0, x.attributes.get("batch_dims", 0), in_tuples=True)],
    "ScatterElements": lambda x: [Index(1, 0, x.attributes.get("axis", 0))],
    "ScatterND": _always(Index(1, 0, 0, in_tuples=True)),
}

RECURRENT = ("LSTM", "GRU", "DynamicQuantizeLSTM")
"""Those that die of an empty batch on every version."""


class Checks(NamedTuple):
    """Which hazards matter to one load."""

    indices: bool = False
    """Whether a provider may take an index beyond its table without failing."""
    integers: bool = True
    """Whether a kernel that dies of a bad integer may run. Those are all the CPU's."""
    feeds_are_checked: bool = True
    """Whether ids and lengths that come straight from the feeds are checked before each run."""
    named: tuple[str, ...] = ()
    """Operators that the provider keeps away from by name, so each of their nodes needs one."""
    compiled: bool = False
    """Whether an SDK runs the graph, and no kernel of the runtime."""

    def op_types(self) -> set[str]:
        return {op_type for rules in self._rules() for op_type in rules}

    def hazards(self, op_type: str, call: Call) -> list[Hazard]:
        """Those of a node on the installed runtime. A slot may be one that the node leaves out."""
        if call.domain not in ("", "ai.onnx.ml", "com.microsoft"):
            return []
        return [
            hazard
            for rules in self._rules()
            for hazard in (rules[op_type](call) if op_type in rules else ())
            if self.integers or rules is _UNCHECKED or isinstance(hazard, Empty)
        ]

    def _rules(self) -> list[dict[str, Rule]]:
        if self.compiled:
            return [_UNCHECKED]
        installed = version()
        fatal = [rules for fixed_in, rules in _FATAL.items() if installed < fixed_in]
        return [*fatal, _UNCHECKED] if self.indices else fatal
