"""The operators that the runtime writes into optimised and quantised graphs, against real runs."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import graphs
from graphs import node
from real_shapes import Level, infer, observer, optimised, sizes_in, verdicts

SIZES = {"n": 2, "s": 3, "t": 5, "h": 13, "w": 10}
TEXT = ["n", "s", 32]


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(0, 2, shape).astype(dtype)


def check(model):
    feeds = {}
    for each in model.graph.input:
        declared = each.type.tensor_type
        shape = [SIZES.get(dim.dim_param, dim.dim_value) for dim in declared.shape.dim]
        feeds[each.name] = weights(
            *shape, dtype=onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        )
    found = verdicts(infer(model), observer(model)(feeds), sizes_in(model, feeds))
    assert not found["wrong"]
    assert "y" in found["right"]
    return found


def classifier():
    nodes = [
        node("Conv", ["x", "k1"], ["a"], pads=[1] * 4, strides=[2, 2]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "k2"], ["c"]),
        node("Sigmoid", ["c"], ["d"]),
        node("Mul", ["b", "d"], ["e"]),
        node("Add", ["e", "b"], ["f"]),
        node("MaxPool", ["f"], ["g"], kernel_shape=[2, 2], strides=[2, 2]),
        node("AveragePool", ["g"], ["i"], kernel_shape=[2, 2]),
        node("Concat", ["i", "i"], ["j"], axis=1),
        node("GlobalAveragePool", ["j"], ["k"]),
        node("Flatten", ["k"], ["l"]),
        node("Gemm", ["l", "dense", "bias"], ["m"], transB=1),
        node("LeakyRelu", ["m"], ["o"]),
        node("Softmax", ["o"], ["y"]),
    ]
    shapes = {"k1": (16, 3, 3, 3), "k2": (16, 16, 1, 1), "dense": (5, 32), "bias": (5,)}
    ends = [graphs.tensor("x", ["n", 3, "h", "w"])], [graphs.tensor("y", ["n", 5])]
    return graphs.model(nodes, *ends, {name: weights(*shape) for name, shape in shapes.items()})


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": weights(1, 3, 16, 16)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("level", [Level.ORT_ENABLE_EXTENDED, Level.ORT_ENABLE_ALL])
@pytest.mark.parametrize("form", ["float", "QDQ", "QOperator"])
def test_an_optimised_image_classifier(tmp_path, form, level):
    path = graphs.save(classifier(), tmp_path / "model.onnx")
    if form != "float":
        kinds = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        quantization.quantize_static(
            path, path, OneBatch(), quantization.QuantFormat[form], **kinds
        )
    model = optimised(onnx.load(path), tmp_path / "optimised.onnx", level)
    assert any(each.domain.startswith("com.microsoft") for each in model.graph.node)
    unknown = check(model)["unknown"]
    assert all(
        "ReorderInput" in each.op_type for each in model.graph.node if each.output[0] in unknown
    )


SCALE, ZERO = np.float32(1), np.uint8(0)
BYTES = weights(32, 96, dtype=np.uint8)
BNB4_WEIGHTS = weights(128, dtype=np.uint8), weights(8)
BNB4 = {"K": 32, "N": 8, "block_size": 32, "quant_type": 1}


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("FusedMatMul", [["s", "n", 4], ["n", "t", 4]], {"transBatchA": 1, "transB": 1}),
        ("FusedMatMul", [["n", 4, "s"], [4]], {"transA": 1}),
        ("FusedGemm", [[4, "n"], weights(4, 6)], {"transA": 1, "activation": "Relu"}),
        ("QuickGelu", [TEXT], {}),
        ("DynamicQuantizeMatMul", [TEXT, BYTES, SCALE], {}),
        ("SkipLayerNormalization", [TEXT, TEXT, weights(32)], {}),
        ("SkipSimplifiedLayerNormalization", [TEXT, TEXT, weights(32)], {}),
        ("Attention", [TEXT, weights(32, 96), weights(96)], {"num_heads": 2}),
        (
            "Attention",
            [TEXT, weights(32, 32), weights(32)],
            {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 16]},
        ),
        ("MultiHeadAttention", [TEXT, ["n", "t", 32], ["n", "t", 8]], {"num_heads": 2}),
        ("MultiHeadAttention", [TEXT, ["n", 2, "t", 16], ["n", 2, "t", 16]], {"num_heads": 2}),
        (
            "MatMulNBits",
            [TEXT, weights(8, 1, 16, dtype=np.uint8), weights(8)],
            {"K": 32, "N": 8, "bits": 4, "block_size": 32},
        ),
        ("MatMulBnb4", [TEXT, *BNB4_WEIGHTS], BNB4),
        ("MatMulBnb4", [["n", "s", 8], *BNB4_WEIGHTS], {**BNB4, "transB": 0}),
        (
            "QAttention",
            [weights(2, 3, 32, dtype=np.uint8), BYTES, weights(96), SCALE, SCALE],
            {"num_heads": 2},
        ),
        (
            "QLinearWhere",
            [np.ones((2, 1, 1), bool), BYTES[:, :1], SCALE, ZERO, BYTES[0], *[SCALE, ZERO] * 2],
            {},
        ),
        (
            "GroupQueryAttention",
            [["n", "s", 64], *[None] * 4, np.int32([2, 2]), np.int32(3)],
            {"num_heads": 4, "kv_num_heads": 2},
        ),
        (
            "GatherBlockQuantized",
            [weights(8, 16, dtype=np.uint8), np.int64([[1, 2, 3]]), weights(8, 1)],
            {"block_size": 32},
        ),
        (
            "DynamicQuantizeLSTM",
            [TEXT, BYTES[None], BYTES[None, :24], *[None] * 5, *[SCALE[None], ZERO[None]] * 2],
            {"hidden_size": 24},
        ),
    ],
)
def test_fused_operators(op_type, operands, attributes):
    named = {f"x{index}": operand for index, operand in enumerate(operands)}
    inputs = [graphs.tensor(name, each) for name, each in named.items() if isinstance(each, list)]
    constants = {name: each for name, each in named.items() if hasattr(each, "dtype")}
    names = ["" if each is None else name for name, each in named.items()]
    results = ["y", "keys", "values"] if op_type == "GroupQueryAttention" else ["y"]
    fused = node(op_type, names, results, domain="com.microsoft", **attributes)
    check(graphs.model([fused], inputs, [], constants, domains=["com.microsoft"]))
