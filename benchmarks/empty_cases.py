"""Valid models with valid inputs, for empty_inputs.py to empty."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import graphs
from graphs import node

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
OLDER_OPSETS = (21, 13, 10)  # an operator has another kernel for some of its older versions


class Case(NamedTuple):
    name: str
    operator: str
    model: bytes
    feeds: dict


def all_cases():
    """Each model at several opsets, with its later inputs fed, and with them as weights."""
    cases, seen = [], set()
    for name, model, feeds in (*_node_tests(), *_written()):
        for opset in dict.fromkeys((None, *OLDER_OPSETS)):
            for fed in sorted({1, 3, len(feeds)}):
                kept = dict(list(feeds.items())[:fed])
                variant = _variant(model, feeds, kept, opset)
                if variant and (key := _identity(variant, feeds, kept)) not in seen:
                    seen.add(key)
                    label = f"{name}, opset {opset or 'as written'}"
                    operator = variant.graph.node[-1].op_type
                    cases.append(Case(label, operator, variant.SerializeToString(), kept))
    return cases


def _variant(original, feeds, kept, opset):
    """The model with free dims, or None if it would only repeat another variant."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph, model.ir_version = model.graph, min(max(model.ir_version, 4), 11)
    if opset:
        standard = next((each for each in model.opset_import if not each.domain), None)
        if len(graph.node) > 1 or graph.node[0].domain or standard.version <= opset:
            return None
        if not onnx.defs.has(graph.node[0].op_type, opset):
            return None
        standard.version = opset
    for value in list(graph.input):
        if value.name not in kept:
            graph.initializer.append(numpy_helper.from_array(feeds[value.name], value.name))
            graph.input.remove(value)
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del graph.value_info[:]
    return model


def _identity(model, feeds, kept):
    """Cases that differ only in their values are one case."""
    nodes = tuple(each.SerializeToString() for each in model.graph.node)
    inputs = tuple((name in kept, a.dtype.name, a.shape) for name, a in feeds.items())
    return nodes, inputs, tuple(each.version for each in model.opset_import)


def _node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # building the cases overflows on purpose
        tests = load_model_tests(kind="node")
    for test in tests:
        inputs = test.model.graph.input
        if "_expanded" not in test.name and all(i.type.HasField("tensor_type") for i in inputs):
            arrays = [
                numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
                for v in test.data_sets[0][0]
            ]
            yield test.name, test.model, {i.name: a for i, a in zip(inputs, arrays, strict=True)}


def f(*shape):
    return np.ones(shape, np.float32)


def u8(*shape):
    return np.ones(shape, np.uint8)


def i32(*shape):
    return np.ones(shape, np.int32)


def _single(domain, op_type, *operands, outputs=1, **attributes):
    names = ["" if each is None else f"x{index}" for index, each in enumerate(operands)]
    results = [f"y{index}" for index in range(outputs)]
    nodes = [node(op_type, names, results, domain=domain, **attributes)]
    feeds = {name: each for name, each in zip(names, operands, strict=True) if name}
    return _case(op_type, nodes, feeds, results)


def _case(name, nodes, feeds, results, weights=None):
    inputs = [graphs.tensor(key, array.shape, array.dtype) for key, array in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(result) for result in results]
    return name, graphs.model(nodes, inputs, outputs, weights, domains=[ML, MICROSOFT]), feeds


def _written():
    """What ONNX's tests leave out."""
    return (*_recurrent(), *_classical(), *_transformers(), *_quantised(), *_optimised())


def _recurrent():
    for op_type, gates, states in (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)):
        for direction, ways in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
            weights = f(ways, 5 * gates, 4), f(ways, 5 * gates, 5), f(ways, 10 * gates)
            for rest in ((), (i32(7), *[f(ways, 7, 5)] * states)):
                options = {"hidden_size": 5, "direction": direction, "outputs": 1 + states}
                yield _single("", op_type, f(3, 7, 4), *weights, *rest, **options)
    packed = u8(1, 4, 20), u8(1, 5, 20), *[None] * 5, *[f(1), u8(1)] * 2
    yield _single(MICROSOFT, "DynamicQuantizeLSTM", f(3, 7, 4), *packed, hidden_size=5, outputs=3)


def _classical():
    x, words = f(3, 2), np.array([["a", "b"]] * 3, object)
    linear = {"coefficients": [1.0] * 4, "intercepts": [0.0, 1.0]}
    vectors = {"support_vectors": [1.0] * 4, "coefficients": [1.0, -1.0], "rho": [0.0]}
    vectors |= {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 3.0]}
    tree = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [1, 0, 0]}
    tree |= {"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.5] * 3}
    tree |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 1.0]}
    classes, targets = ({f"{p}_{k}": v for k, v in leaves.items()} for p in ("class", "target"))
    for rows in (x, x[0]):
        for transform in ("NONE", "SOFTMAX", "LOGISTIC"):
            scores = {"post_transform": transform}
            labels = {"classlabels_ints": [0, 1], "outputs": 2, **scores}
            yield _single(ML, "LinearClassifier", rows, **linear, **labels)
            yield _single(ML, "LinearRegressor", rows, **linear, targets=2, **scores)
            yield _single(ML, "SVMClassifier", rows, **vectors, vectors_per_class=[1, 1], **labels)
            yield _single(ML, "SVMRegressor", rows, **vectors, n_supports=2, **scores)
            labels["classlabels_int64s"] = labels.pop("classlabels_ints")
            yield _single(ML, "TreeEnsembleClassifier", rows, **tree, **classes, **labels)
            yield _single(ML, "TreeEnsembleRegressor", rows, **tree, **targets, n_targets=2)
        for each in ([1.0], [1.0, 2.0]):
            yield _single(ML, "Scaler", rows, offset=each, scale=each)
            yield _single(ML, "Imputer", rows, imputed_value_floats=each)
        for norm in ("MAX", "L1", "L2"):
            yield _single(ML, "Normalizer", rows, norm=norm)
        yield _single(ML, "ZipMap", rows, classlabels_int64s=[0, 1])
        yield _single(ML, "FeatureVectorizer", rows, rows, inputdimensions=[2, 2])
        yield _single(ML, "OneHotEncoder", rows, cats_int64s=[0, 1])
    yield _single(ML, "OneHotEncoder", words, cats_strings=["a", "b"])
    yield _single(ML, "CategoryMapper", words, cats_strings=["a"], cats_int64s=[1])
    splitting = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    yield _single(MICROSOFT, "Tokenizer", words, **splitting)
    yield _single(MICROSOFT, "MurmurHash3", words)
    yield _single(MICROSOFT, "CDist", x, f(4, 2))


def _transformers():
    def single(*arguments, **attributes):
        return _single(MICROSOFT, *arguments, **attributes)

    x, other, row, ids = f(3, 5, 32), f(3, 7, 32), f(32), i32(3, 5)
    for op_type in ("Gelu", "FastGelu", "QuickGelu"):
        yield single(op_type, x)
    for op_type in ("BiasGelu", "FastGelu"):
        yield single(op_type, x, row)
    yield single("SkipLayerNormalization", x, x, row, row, row, outputs=4)
    yield single("SkipSimplifiedLayerNormalization", x, x, row, outputs=4)
    yield _single("", "SimplifiedLayerNormalization", x, row)
    tables = f(9, 32), f(11, 32), f(4, 32), row, row
    yield single("EmbedLayerNormalization", ids, ids, *tables, ids, outputs=2)
    yield single("FusedMatMul", x, other, transB=1, alpha=0.5)
    yield single("FusedGemm", f(3, 4), f(4, 6), f(6), activation="Relu")
    for mask in (None, ids, i32(3), i32(3, 5, 5)):
        yield single("Attention", x, f(32, 96), f(96), mask, num_heads=2)
    past = f(2, 3, 2, 7, 16)
    yield single("Attention", x, f(32, 96), f(96), None, past, num_heads=2, outputs=2)
    yield single("QAttention", u8(3, 5, 32), u8(32, 96), f(96), f(), f(), ids, num_heads=2)
    cache = f(3, 2, 7, 16)
    for rest in ((), (f(96),), (None, i32(3, 7)), (None, None, f(3, 2, 5, 7))):
        yield single("MultiHeadAttention", x, other, other, *rest, num_heads=2)
    yield single("MultiHeadAttention", x, cache, cache, num_heads=2)
    yield single("MultiHeadAttention", x, x, x, *[None] * 3, cache, cache, num_heads=2, outputs=3)
    heads, angles = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}, [f(13, 8)] * 2
    lengths = i32(3) * 4, i32() * 5
    for operands in ((f(3, 5, 64), x, x), (f(3, 5, 128), None, None)):
        for past in (None, cache):
            whole = *operands, past, past, *lengths
            yield single("GroupQueryAttention", *whole, **heads)
            yield single("GroupQueryAttention", *whole, *angles, do_rotary=1, **heads)
    for values in (x, f(3, 2, 5, 16)):
        yield single("RotaryEmbedding", values, ids.astype(np.int64), *angles)
    yield single("GroupNorm", f(3, 5, 7, 32), row, row, groups=2, activation=0)
    yield single("MoE", f(3, 32), f(3, 2), f(2, 8, 32), None, f(2, 32, 8), k=1)


def _quantised():
    def single(*arguments, **attributes):
        return _single(MICROSOFT, *arguments, **attributes)

    x, step, matrix = f(3, 5, 32), (f(), u8()), u8(32, 8)
    rows, image = (u8(3, 5, 32), *step), (u8(3, 4, 5, 7), *step)
    yield single("DynamicQuantizeMatMul", x, matrix, *step)
    yield single("MatMulIntegerToFloat", rows[0], matrix, f(), f())
    for level in (0, 4):
        blocks = {"K": 32, "N": 8, "block_size": 32, "accuracy_level": level}
        yield single("MatMulNBits", x, u8(8, 1, 16), f(8), bits=4, **blocks)
    yield single("MatMulBnb4", x, u8(128), f(8), K=32, N=8, block_size=32, quant_type=1)
    ids = np.ones((3, 5), np.int64)
    yield single("GatherBlockQuantized", u8(8, 16), ids, f(8, 1), block_size=32)
    yield single("QuantizeLinear", x, *step)
    yield single("DequantizeLinear", *rows)
    yield single("QGemm", u8(3, 32), *step, matrix, *step, i32(8), *step)
    for op_type in ("QLinearAdd", "QLinearMul"):
        yield single(op_type, *rows, *rows, *step)
    for op_type in ("QLinearSigmoid", "QLinearLeakyRelu"):
        yield single(op_type, *rows, *step)
    yield single("QLinearSoftmax", *rows, *step, opset=13)
    yield single("QLinearConcat", *step, *rows, *rows, axis=1)
    yield single("QLinearWhere", rows[0] > 0, *rows, *rows, *step)
    for last in (0, 1):
        yield single("QLinearGlobalAveragePool", *image, *step, channels_last=last)
        yield single("QLinearAveragePool", *image, *step, kernel_shape=[2, 2], channels_last=last)
    yield single("NhwcMaxPool", image[0], kernel_shape=[2, 2])
    yield _single("", "QLinearConv", *image, u8(6, 4, 3, 3), *step, *step, pads=[1] * 4)


def _optimised():
    """Nodes that the runtime replaces with kernels for its blocked layout, or fuses."""
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    after = [
        node("Relu", ["a"], ["y"]),
        node("MaxPool", ["a"], ["y"], **window),
        node("AveragePool", ["a"], ["y"], **window),
        node("GlobalAveragePool", ["a"], ["y"]),
        node("GlobalMaxPool", ["a"], ["y"]),
        node("Resize", ["a", "", "scales"], ["y"], mode="linear"),
    ]
    for shape, groups in (((16, 16, 3, 3), 1), ((16, 1, 3, 3), 16), ((16, 3, 1, 1), 1)):
        first = node("Conv", ["x", "w"], ["a"], group=groups, pads=[shape[2] // 2] * 4)
        weights = {"w": f(*shape), "scales": np.float32([1, 1, 2, 2])}
        for last in after:
            feeds = {"x": f(2, shape[1] * groups, 5, 7)}
            yield _case(f"Conv and {last.op_type}", [first, last], feeds, ["y"], weights)
    for last in after[1:-1]:
        yield _case(last.op_type, [last], {"a": f(2, 16, 5, 7)}, ["y"])
