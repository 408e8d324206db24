"""Running a fused node against the nodes that it would replace.

The optimiser matches operator types, and mostly not their axes, orders or constants. Each fusion
is tried alone, on random activations, so no valid input for the whole model is needed.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortkit import runtime
from ortkit.device import Device
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.plugin.records import SessionConfig
from ortkit.runtime import CPU_RUNTIME_NAME, NativeSession
from ortkit.session import loading
from ortkit.session.fusion.candidates import Candidate
from ortkit.session.fusion.original import Original

_Floats: TypeAlias = NDArray[np.float32]
_Values: TypeAlias = Mapping[str, _Floats]

# Errors are shares of an output's largest value. A GPU may multiply in TF32, fused or not.
_TOLERANCE, _DEVICE_TOLERANCE = 2e-5, 1e-2
_FREE_SIZES = ((3, 7), (2, 5))  # of batch and tokens, in the two trials
_LOWEST = np.finfo(np.float32).min


def is_faithful(original: Original, candidate: Candidate) -> bool:
    """Whether it gives the values that the original's nodes do, on the CPU."""
    trials = list(_trials(candidate))
    read = {name for node in candidate.replaced for name in flow.reads(node)}
    weights = [original.weights[name] for name in read & original.weights.keys()]
    try:
        before = _model(original, candidate.replaced, trials[0], candidate.outputs, weights)
        expected = _run_on_cpu(original, before, trials)
        found = _run_on_cpu(original, _fused_model(original, candidate, trials[0]), trials)
    except MemoryError:
        raise
    except Exception:  # the runtime's have no common base; what it cannot run is not proved
        return False
    return _agree(found, expected, _TOLERANCE)


def runs_on(
    device: Device, config: SessionConfig, original: Original, candidate: Candidate
) -> bool:
    """Whether the provider has a kernel for it, and one that agrees with the CPU's."""
    runtime_name = device._provider.info.runtime_name
    if runtime_name == CPU_RUNTIME_NAME:
        return True
    trials = [_widened(candidate, trial) for trial in _trials(candidate)]
    data = _model(original, [candidate.node], trials[0], candidate.outputs, candidate.weights)
    source = ModelSource(original.source.label, data=data)
    config = dataclasses.replace(config, intra_threads=1, inter_threads=1)
    with closing(loading.load_piece(source, source, device, Options(), config)) as model:
        if runtime_name not in model.native.placement:
            return False
        found = [output for trial in trials for output in model.run(dict(trial)).values()]
    return _agree(found, _run_on_cpu(original, data, trials), _DEVICE_TOLERANCE)


def _trials(candidate: Candidate) -> Iterator[_Values]:
    random = np.random.default_rng(0)
    spread = _telling_spread(candidate)
    for number, free in enumerate(_FREE_SIZES):
        batch, tokens, width = (
            dim if isinstance(dim, int) else size
            for dim, size in zip(candidate.shape, (*free, 1), strict=True)
        )
        trial = {
            name: random.normal(0, spread, (batch, tokens, width)).astype(np.float32)
            for name in candidate.inputs
        }
        if candidate.mask:
            heads = attribute(candidate.node, "num_heads")
            shape = (1, heads, tokens, tokens) if number else (batch, 1, 1, tokens)
            trial[candidate.mask] = _mask(random, shape)
        yield trial


def _telling_spread(candidate: Candidate) -> float:
    """Of inputs whose attention is neither flat nor all on one token, where errors would hide."""
    if candidate.node.op_type != "Attention":
        return 1.0
    packed = numpy_helper.to_array(candidate.weights[0])
    queries, keys, _ = (float(np.linalg.norm(part)) for part in np.array_split(packed, 3, axis=1))
    return math.sqrt(packed.shape[1] / 3 / (queries * keys or 1))


def _mask(random: np.random.Generator, shape: tuple[int, ...]) -> _Floats:
    """Soft values and holes, and among several rows one that hides every token."""
    mask = random.normal(0, 1, shape).astype(np.float32)
    mask[random.random(shape) < 0.3] = _LOWEST
    rows = mask.reshape(-1, shape[-1])
    rows[1:2] = _LOWEST
    return mask


def _widened(candidate: Candidate, trial: _Values) -> _Values:
    """The trial as the fused node itself receives it."""
    feeds = {name: trial[name] for name in candidate.inputs}
    if candidate.mask:
        mask = trial[candidate.mask]
        square = np.broadcast_to(mask, (*mask.shape[:2], mask.shape[3], mask.shape[3]))
        feeds[candidate.widened_mask] = np.ascontiguousarray(square)
    return feeds


def _fused_model(original: Original, candidate: Candidate, trial: _Values) -> bytes:
    nodes = [*candidate.widening(), candidate.node]
    return _model(original, nodes, trial, candidate.outputs, candidate.weights)


def _model(
    original: Original,
    nodes: Iterable[NodeProto],
    trial: _Values,
    outputs: Iterable[str],
    weights: Iterable[TensorProto],
) -> bytes:
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * array.ndim)
        for name, array in trial.items()
    ]
    return bytes(original.model_of(nodes, inputs, outputs, weights).SerializeToString())


def _run_on_cpu(original: Original, model: bytes, trials: Iterable[_Values]) -> list[_Floats]:
    """Every output of every trial, with none of the runtime's own rewriting."""
    settings = runtime.load().SessionOptions()
    entries = loading.weights_folder_entry(original.source)
    config = SessionConfig(intra_threads=1, inter_threads=1, mem_arena=False, entries=entries)
    loading.apply_settings(settings, Options(optimization="none"), config)
    with closing(NativeSession(model, settings, [(CPU_RUNTIME_NAME, {})])) as session:
        names = [name for name, _, _ in session.outputs]
        return [output for trial in trials for output in session.run(names, trial)]


def _agree(found: Sequence[_Floats], expected: Sequence[_Floats], tolerance: float) -> bool:
    return all(
        ours.shape == theirs.shape
        and np.abs(ours - theirs).max(initial=0) <= tolerance * np.abs(theirs).max(initial=0)
        for ours, theirs in zip(found, expected, strict=True)
    )
