"""ONNX's node tests, as questions for a shape-inference engine."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

MOST_ITEMS_MADE_CONSTANT = 16


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    expected: dict[str, tuple[int, ...]]


def node_cases():
    """The cases with tensor outputs, their shapes erased and small inputs made constant."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the cases overflows on purpose
        tests = load_model_tests(kind="node")
    return [
        _prepared(test)
        for test in tests
        if all(each.type.HasField("tensor_type") for each in test.model.graph.output)
    ]


def _prepared(test):
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    graph, (inputs, outputs) = model.graph, test.data_sets[0]
    for declared, given in list(zip(graph.input, inputs, strict=True)):
        if declared.type.HasField("tensor_type") and _is_small(array := _array(given)):
            graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
            graph.input.remove(declared)
    del graph.value_info[:]
    for each in graph.output:
        each.type.tensor_type.ClearField("shape")
    expected = {each.name: _array(v).shape for each, v in zip(graph.output, outputs, strict=True)}
    return Case(test.name, model, expected)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _is_small(array):
    return array.dtype.kind in "iuf" and array.ndim <= 1 and array.size <= MOST_ITEMS_MADE_CONSTANT
