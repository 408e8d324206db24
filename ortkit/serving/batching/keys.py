"""Checking a request's feeds, and finding its batch key."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.serving.batch_key import BatchKey, MergePlan
from ortkit.serving.batching.backoff import Backoff
from ortkit.serving.batching.layout import Layout, round_up
from ortkit.serving.snapshot import lies_on_a_device
from ortkit.session import Session, model_of
from ortkit.session.feeds import Feeds

_MOST_KEYS_KEPT = 1024


class KeyReader:
    def __init__(self, layout: Layout, session: Session, backoff: Backoff | None = None) -> None:
        """`backoff` is told why a request cannot merge."""
        self._layout, self._backoff = layout, backoff
        self._reader, self._signature = model_of(session).reader, model_of(session).signature
        self._plans = [(plan, frozenset(plan.outputs)) for plan in layout.plans.allowed]
        self._known: dict[Hashable, Sequence[BatchKey]] = {}

    def read(self, feeds: Feeds, outputs: Any) -> tuple[Feeds, BatchKey | None]:
        """The feeds as checked host arrays, and their key. Feeds on a device have none."""
        names = None if outputs is None else tuple(self._signature.select(outputs))
        if keys := self._known.get(_cache_key(feeds, names)):
            arrays = dict(feeds)
        elif isinstance(feeds, Mapping) and any(map(lies_on_a_device, feeds.values())):
            return feeds, None
        else:
            checked = self._reader.read(feeds).items()
            arrays = {name: value.read() for name, value in checked if isinstance(value, Buffer)}
            keys = self._measure(arrays, self._signature.select(names))
            if len(self._known) >= _MOST_KEYS_KEPT:
                self._known.clear()
            # Strings are checked every time, since any item of an object array might not be text.
            if all(type(each) is np.ndarray and each.dtype != object for each in arrays.values()):
                self._known[_cache_key(arrays, names)] = keys
        key = self._first_allowed(keys, arrays)
        if key.shared and key.group is not None:
            # Copied, as a merged run may read them after a caller that gave up has reused them.
            arrays.update({name: arrays[name].copy() for name in key.shared})
            key = replace(key, group=(key.group, *(contents(arrays[n]) for n in key.shared)))
        return arrays, key

    def _first_allowed(self, keys: Sequence[BatchKey], arrays: Mapping[str, Array]) -> BatchKey:
        """The first key whose plan's conditions the feeds meet. The last key has no plan."""
        reason = ""
        for key in keys:
            if key.plan is None or not (unmet := key.plan.conditions.unmet(arrays)):
                break
            reason = unmet
        if reason and self._backoff:
            held = "merge with less padding, or none" if key.plan else "run one at a time"
            self._backoff.note(f"some requests {held}: {reason}")
        return key

    def _measure(self, arrays: Mapping[str, Array], outputs: Sequence[str]) -> list[BatchKey]:
        """A key for each plan that can give these outputs, and one for running alone."""
        layout = self._layout
        rows: set[int] = set()
        sizes: dict[str, set[int]] = {dim: set() for dim in layout.dims}
        fixed = {}
        for name, array in sorted(arrays.items()):
            shape = list(array.shape)
            if name in layout.axes:
                rows.add(shape[layout.axes[name]])
                shape[layout.axes[name]] = -1
                for axis, (dim, _) in layout.padding[name].items():
                    sizes[dim].add(shape[axis])
                    shape[axis] = -1
            fixed[name] = tuple(shape)
        self._check_renamed(arrays, rows)
        # Padding could hide the fault in a request that is empty or has inconsistent sizes.
        if any(len(found) != 1 or 0 in found for found in (rows, *sizes.values())):
            return [BatchKey(None, outputs)]
        lengths = tuple(found.pop() for found in sizes.values())
        shared = tuple(name for name in fixed if name not in layout.axes)
        # A shared feed is never padded, so requests must match in the dims that it has.
        held = {dim for name in shared for dim in self._signature.feedable[name].shape or ()}
        count, width = rows.pop(), math.prod(lengths)
        values = sum(array.size for name, array in arrays.items() if name in layout.axes)
        items = values // count // width
        alone = BatchKey(None, outputs, count, lengths, width, shared, None, items, lengths)
        # The proofs read the stored weights: floats may make a mask, and integers may name axes.
        replaced = [arrays[name] for name in shared if name not in self._signature.inputs]
        has_integers = any(array.dtype.kind in "biu" for array in replaced)
        keys = []
        for plan, cleared in self._plans:
            voids_proof = plan.axes is not None and (has_integers or (replaced and plan.dims))
            if cleared.issuperset(outputs) and not voids_proof:
                pads = [dim in plan.dims and dim not in held for dim in layout.dims]
                pinned = [size for size, padded in zip(lengths, pads, strict=True) if not padded]
                group = plan, *fixed.items(), *pinned
                bucketed = self._bucketed(arrays, plan, lengths, pads)
                keys.append(replace(alone, group=group, plan=plan, bucketed=bucketed))
        return [*keys, alone]

    def _bucketed(
        self, arrays: Mapping[str, Array], plan: MergePlan, sizes: tuple[int, ...], pads: list[bool]
    ) -> tuple[int, ...]:
        dims = zip(sizes, self._layout.size_buckets, pads, strict=True)
        rounded = tuple(round_up(size, each) if padded else size for size, each, padded in dims)
        shapes = {name: self._layout.resized(name, a.shape, rounded) for name, a in arrays.items()}
        return rounded if rounded == sizes or plan.conditions.admits(shapes) else sizes

    def _check_renamed(self, arrays: Mapping[str, Array], rows: set[int]) -> None:
        if not self._backoff:
            return
        for name, dim in self._layout.renamed.items():
            if name in self._layout.axes:
                if len(rows) > 1:
                    self._backoff.explain(
                        f"input {name!r} is taken to have its rows along {dim!r}, but a request's "
                        "inputs differ in their number of rows, so it runs alone"
                    )
            elif name in arrays and len(arrays[name]) in rows:
                self._backoff.explain(
                    f"input {name!r} leads with {dim!r}, which is not the batch dim, so requests "
                    "merge only if it is equal. If it holds rows, give both dims one name"
                )


def _cache_key(feeds: Feeds, outputs: Hashable) -> Hashable:
    """Equal for dicts of plain arrays that have the same shapes and dtypes. Otherwise None."""
    if type(feeds) is not dict:
        return None
    parts = [outputs]
    for name, value in feeds.items():
        if type(value) is not np.ndarray:
            return None
        parts += name, value.shape, value.dtype
    return tuple(parts)


def contents(array: Array) -> Hashable:
    """Equal for arrays of one shape and dtype that hold the same bits, NaNs included."""
    return tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()
