"""Models that are large in weights or in nodes."""

import numpy as np
from onnx import TensorProto

import graphs


def with_huge_weights(folder, layers=3, width=16384):
    """The path of a model with 3 GiB of weights, in a sparse file that takes no room."""
    names = ["x", *(f"v{layer}" for layer in range(1, layers)), "y"]
    nodes = [graphs.node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(layers)]
    model = graphs.model(nodes, [graphs.tensor("x", ["n", width])], [graphs.tensor("y", None)])
    size = 4 * width * width
    for layer in range(layers):
        weight = model.graph.initializer.add(name=f"w{layer}", dims=[width, width])
        weight.data_type, weight.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        for key, value in {
            "location": "weights.bin",
            "offset": layer * size,
            "length": size,
        }.items():
            weight.external_data.add(key=key, value=str(value))
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(layers * size)
    return graphs.save(model, folder / "model.onnx")


def with_blocks(count):
    """BufferCache of five nodes that fold a tensor and restore it by its own shape."""
    nodes = []
    for block in range(count):
        x, shape, flat, mixed, back = (f"{name}{block}" for name in "xsfmb")
        nodes += [
            graphs.node("Shape", [x], [shape]),
            graphs.node("Flatten", [x], [flat], axis=2),
            graphs.node("MatMul", [flat, "w"], [mixed]),
            graphs.node("Reshape", [mixed, shape], [back]),
            graphs.node("Add", [x, back], [f"x{block + 1}"]),
        ]
    ends = [graphs.tensor("x0", ["batch", "length", 8])], [graphs.tensor(f"x{count}", None)]
    return graphs.model(nodes, *ends, {"w": np.eye(8, dtype=np.float32)})
