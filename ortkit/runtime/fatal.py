"""The operators whose kernels kill or hang the process when an operand is empty.

benchmarks/empty_inputs.py finds them. Each rule is as narrow as its findings allow, because the
same operators must go on taking other empty operands, such as a cache with nothing in it yet.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ortkit.runtime.loader import version


class Operands(NamedTuple):
    """One node's inputs."""

    empty_axes: Sequence[Sequence[bool] | None]
    """For each input, whether each axis may be of size 0. None if it may be empty, at any rank."""
    attributes: Mapping[str, Any]
    dtype: str
    """That of the first input, or "" if it is not known."""

    def empty(self, slot: int, start: int = 0, stop: int | None = None) -> bool:
        """Whether an input may be empty on one of a range of axes. By default, on any."""
        axes = self.empty_axes[slot] if slot < len(self.empty_axes) else ()
        return axes is None or any(axes[start:stop])

    def empty_on(self, slot: int, axis: int) -> bool:
        return self.empty(slot, axis, axis + 1 or None)


Rule: TypeAlias = Callable[[Operands], bool]


def _no_batch(x: Operands) -> bool:
    return x.empty_on(0, 0 if x.attributes.get("layout") else 1)


def _no_items_to_compare(x: Operands) -> bool:
    axis = x.attributes.get("axis", -1)
    return axis != -1 and x.empty(0, axis + 1)


_NOT_YET = (2**31, 0)
# By the first version known to be free of the fault.
_RULES: dict[tuple[int, int], dict[str, Rule]] = {
    _NOT_YET: {
        "ConvTranspose": lambda x: x.empty(0, 2, -1),
        "DynamicQuantizeLSTM": _no_batch,
        "FeatureVectorizer": lambda x: x.empty_on(0, 0),
        "GRU": lambda x: x.empty(0),
        "GroupQueryAttention": lambda x: x.empty_on(0, 0) or x.empty_on(0, 2),
        "InstanceNormalization": lambda x: x.dtype != "float32" and x.empty(0, 2),
        "LSTM": _no_batch,
        "MultiHeadAttention": lambda x: x.empty_on(0, -1) or x.empty_on(2, -1),
        "QAttention": lambda x: x.empty_on(5, 0),
        "RotaryEmbedding": lambda x: x.empty_on(0, -1),
        "STFT": lambda x: x.empty(2),
        "SkipLayerNormalization": lambda x: x.empty(1) and not x.empty(0),
        "SkipSimplifiedLayerNormalization": lambda x: x.empty(1) and not x.empty(0),
        "Unique": _no_items_to_compare,
    },
    (1, 32): {
        "Attention": lambda x: x.empty(1, -3, -2) and x.empty_on(1, 1),  # no heads
        "Conv": lambda x: x.empty_on(1, 1),
        "ConvTranspose": lambda x: x.empty(0, 2),
        "DFT": lambda x: x.empty(0, 1),
        "MoE": lambda x: x.empty_on(0, -1) or x.empty_on(1, -1),
        "QuantizeLinear": lambda x: x.empty(1),
        "TopK": lambda x: x.empty(0),
    },
    (1, 30): {
        "BiasGelu": lambda x: x.empty(1),
        "Einsum": lambda x: any(map(x.empty, range(len(x.empty_axes)))),
        "FastGelu": lambda x: x.empty(1),
        "GridSample": lambda x: x.empty(0, 2),
        "LRN": lambda x: x.empty_on(0, 1),
        "LpNormalization": lambda x: x.empty_on(0, x.attributes.get("axis", -1)),
        "MultiHeadAttention": lambda x: x.empty(0),
        "OneHot": lambda x: x.empty(0),
        "RNN": lambda x: x.empty_on(0, 0),
        "RotaryEmbedding": lambda x: x.empty_on(2, -1),
        "SkipLayerNormalization": lambda x: x.empty_on(0, -1),
        "SkipSimplifiedLayerNormalization": lambda x: x.empty_on(0, -1),
    },
}

RECURRENT = ("LSTM", "GRU", "DynamicQuantizeLSTM")
"""Those that die of an empty batch on every version."""


def rules_for(op_types: Collection[str]) -> dict[str, list[Rule]]:
    """The rules of these operators that hold for the installed runtime."""
    found: dict[str, list[Rule]] = {}
    for fixed_in, rules in _RULES.items():
        for op_type, rule in rules.items() if version() < fixed_in else ():
            if op_type in op_types:
                found.setdefault(op_type, []).append(rule)
    return found
