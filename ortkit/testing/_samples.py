"""The suite's data and models. Their numbers are small and whole: exact at any precision."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper, numpy_helper

from ortkit.memory.dtypes import Array, element_of

_WIDTH = 4
_WEIGHTS = np.arange(_WIDTH**2, dtype=np.float32).reshape(_WIDTH, _WIDTH) % 3 - 1
_OPSET, _IR_VERSION = 17, 8  # pinned: onnx's defaults are too new for some runtimes


def rows(count: int = 3, seed: int = 0) -> Array:
    """An input for the models, different for each seed."""
    return np.random.default_rng(seed).integers(1, 25, (count, _WIDTH)).astype(np.float32)


def noise(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Random bits, NaNs included, so that no conversion on the way goes unnoticed."""
    element = element_of(dtype)
    bits = 1 if element.numpy_name == "bool" else min(element.bits, 8)
    count = int(np.prod(shape)) * element.itemsize
    raw = np.random.default_rng(count).integers(0, 2**bits, count, dtype=np.uint8)
    return raw.view(element.dtype).reshape(shape)


@functools.cache
def affine_model() -> bytes:
    nodes = [_node("Mul", "x two", "twice"), _node("Add", "twice one", "y")]
    return _model(nodes, ["y"], {"two": np.float32(2), "one": np.float32(1)})


def affine(x: Array) -> Array:
    return np.asarray(2 * x + 1)


@functools.cache
def forked_model() -> bytes:
    """A model with weights, an intermediate value and two outputs."""
    nodes = [
        _node("MatMul", "x weights", "product"),
        _node("Add", "product one", "shifted"),
        _node("Relu", "shifted", "positive"),
        _node("Neg", "x", "negated"),
    ]
    return _model(nodes, ["positive", "negated"], {"weights": _WEIGHTS, "one": np.float32(1)})


def forked(x: Array) -> dict[str, Array]:
    return {"positive": np.maximum(x @ _WEIGHTS + 1, 0), "negated": -x}


def identity_model(dtype: DTypeLike) -> bytes:
    return _model([_node("Identity", "x", "y")], ["y"], {}, dtype)


def _node(op_type: str, inputs: str, output: str) -> NodeProto:
    return helper.make_node(op_type, inputs.split(), [output])


def _model(
    nodes: Sequence[NodeProto],
    outputs: Sequence[str],
    weights: Mapping[str, Any],
    dtype: DTypeLike = np.float32,
) -> bytes:
    code = element_of(dtype).code
    x, *ports = (helper.make_tensor_value_info(n, code, ["n", _WIDTH]) for n in ("x", *outputs))
    constants = [numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "conformance", [x], ports, constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return bytes(model.SerializeToString())
