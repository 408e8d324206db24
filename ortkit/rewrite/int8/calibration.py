"""The values that a model's activations take on samples, in memory that the samples do not grow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from ortkit.rewrite.working import WorkingModel

Floats: TypeAlias = NDArray[np.float32]
RunSamples: TypeAlias = Callable[[WorkingModel], Iterable[Mapping[str, Any]]]
"""Gives a model's outputs for each calibration sample in turn."""

_VALUES_KEPT, _FEWEST_ROWS_KEPT, _MOST_ROWS_KEPT = 2**18, 64, 4096


class Activation(NamedTuple):
    value: str
    axis: int
    """The axis of its channels."""


class Observed:
    """An activation's range in each channel, and a uniform sample of its rows."""

    def __init__(self, channels: int, rank: int) -> None:
        self.rank = rank
        self.low, self.high = (np.full(channels, end, np.float32) for end in (np.inf, -np.inf))
        self.rows = np.zeros((0, channels), np.float32)
        self.rows_seen = self.runs = 0
        self._room = min(max(_VALUES_KEPT // channels, _FEWEST_ROWS_KEPT), _MOST_ROWS_KEPT)
        self._random = np.random.default_rng(0)

    def add(self, rows: Floats) -> None:
        self.low = np.minimum(self.low, rows.min(0))
        self.high = np.maximum(self.high, rows.max(0))
        free = self._room - len(self.rows)
        if free:
            self.rows = np.concatenate([self.rows, rows[:free]])
        # Reservoir sampling: the n-th row takes a random one of n places, few of which exist.
        places = self._random.integers(self.rows_seen + 1 + np.arange(len(rows)))[free:]
        is_kept = places < self._room
        self.rows[places[is_kept]] = rows[free:][is_kept]
        self.rows_seen += len(rows)
        self.runs += 1

    def less(self, centre: Floats) -> Observed:
        """What would have been seen of the activation minus `centre`."""
        moved = copy(self)
        moved.low, moved.high, moved.rows = (
            self.low - centre,
            self.high - centre,
            self.rows - centre,
        )
        return moved

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    @property
    def peaks(self) -> Floats:
        """The largest size in each channel."""
        return np.maximum(self.high, -self.low)


def observe(
    model: WorkingModel, activations: Collection[Activation], run: RunSamples
) -> dict[Activation, Observed]:
    """Activations that were empty in every sample, or not finite in one, are left out."""
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for name in sorted({each.value for each in activations} - set(model.graph.outputs)):
        proto.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    found: dict[Activation, Observed] = {}
    for outputs in run(WorkingModel(proto, model.folder)) if activations else ():
        for each in activations:
            if (array := outputs[each.value]).size:
                channels = array.shape[each.axis]
                if each not in found:
                    found[each] = Observed(channels, array.ndim)
                found[each].add(np.moveaxis(array, each.axis, -1).reshape(-1, channels))
    return {each: seen for each, seen in found.items() if seen.is_finite}
