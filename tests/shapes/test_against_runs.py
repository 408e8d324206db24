"""Inference against what really happens, on graphs that nobody chose."""

import copy

import numpy as np
import onnx
import pytest
from onnx.helper import make_tensor_value_info, tensor_dtype_to_np_dtype
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from node_cases import node_cases
from random_graphs import RandomGraph
from real_shapes import infer, observer, optimised, sizes_in, verdict, verdicts

REFUSALS = (runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException)


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_graphs_are_never_wrong_and_mostly_known(seeds):
    counts = {"right": 0, "unknown": 0}
    for seed in seeds:
        graph = RandomGraph(seed)
        for shapes, values, sizes in runs_of(graph):
            found = verdicts(shapes, {name: values.get(name) for name in graph.shapes}, sizes)
            assert not verdicts(shapes, values, sizes)["wrong"], (seed, sizes)
            counts = {name: count + len(found[name]) for name, count in counts.items()}
    assert counts["right"] > counts["unknown"]


def runs_of(graph):
    """Runs at various sizes, each with the symbolic answer and then with the concrete one."""
    model = graph.model()
    run, symbolic = observer(model), infer(model)
    for _ in range(6):
        sizes = {name: graph.pick(size, size, 0, 1, 2, 5) for name, size in graph.sizes.items()}
        feeds = graph.feeds(sizes, n=graph.pick(1, 1, 0, 2, -1))
        try:
            values = run(feeds)
        except REFUSALS:
            continue
        arrays = {**graph.weights, **feeds, **values}
        if not any(breaks_the_standard(node, arrays) for node in model.graph.node):
            yield symbolic, values, sizes
        yield infer(model, {name: array.shape for name, array in feeds.items()}), values, {}


def breaks_the_standard(node, arrays):
    """The runtime lets these two pass on empty tensors. Formulas do not describe such runs."""
    attributes = {each.name: each.i for each in node.attribute}
    if node.op_type == "Concat":
        others = {tuple(np.delete(arrays[name].shape, attributes["axis"])) for name in node.input}
        return len(others) > 1
    return attributes.get("allowzero") and {0, -1} <= set(arrays[node.input[1]])


@pytest.mark.slow
def test_no_node_test_is_wrong_with_symbolic_dims_or_fed_arguments():
    for case in node_cases():
        for model, sizes in variants(case.model):
            shapes = infer(model)
            for output in model.graph.output:
                dtype = tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
                expected = case.expected[output.name]
                assert verdict(shapes[output.name], expected, dtype, sizes) != "wrong", case.name


def variants(model):
    """The model; with each dim symbolic in turn, if it is one node; and with nothing constant."""
    yield model, {}
    for each in model.graph.input if len(model.graph.node) == 1 else ():
        for dim in each.type.tensor_type.shape.dim:
            size, dim.dim_param = dim.dim_value, "n"
            yield model, {"n": size}
            dim.dim_value = size
    fed = copy.deepcopy(model)
    fed.ir_version = max(fed.ir_version, 4)
    for weight in fed.graph.initializer:
        fed.graph.input.append(make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    yield fed, {}


@pytest.mark.download
@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_every_value_of_minilm_is_a_formula(hub_model, tmp_path, file, optimise):
    model = onnx.load(hub_model(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}"))
    model = optimised(model, tmp_path / "optimised.onnx") if optimise else model
    feeds = {each.name: np.ones((3, 7), np.int64) for each in model.graph.input}
    found = verdicts(infer(model), observer(model)(feeds), sizes_in(model, feeds))
    assert (found["unknown"], found["wrong"]) == ([], [])
