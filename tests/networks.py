"""Small float32 networks whose precision can be lowered, and samples for them."""

from itertools import pairwise

import numpy as np

from graphs import model, node, tensor


def mlp(widths=(64, 96, 96, 64), *, output="embedding", fragile=None, opset=17):
    """Layer `fragile` gives the small difference of two large sums, which rounding swamps."""
    random, nodes, weights, value = np.random.default_rng(0), [], {}, "x"
    for layer, shape in enumerate(pairwise(widths)):
        matrix = random.normal(0, shape[0] ** -0.5, shape)
        if layer == fragile:
            large = random.normal(0, 300, shape)
            matrix = np.concatenate([matrix + large, -large])
            nodes.append(node("Concat", [value, value], [value := f"twice{layer}"], axis=1))
        weights[f"w{layer}"] = matrix.astype(np.float32)
        weights[f"b{layer}"] = random.normal(0, 0.1, shape[1]).astype(np.float32)
        nodes.append(node("MatMul", [value, f"w{layer}"], [f"product{layer}"]))
        nodes.append(node("Add", [f"product{layer}", f"b{layer}"], [f"sum{layer}"]))
        nodes.append(node("Tanh", [f"sum{layer}"], [value := f"tanh{layer}"]))
    nodes[-1] = node("Identity", nodes[-1].input, [output])
    inputs, outputs = [tensor("x", ["n", widths[0]])], [tensor(output, ["n", widths[-1]])]
    return model(nodes, inputs, outputs, weights, opset=opset)


def convnet(opset=17):
    """A normalised stem, a pooling, a residual block, and a depthwise layer with a ceiling."""
    random, weights = np.random.default_rng(0), {}

    def conv(value, name, shape, **attributes):
        spread = np.prod(shape[1:]) ** -0.5
        weights[f"{name}_w"] = random.normal(0, spread, shape).astype(np.float32)
        weights[f"{name}_b"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
        pads = [shape[2] // 2] * 4
        return node("Conv", [value, f"{name}_w", f"{name}_b"], [name], pads=pads, **attributes)

    statistics = ["gain", "shift", "mean", "variance"]
    weights |= {name: random.uniform(0.5, 1.5, 16).astype(np.float32) for name in statistics}
    weights |= {"zero": np.float32(0), "ceiling": np.float32(2)}
    clip = node("Clip", ["depthwise", "zero", "ceiling"], ["features"])
    nodes = [
        conv("x", "stem", (16, 3, 3, 3)),
        node("BatchNormalization", ["stem", *statistics], ["normal"]),
        node("Relu", ["normal"], ["active"]),
        node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        conv("pooled", "inner", (16, 16, 1, 1)),
        node("Add", ["inner", "pooled"], ["joined"]),
        node("Relu", ["joined"], ["block"]),
        conv("block", "depthwise", (16, 1, 3, 3), group=16),
        clip if opset > 10 else node("Clip", ["depthwise"], ["features"], min=0.0, max=2.0),
    ]
    inputs, outputs = [tensor("x", ["n", 3, 8, 8])], [tensor("features", ["n", 16, 4, 4])]
    return model(nodes, inputs, outputs, weights, opset=opset)


def samples(count, shape=(1, 64), seed=1):
    random = np.random.default_rng(seed)
    return [{"x": random.normal(size=shape).astype(np.float32)} for _ in range(count)]


def sentences(count, seed=1):
    """For `encoders.encoder`."""
    random = np.random.default_rng(seed)
    rows = (random.integers(0, 50, (1, random.integers(3, 40)), np.int64) for _ in range(count))
    return [{"ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]
