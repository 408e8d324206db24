"""Cutting a merged run's outputs into each request's own.

Output dim names are unreliable, so solo runs show which input dim each output axis follows.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ortkit._util.text import format_shape
from ortkit.memory.spec import Shape
from ortkit.serving.batching.batch import Batch
from ortkit.serving.batching.layout import Layout
from ortkit.serving.request import Outputs
from ortkit.session.signature import Signature

# What an axis follows: the rows, nothing, or (from 0 up) the padded dim with that index.
_ROWS, _NOTHING = -1, -2
_MOST_EXTENTS_KEPT = 4096

Cuts: TypeAlias = dict[str, list[tuple[slice, ...]]]
"""For each output, where each request's part lies."""


class Splitter:
    def __init__(self, signature: Signature, layout: Layout) -> None:
        self.is_as_declared = True
        """False once a free output axis is not named after the input dim that it follows."""
        self._outputs, self._dims = layout.outputs, layout.dims
        named = {dim for spec in signature.inputs.values() for dim in spec.shape or ()}
        self._unpadded = named - {None, *layout.dims}
        self._lock = threading.Lock()
        self._roles: dict[str, list[set[int]]] = {}  # those that no solo run has ruled out
        self._extents: dict[tuple[str, int], dict[int, object]] = {}  # as solo runs confirmed

    def learn(self, batch: Batch, merged: Outputs, index: int, solo: Outputs) -> str | None:
        """Record one request's solo shapes. Returns the reason if no cut could give them."""
        key = batch.keys[index]
        known = {_ROWS: (batch.rows, key.rows)}
        known.update(enumerate(zip(batch.sizes, key.sizes, strict=True)))
        with self._lock:
            for name, result in merged.items():
                whole, own = shape_of(result), shape_of(solo[name])
                roles = [
                    {role for role, seen in known.items() if seen == sizes}
                    | ({_NOTHING} if sizes[0] == sizes[1] else set())
                    for sizes in zip(whole, own, strict=False)
                ]
                before = self._roles.get(name, roles)
                roles = [new & old for new, old in zip(roles, before, strict=False)]
                same_rank = len(whole) == len(own) == len(before)
                if not (same_rank and all(roles) and any(_ROWS in each for each in roles)):
                    return (
                        f"output {name!r} cannot be split: it is {format_shape(whole)} for "
                        f"{batch.rows} merged rows, and {format_shape(own)} for {key.rows} alone"
                    )
                self._roles[name] = roles
                extents = self._free_extents(name, whole)
                expected = self._extents.get(_alike(name, batch), {})
                if any(expected.get(axis, size) != size for axis, size in extents.items()):
                    return f"output {name!r} cannot be split: its values decide its shape"
            self.is_as_declared = all(map(self._is_declared, self._roles))
        return None

    def expect(self, batch: Batch, merged: Outputs) -> None:
        """Expect these output sizes for such feeds. Call it after `learn` for every request."""
        with self._lock:
            if len(self._extents) >= _MOST_EXTENTS_KEPT:
                self._extents.clear()
            for name, result in merged.items():
                if extents := self._free_extents(name, shape_of(result)):
                    self._extents[_alike(name, batch)] = extents

    def cuts(self, batch: Batch, merged: Outputs) -> Cuts | None:
        """Where each request's part lies, or None if the solo runs so far do not settle that."""
        cuts = {}
        for name, result in merged.items():
            shape, roles = shape_of(result), self._roles.get(name)
            if roles is None or len(roles) != len(shape):
                return None
            if not self.is_as_declared and not self._is_expected(name, batch, shape):
                return None
            axes = []
            for size, possible in zip(shape, roles, strict=True):
                first, *others = (_slices(batch, size, role) for role in possible)
                if first is None or any(other != first for other in others):
                    return None
                axes.append(first)
            cuts[name] = list(zip(*axes, strict=True))
        return cuts

    def _is_expected(self, name: str, batch: Batch, shape: Shape) -> bool:
        """Whether solo runs confirmed these sizes. Otherwise they may follow the longest row."""
        extents = self._free_extents(name, shape)
        return not extents or extents == self._extents.get(_alike(name, batch))

    def _free_extents(self, name: str, shape: Shape) -> dict[int, object]:
        """The size of each axis that follows nothing, unless the output's type explains all."""
        if self._is_declared(name):
            return {}
        sizes = zip(shape, self._roles[name], strict=True)
        return {axis: size for axis, (size, roles) in enumerate(sizes) if roles == {_NOTHING}}

    def _is_declared(self, name: str) -> bool:
        declared, roles = self._outputs[name].shape, self._roles[name]
        if declared is None or len(declared) != len(roles):
            return roles == [{_ROWS}]
        return all(
            _ROWS in possible
            or (dim in self._dims and self._dims.index(dim) in possible)
            or (_NOTHING in possible and (isinstance(dim, int) or dim in self._unpadded))
            for dim, possible in zip(declared, roles, strict=True)
        )


def part(merged: Outputs, cuts: Cuts, index: int, names: Sequence[str]) -> Outputs:
    """One request's outputs, copied: a view would expose, and keep alive, the others'."""
    own = {}
    for name in names:
        result, where = merged[name], cuts[name][index]
        own[name] = result[where[0]] if type(result) is list else result[where].copy()
    return own


def _alike(name: str, batch: Batch) -> tuple[str, int]:
    return name, hash((batch.keys[0].group, batch.sizes))


def shape_of(result: Any) -> Shape:
    return (len(result),) if isinstance(result, list) else np.shape(result)


def _slices(batch: Batch, size: int, role: int) -> list[slice] | None:
    if role == _ROWS:
        return batch.places if size == batch.rows else None
    if role == _NOTHING:
        return [slice(0, size)] * len(batch.keys)
    return [slice(0, key.sizes[role]) for key in batch.keys] if size == batch.sizes[role] else None
