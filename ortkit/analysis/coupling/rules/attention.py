"""The fused operators of a transformer. Their scores are laid out [batch, head, query, key]."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import (
    OWN,
    Axes,
    Fact,
    Outcome,
    Part,
    Placement,
    Region,
    Step,
    region,
)
from ortkit.analysis.coupling.intervals import COMPUTED, ZERO, Interval, apply, capped, point
from ortkit.analysis.coupling.sizes import MIXES_ROWS
from ortkit.runtime.loader import version

_QUERY, _KEY = 2, 3
_TOTAL, _POSITION_IDS, _BIAS, _CHUNK_LENGTHS = 6, 9, 10, 16  # slots of GroupQueryAttention
_DEFAULT_MASK_VALUE = -10000


class _Slots(NamedTuple):
    keys: Sequence[int]
    """Keys and values. With none, the operator attends to its first input."""
    mask: int | None
    """It flags the keys that are kept, or counts them."""
    bias: int
    """It is added to the scores."""
    unsupported: Sequence[int]
    """A cache, and lengths that go with one."""


def _attend(slots: _Slots, step: Step) -> Sequence[Outcome]:
    if any(map(step.has, slots.unsupported)) or len(step.shape()) > 4:
        raise UnprovenError("has a cache or packed inputs, which are not followed")
    placed = _placements(step, slots)
    axes = step.align(placed)
    if _QUERY in axes and not any(map(step.has, slots.keys)):
        axes.setdefault(_KEY, axes[_QUERY])
    for index, axis in axes.items():
        if index and (index == 1 or axis.rows or len(axis.factors) > 1):
            raise step.refusal(axis)
    # Some causal masks are aligned with the last key, which padding moves.
    if _is_causal(step) and axes.get(_QUERY) != axes.get(_KEY):
        raise step.refusal(axes.get(_KEY) or axes[_QUERY])
    if _KEY in axes:
        _require_keys_hidden(step, slots, placed, axes)
    places = {place: index for index, place in placed[0].items()}
    return [Fact({places[index]: axis for index, axis in axes.items() if index != _KEY})]


def _placements(step: Step, slots: _Slots) -> dict[int, Placement]:
    placed: dict[int, Placement] = {
        slot: {0: 0, 1 if len(step.shape(slot)) == 3 else 2: _KEY if slot else _QUERY}
        for slot in filter(step.has, (0, *slots.keys))
    }
    if step.has(slots.bias):
        placed[slots.bias] = step.from_the_right(slots.bias, 4)
    if slots.mask is not None and step.has(slots.mask):
        places = {1: [0], 2: [0, _KEY], 3: [0, _QUERY, _KEY]}[len(step.shape(slots.mask))]
        placed[slots.mask] = dict(enumerate(places))
    return placed


def _require_keys_hidden(
    step: Step, slots: _Slots, placed: Mapping[int, Placement], axes: Axes
) -> None:
    mask, bias, length = slots.mask, slots.bias, axes[_KEY]
    counts = mask is not None and len(placed.get(mask, ())) == 1
    limit = step.magnitudes.score(step.node) if step.magnitudes else math.inf

    def score_at(where: Region) -> Interval:
        score = _score(step, slots, placed, where, limit)
        if bias in placed:
            added = step.facts[bias].at(where, placed[bias])
            if step.input(bias).edge().dtype == bool:
                added = apply("Where", added, ZERO, point(-math.inf))
            score = apply("Add", score, added)
        if mask is not None and mask in placed:
            flags = step.facts[mask].at(where, placed[mask])
            is_kept = _is_counted(where) if counts else apply("Greater", flags, ZERO)
            hidden = point(step.get("mask_filter_value", _DEFAULT_MASK_VALUE))
            score = apply("Add", score, apply("Where", is_kept, ZERO, hidden))
        return score

    if step.get("softcap"):
        raise step.refusal(length)
    if mask is not None and counts:
        count = step.facts[mask].at(OWN)
        step.require(count, 1, math.inf, length)
        step.require(apply("Sub", step.dims.interval(length.size), count), 0, math.inf, length)
    if bias in placed or mask in placed or not _is_causal(step):
        step.require_masked(axes, _KEY, score_at)


def _is_counted(where: Region) -> Interval:
    """Whether a key is kept by a count that is at least 1, and at most the request's length."""
    part = dict(where).get(_KEY)
    return ZERO if part is Part.PADDING else point(1) if part is Part.FIRST else Interval(0, 1)


def _score(
    step: Step, slots: _Slots, placed: Mapping[int, Placement], where: Region, limit: float
) -> Interval:
    """The scaled products of queries and keys. Those are within `limit` before they are scaled."""
    if slots.keys and step.has(slots.keys[0]):
        query, key = (step.facts[slot].at(where, placed[slot]) for slot in (0, 1))
        width, bias = step.shape()[-1], 3 if step.op_type == "MultiHeadAttention" else None
        heads = step.get("num_heads") or step.get("q_num_heads") or 1
    elif step.op_type == "Attention":
        sides = (step.facts[0].at(where, {0: 0, 1: side}) for side in (_QUERY, _KEY))
        query, key = (step.product(each, step.gain()) for each in sides)
        width = step.get("qkv_hidden_sizes", [step.shape(1)[-1] // 3])[0]
        bias, heads = 2, step.get("num_heads", 1)
    else:
        return COMPUTED
    if bias is not None and step.has(bias):
        query, key = (apply("Add", each, step.facts[bias].at(OWN)) for each in (query, key))
    depth = step.dims.interval(width // heads if len(step.shape()) == 3 else width)
    scale = (
        point(step.get("scale")) if step.get("scale") else apply("Reciprocal", apply("Sqrt", depth))
    )
    score = step.product(query, key, depth, scale)
    return capped(score, limit * scale.size)


def _is_causal(step: Step) -> bool:
    return bool(step.get("is_causal") or step.get("unidirectional"))


def embed(step: Step) -> Sequence[Outcome]:
    """The embeddings, how many positions the mask keeps, and the embeddings before their norm."""
    axes = step.align({slot: {0: 0, 1: 1} for slot in (0, 1, 7, 8) if step.has(slot)})
    count = Fact({0: axes[0]} if 0 in axes else {})
    if length := axes.get(1):
        step.require_plain(length)
        if step.has(7):
            mask = step.facts[7]
            step.require(mask.at(region(Part.PADDING, [1])), 0, 0, length)
            kept = apply(
                "Mul", apply("Equal", mask.at(OWN), point(1)), step.dims.interval(length.size)
            )
            count = Fact(count.axes, {OWN: kept})
    return [Fact(axes), count, Fact(axes)]


def group_query(step: Step) -> Sequence[Outcome]:
    """Each row has a length and a cache of its own. Only rows are merged, and nothing is padded."""
    # For a first prompt, the kernel reads one position id for all the rows.
    if step.has(_POSITION_IDS) or any(map(step.has, range(_CHUNK_LENGTHS, len(step.inputs)))):
        raise UnprovenError("has position ids or chunk lengths, which are not followed")
    if step.get("sliding_window_cache") or step.get("kv_cache_bit_width"):
        raise UnprovenError("has a windowed or quantised cache, which is not followed")
    rows = step.align({slot: {0: 0} for slot in range(_TOTAL) if step.has(slot)}, stretch=False)
    if step.has(_BIAS) and step.align({0: {0: 0}, _BIAS: {0: 0}}) != rows:
        raise UnprovenError(MIXES_ROWS)
    if any(axis.padded for axis in rows.values()):
        raise step.refusal(rows[0])
    _require_step_or_prompt(step)
    return [Fact(rows)] * 3


def _require_step_or_prompt(step: Step) -> None:
    """The kernel takes several rows only for one new token each, or for their first prompts."""
    new = step.dims.interval(step.shape()[1])
    must_be_zero = apply("Sub", new, point(1))
    reason = "takes several rows only for one new token each"
    # Before 1.30, the results after the end of a short prompt depend on the other rows.
    if version() >= (1, 30):
        known = step.items(_TOTAL).item()
        total = step.facts[_TOTAL].at(OWN) if known is None else step.dims.interval(known)
        must_be_zero = apply("Mul", must_be_zero, apply("Sub", total, new))
        reason += ", or with no past"
    if not step.holds(must_be_zero, 0, 0, reason):
        raise UnprovenError(reason)


standard = partial(_attend, _Slots(keys=[1, 2], mask=None, bias=3, unsupported=[4, 6]))
multi_head = partial(_attend, _Slots(keys=[1, 2], mask=4, bias=5, unsupported=[6]))
projected = partial(_attend, _Slots(keys=[], mask=3, bias=5, unsupported=[4]))
quantized = partial(_attend, _Slots(keys=[], mask=5, bias=9, unsupported=[8]))
