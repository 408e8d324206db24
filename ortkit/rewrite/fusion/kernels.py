"""Trying a provider's kernel for fused attention against the CPU's, on random values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ortkit import runtime
from ortkit.accuracy.tolerance import REWRITE_ON_DEVICE, difference
from ortkit.rewrite.editing import import_contrib_operators
from ortkit.rewrite.fusion.matching import CACHED_KEYS, Kind
from ortkit.rewrite.fusion.writing import attention
from ortkit.rewrite.target import Target
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession

# Rows, queries and keys in each trial. Providers choose among their kernels by length.
_SIZES = ((3, 7, 7), (2, 1, 40), (2, 40, 40), (2, 130, 130))
_LOWEST = np.finfo(np.float32).min
_OPSET, _IR_VERSION = 17, 8


def runs_on(target: Target, kind: Kind) -> bool:
    """Whether the provider has a kernel for it, and one that agrees with the CPU's."""
    if target.runtime_name == CPU_RUNTIME_NAME:
        return True
    trials = list(_trials(kind))
    model, settings = _model(kind, trials[0]), runtime.load().SessionOptions()
    settings.intra_op_num_threads = 1
    with (
        closing(target.open(model)) as theirs,
        closing(NativeSession(model, settings, [(CPU_RUNTIME_NAME, {})])) as ours,
    ):
        return target.runtime_name in theirs.placement and not any(
            difference(ours.run(["y"], each)[0], theirs.run(["y"], each)[0], REWRITE_ON_DEVICE)
            for each in trials
        )


def _trials(kind: Kind) -> Iterator[dict[str, NDArray[np.float32]]]:
    random, heads, size = np.random.default_rng(0), kind.heads, kind.head_size
    # At this spread attention is neither flat nor one-hot. Either would hide errors.
    spread = (kind.scale**2 * size) ** -0.25
    for number, (rows, queries, keys) in enumerate(_SIZES):
        is_cached = kind.keys == CACHED_KEYS
        of_keys = (rows, heads, keys, size) if is_cached else (rows, keys, heads * size)
        shapes = {"query": (rows, queries, heads * size), "key": of_keys, "value": of_keys}
        trial = {name: random.normal(0, spread, shape) for name, shape in shapes.items()}
        if kind.is_masked:  # padding is alike for every head, and a position bias for every row
            bias = random.normal(size=(*[(rows, 1), (1, heads)][number % 2], queries, keys))
            bias[random.random(bias.shape) < 0.3] = _LOWEST
            bias.reshape(-1, keys)[1] = _LOWEST  # a query for which every key is hidden
            trial["bias"] = bias
        yield {name: array.astype(np.float32) for name, array in trial.items()}


def _model(kind: Kind, trial: dict[str, NDArray[np.float32]]) -> bytes:
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * array.ndim)
        for name, array in (trial | {"y": trial["query"]}).items()
    )
    graph = helper.make_graph([attention(kind, list(trial), "y")], "trial", inputs, [output])
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    import_contrib_operators(model)
    return bytes(model.SerializeToString())
