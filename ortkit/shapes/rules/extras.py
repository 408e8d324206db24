"""Operators for which onnx has no inference: the runtime's own, and a few standard ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from onnx import TensorProto

from ortkit.shapes.formula import Dim
from ortkit.shapes.rules import layout, models, windows
from ortkit.shapes.rules.call import Call, Dims, ShapeRule
from ortkit.shapes.value import Value, tensor

Rule: TypeAlias = Callable[[Call], list[Value]]
"""Gives the types and shapes of a node's first outputs."""

_FLOAT = TensorProto.FLOAT


def _like(index: int, rule: ShapeRule, *operands: int) -> Rule:
    """Outputs with the type of input `index`, shaped by `rule` applied to `operands`."""

    def outputs(call: Call) -> list[Value]:
        shapes = rule(call.select(*operands) if operands else call)
        return [tensor(call.input(index).element, shape) for shape in shapes]

    return outputs


def _floats(rule: ShapeRule) -> Rule:
    return lambda call: [tensor(_FLOAT, shape) for shape in rule(call)]


def _in_either_layout(rule: ShapeRule, channels_last: int = 0) -> ShapeRule:
    def shapes(call: Call) -> list[Dims]:
        if not call.get("channels_last", channels_last):
            return list(rule(call))
        batch, *sizes, channels = call.shape()
        moved = Value(shape=(batch, channels, *sizes))
        results = rule(replace(call, inputs=[moved, *call.inputs[1:]]))
        return [[shape[0], *shape[2:], shape[1]] for shape in results]

    return shapes


def _comparison(call: Call) -> list[Value]:
    return [tensor(TensorProto.BOOL, *layout.elementwise(call))]


def _layer_norm(call: Call) -> list[Value]:
    shape, axis = call.shape(), call.axis(-1)
    statistic = tensor(call.get("stash_type", _FLOAT), [*shape[:axis], *[1] * (len(shape) - axis)])
    return [tensor(call.input(1).element, shape), statistic, statistic]


def _skip_layer_norm(call: Call) -> list[Value]:
    output = tensor(call.input(0).element, call.shape())
    return [output, Value(_FLOAT), Value(_FLOAT), output]


def _embed_layer_norm(call: Call, element: int = 0) -> list[Value]:
    batch, length = call.shape()
    output = tensor(element or call.input(2).element, [batch, length, call.shape(2)[1]])
    return [output, tensor(TensorProto.INT32, [batch]), output]


def _fused_matmul(call: Call) -> list[Dims]:
    def arranged(shape: list[Dim], side: str) -> list[Dim]:
        if len(shape) > 2 and call.get(f"transBatch{side}"):
            shape = [*shape[1:-1], shape[0], shape[-1]]
        return [*shape[:-2], *shape[-2:][::-1]] if call.get(f"trans{side}") else shape

    return [layout.matmul_shape(arranged(call.shape(0), "A"), arranged(call.shape(1), "B"))]


def _gemm(call: Call) -> list[Dims]:
    rows = call.shape(0)[1 if call.get("transA") else 0]
    return [[rows, call.shape(1)[0 if call.get("transB") else 1]]]


def _quantized_gemm(call: Call) -> list[Value]:
    return [tensor(call.input(8).element if call.has(8) else _FLOAT, *_gemm(call.select(0, 3)))]


def _packed_matmul(call: Call) -> list[Dims]:
    return [[*call.shape()[:-1], call.attributes["N"]]]


def _bnb4_matmul(call: Call) -> list[Dims]:
    return [[*call.shape()[:-1], call.attributes["N" if call.get("transB", 1) else "K"]]]


def _packed_gather(call: Call) -> list[Dims]:
    table = call.shape()
    if call.input(0).element == TensorProto.UINT8:  # several items share each byte
        table[-1] *= 8 // call.get("bits", 4)
    axis = range(len(table))[call.get("gather_axis", 0)]
    return [[*table[:axis], *call.shape(1), *table[axis + 1 :]]]


def _attention(call: Call) -> list[Dims]:
    batch, length, _ = call.shape()
    sizes = call.get("qkv_hidden_sizes")
    return [[batch, length, sizes[2] if sizes else call.shape(1)[1] // 3]]


def _multi_head_attention(call: Call) -> list[Dims]:
    query = call.shape()
    if len(query) == 5:  # query, key and value packed together
        return [[*query[:2], query[2] * query[4]]]
    value = call.shape(2) if call.has(2) else query
    return [[*query[:2], value[2] if len(value) == 3 else value[1] * value[3]]]


def _group_query_attention(call: Call) -> list[Dims]:
    batch, length, width = call.shape()
    heads, shared = call.attributes["num_heads"], call.attributes["kv_num_heads"]
    if not call.has(1):  # query, key and value packed together
        width = width // (heads + 2 * shared) * heads
    return [[batch, length, width]]


def _quantized_lstm(call: Call) -> list[Dims]:
    length, batch, _ = call.shape()
    state = [call.shape(1)[0], batch, call.attributes["hidden_size"]]
    return [[length, *state], state, state]


def _quantized_concat(call: Call) -> list[Dims]:
    return layout.concat(call.select(*range(2, len(call.inputs), 3)))


def _quantize(call: Call) -> list[Value]:
    return [tensor(call.input(2).element if call.has(2) else TensorProto.UINT8, call.shape())]


def _to_blocks(call: Call) -> list[Dims]:
    shape = call.shape()
    sizes = shape[1:-1] if call.get("channels_last") else shape[2:]
    return [[shape[0], None, *sizes]]  # channels are padded to the processor's vector width


def _from_blocks(call: Call) -> list[Dims]:
    (batch, _, *sizes), channels = call.shape(), call.attributes["channels"]
    return [[batch, *sizes, channels] if call.get("channels_last") else [batch, channels, *sizes]]


def _upsample_blocks(call: Call) -> list[Dims]:
    return [[a * b for a, b in zip(call.shape(), call.attributes["scales"], strict=True)]]


_same = _like(0, layout.same)
_SAME_SHAPE = """BiasAdd BiasGelu BiasSoftmax FastGelu Gelu Inverse QLinearLeakyRelu QLinearSigmoid
    QLinearSoftmax QuickGelu RotaryEmbedding Trilu GroupNorm"""

RULES: dict[str, dict[str, Rule]] = {
    "": {
        "GreaterOrEqual": _comparison,
        "GroupNormalization": _same,
        "LessOrEqual": _comparison,
        "LayerNormalization": _layer_norm,  # the runtime also uses it before opset 17
        "MeanVarianceNormalization": _same,
        "MemcpyFromHost": _same,
        "MemcpyToHost": _same,
        "SimplifiedLayerNormalization": lambda call: _layer_norm(call)[:1],
    },
    "ai.onnx.ml": {
        "Imputer": _same,
        "LinearRegressor": _floats(models.regression),
        "Normalizer": _floats(layout.same),
        "SVMRegressor": _floats(models.regression),
        "Scaler": _floats(layout.same),
        "TreeEnsembleRegressor": _floats(models.regression),
    },
    "com.microsoft": {
        **dict.fromkeys(_SAME_SHAPE.split(), _same),
        "Attention": _like(0, _attention),
        "DequantizeLinear": _like(1, layout.same),
        "DynamicQuantizeLSTM": _like(0, _quantized_lstm),
        "DynamicQuantizeMatMul": _like(0, layout.matmul),
        "EmbedLayerNormalization": _embed_layer_norm,
        "FusedConv": _like(0, windows.conv),
        "FusedGemm": _like(0, _gemm),
        "FusedMatMul": _like(0, _fused_matmul),
        "GatherBlockQuantized": _like(2, _packed_gather),
        "GemmFastGelu": _like(0, layout.matmul),
        "GroupQueryAttention": _like(0, _group_query_attention),
        "MatMulBnb4": _like(0, _bnb4_matmul),
        "MatMulIntegerToFloat": _like(2, layout.matmul),
        "MatMulNBits": _like(0, _packed_matmul),
        "MultiHeadAttention": _like(0, _multi_head_attention),
        "NhwcMaxPool": _like(0, _in_either_layout(windows.pool, channels_last=1)),
        "QAttention": _like(2, _attention),
        "QEmbedLayerNormalization": lambda call: _embed_layer_norm(call, _FLOAT),
        "QGemm": _quantized_gemm,
        "QLinearAdd": _like(0, layout.elementwise, 0, 3),
        "QLinearAveragePool": _like(0, _in_either_layout(windows.pool)),
        "QLinearConcat": _like(1, _quantized_concat),
        "QLinearConv": _like(7, _in_either_layout(windows.conv), 0, 3),
        "QLinearGlobalAveragePool": _like(0, _in_either_layout(windows.global_pool)),
        "QLinearMul": _like(0, layout.elementwise, 0, 3),
        "QLinearWhere": _like(1, layout.elementwise, 0, 1, 4),
        "QuantizeLinear": _quantize,
        "SkipLayerNormalization": _skip_layer_norm,
        "SkipSimplifiedLayerNormalization": _skip_layer_norm,
        "TransposeMatMul": _like(0, _fused_matmul),
    },
    "com.microsoft.nchwc": {
        "AveragePool": _like(0, windows.pool),
        "Conv": _like(0, windows.conv),
        "GlobalAveragePool": _like(0, windows.global_pool),
        "GlobalMaxPool": _like(0, windows.global_pool),
        "MaxPool": _like(0, windows.pool),
        "ReorderInput": _like(0, _to_blocks),
        "ReorderOutput": _like(0, _from_blocks),
        "Upsample": _like(0, _upsample_blocks),
    },
}
