"""The suite's data and models. Their numbers are small and whole: exact at any precision."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, numpy_helper
from onnx.parser import parse_model

from ortkit.memory.dtypes import Array, element_of

_WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) % 3 - 1


def rows(count: int = 3, seed: int = 0) -> Array:
    """An input for the models, different for each seed."""
    return np.random.default_rng(seed).integers(1, 25, (count, 4)).astype(np.float32)


def noise(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Random bits, NaNs included, so that no conversion on the way goes unnoticed."""
    element = element_of(dtype)
    bits = 1 if element.numpy_name == "bool" else min(element.bits, 8)
    count = int(np.prod(shape)) * element.itemsize
    raw = np.random.default_rng(count).integers(0, 2**bits, count, dtype=np.uint8)
    return raw.view(element.dtype).reshape(shape)


def affine_model(scale: int = 2, count: int | str = "n") -> bytes:
    return _model(f"""affine (float[{count}, 4] x) => (float[{count}, 4] y)
    <float scale = {{{scale}}}, float one = {{1}}> {{
        scaled = Mul(x, scale)
        y = Add(scaled, one)
    }}""")


def affine(x: Array, scale: int = 2) -> Array:
    return np.asarray(scale * x + 1)


def interrupted_model() -> bytes:
    """The affine model, with a node in its middle that changes no positive number."""
    return _model("""interrupted (float[n, 4] x) => (float[n, 4] y)
    <float two = {2}, float one = {1}> {
        twice = Mul(x, two)
        same = Abs(twice)
        y = Add(same, one)
    }""")


def partly_rare_model() -> bytes:
    """Two nodes that every provider has, and then one that few do."""
    return _model("""rare (float[n, 4] x) => (float[n, 3] y)
    <float two = {2}, float one = {1}, bool[4] kept = {1, 0, 1, 1}> {
        twice = Mul(x, two)
        shifted = Add(twice, one)
        y = Compress<axis = 1>(shifted, kept)
    }""")


def partly_rare(x: Array) -> Array:
    return affine(x)[:, [0, 2, 3]]


def forked_model() -> bytes:
    """A model with weights, an intermediate value and two outputs."""
    weights = ", ".join(map(str, _WEIGHTS.flat))
    return _model(f"""forked (float[n, 4] x) => (float[n, 4] positive, float[n, 4] negated)
    <float[4, 4] weights = {{{weights}}}, float one = {{1}}> {{
        product = MatMul(x, weights)
        shifted = Add(product, one)
        positive = Relu(shifted)
        negated = Neg(x)
    }}""")


def save_with_external_weights(path: Path) -> Path:
    """Save the forked model, with its matrix in a file of its own."""
    model = onnx.load_from_string(forked_model())
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(_WEIGHTS, "weights"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    return path


def forked(x: Array) -> dict[str, Array]:
    return {"positive": np.maximum(x @ _WEIGHTS + 1, 0), "negated": -x}


def identity_model(dtype: DTypeLike) -> bytes:
    return _one_node(dtype, "Identity(x)")


def doubling_model(dtype: DTypeLike) -> bytes:
    return _one_node(dtype, "Add(x, x)")


def _one_node(dtype: DTypeLike, call: str) -> bytes:
    name = TensorProto.DataType.Name(element_of(dtype).code).lower()
    return _model(f"single ({name}[n, 4] x) => ({name}[n, 4] y) {{ y = {call} }}")


def _model(graph: str) -> bytes:
    # The versions are pinned: onnx's defaults are too new for some runtimes.
    model = parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    return bytes(model.SerializeToString())
