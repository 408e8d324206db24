"""Running a fused node against the nodes that it would replace.

The optimiser matches operator types, and mostly not their axes, orders or constants. Each fusion
is tried alone, on random activations, so no valid input for the whole model is needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortkit import runtime
from ortkit.accuracy.tolerance import REWRITE, REWRITE_ON_DEVICE, Tolerance, difference
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite.fusion.matching import Fusion
from ortkit.rewrite.fusion.source_graph import SourceGraph
from ortkit.rewrite.target import Target
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession
from ortkit.runtime.weight_files import sole_loader_of

_Floats: TypeAlias = NDArray[np.float32]
_Values: TypeAlias = Mapping[str, _Floats]

# Batch and tokens in each trial. Providers choose among their kernels by length.
_FREE_SIZES = ((3, 7), (2, 40), (2, 130))
_LOWEST = np.finfo(np.float32).min


def is_faithful(graph: SourceGraph, fusion: Fusion) -> bool:
    """Whether a fusion gives the same values as the nodes that it replaces, on the CPU."""
    trials = list(_trials(fusion))
    read = {name for node in fusion.replaced for name in flow.reads(node)}
    weights = [graph.weights[name] for name in read & graph.weights.keys()]
    before = _model(graph, fusion.replaced, trials[0], fusion.output, weights)
    after = _model(graph, fusion.nodes, trials[0], fusion.output, fusion.weights)
    expected, found = (_run_on_cpu(graph, model, trials) for model in (before, after))
    return _agree(expected, found, REWRITE)


def runs_on(target: Target, graph: SourceGraph, fusion: Fusion) -> bool:
    """Whether the provider has a kernel for it, and one that agrees with the CPU's."""
    if target.runtime_name == CPU_RUNTIME_NAME:
        return True
    trials = [_widened(fusion, trial) for trial in _trials(fusion)]
    data = _model(graph, [fusion.node], trials[0], fusion.output, fusion.weights)
    with closing(target.open(data)) as session:
        if target.runtime_name not in session.placement:
            return False
        found = [session.run([fusion.output], dict(trial))[0] for trial in trials]
    return _agree(_run_on_cpu(graph, data, trials), found, REWRITE_ON_DEVICE)


def _trials(fusion: Fusion) -> Iterator[_Values]:
    random = np.random.default_rng(0)
    spread, heads = _input_spread(fusion), attribute(fusion.node, "num_heads")
    for number, free in enumerate(_FREE_SIZES):
        batch, tokens, width = (
            dim if isinstance(dim, int) else size
            for dim, size in zip(fusion.shape, (*free, 1), strict=True)
        )
        trial = {fusion.input: _normal(random, (batch, tokens, width), spread)}
        # Padding is alike for every head, and a position bias for every row.
        shapes = [(batch, 1, 1, tokens), (1, heads, tokens, tokens)]
        for index, name in enumerate(fusion.masks):
            trial[name] = _normal(random, shapes[(number + index) % 2])
        if fusion.masks:
            _hide_tokens(random, trial[fusion.masks[-1]])
        yield trial


def _input_spread(fusion: Fusion) -> float:
    """A standard deviation at which attention is neither flat nor one-hot: both hide errors."""
    packed = numpy_helper.to_array(fusion.weights[0])
    queries, keys, _ = (float(np.linalg.norm(part)) for part in np.array_split(packed, 3, axis=1))
    return math.sqrt(packed.shape[1] / 3 / (queries * keys or 1))


def _normal(random: np.random.Generator, shape: tuple[int, ...], spread: float = 1) -> _Floats:
    return random.normal(0, spread, shape).astype(np.float32)


def _hide_tokens(random: np.random.Generator, mask: _Floats) -> None:
    """Mask random tokens, and all of the second row if there is one."""
    mask[random.random(mask.shape) < 0.3] = _LOWEST
    mask.reshape(-1, mask.shape[-1])[1:2] = _LOWEST


def _widened(fusion: Fusion, trial: _Values) -> _Values:
    """The trial as the fused node itself receives it."""
    feeds = {fusion.input: trial[fusion.input]}
    if fusion.masks:
        tokens = trial[fusion.input].shape[1]
        square = np.zeros((tokens, tokens), np.float32)
        feeds[fusion.widened_mask] = sum((trial[name] for name in fusion.masks), square)
    return feeds


def _model(
    graph: SourceGraph,
    nodes: Iterable[NodeProto],
    trial: _Values,
    output: str,
    weights: Iterable[TensorProto],
) -> bytes:
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * array.ndim)
        for name, array in trial.items()
    ]
    return bytes(graph.model_of(nodes, inputs, [output], weights).SerializeToString())


def _run_on_cpu(graph: SourceGraph, model: bytes, trials: Iterable[_Values]) -> list[_Floats]:
    """The output of each trial, with none of the runtime's own rewriting."""
    settings = runtime.load().SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.enable_cpu_mem_arena = False
    settings.graph_optimization_level = runtime.load().GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in graph.external.entries.items():
        settings.add_session_config_entry(key, value)
    with (
        sole_loader_of(graph.external.folder / name for name in graph.external.locations.values()),
        closing(NativeSession(model, settings, [(CPU_RUNTIME_NAME, {})])) as session,
    ):
        names = [name for name, _, _ in session.outputs]
        return [session.run(names, trial)[0] for trial in trials]


def _agree(expected: Sequence[_Floats], found: Sequence[_Floats], tolerance: Tolerance) -> bool:
    """Two trials that both give NaN agree, but prove nothing."""
    return not any(
        np.isnan(theirs).any() or difference(theirs, ours, tolerance)
        for theirs, ours in zip(expected, found, strict=True)
    )
