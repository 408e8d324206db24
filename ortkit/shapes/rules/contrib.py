"""Operators that stand for a whole layer or a whole model. Most are the runtime's own."""

from __future__ import annotations

from dataclasses import replace

from onnx import TensorProto

from ortkit.shapes.formula import Dim, UndecidedError, product
from ortkit.shapes.rules import layout, windows
from ortkit.shapes.rules.call import Call, Dims, ShapeRule
from ortkit.shapes.value import Value, tensor

_FLOAT = TensorProto.FLOAT


def _in_either_layout(rule: ShapeRule, channels_last: int = 0) -> ShapeRule:
    def shapes(call: Call) -> list[Dims]:
        if not call.get("channels_last", channels_last):
            return list(rule(call))
        batch, *sizes, channels = call.shape()
        moved = Value(shape=(batch, channels, *sizes))
        results = rule(replace(call, inputs=[moved, *call.inputs[1:]]))
        return [[shape[0], *shape[2:], shape[1]] for shape in results]

    return shapes


conv = _in_either_layout(windows.conv)
pool = _in_either_layout(windows.pool)
channels_last_pool = _in_either_layout(windows.pool, channels_last=1)
global_pool = _in_either_layout(windows.global_pool)


def layer_norm(call: Call) -> list[Value]:
    shape, axis = call.shape(), call.axis(-1)
    statistic = tensor(call.get("stash_type", _FLOAT), [*shape[:axis], *[1] * (len(shape) - axis)])
    return [tensor(call.input(1).element, shape), statistic, statistic]


def skip_layer_norm(call: Call) -> list[Value]:
    output = tensor(call.input(0).element, call.shape())
    return [output, Value(_FLOAT), Value(_FLOAT), output]


def embed_layer_norm(call: Call) -> list[Dims | Value]:
    batch, length = call.shape()
    output = [batch, length, call.shape(2)[1]]
    return [output, tensor(TensorProto.INT32, [batch]), output]


def fused_matmul(call: Call) -> list[Dims]:
    def arranged(shape: list[Dim], side: str) -> list[Dim]:
        if len(shape) > 2 and call.get(f"transBatch{side}"):
            shape = [*shape[1:-1], shape[0], shape[-1]]
        return [*shape[:-2], *shape[-2:][::-1]] if call.get(f"trans{side}") else shape

    return [layout.matmul_shape(arranged(call.shape(0), "A"), arranged(call.shape(1), "B"))]


def gemm(call: Call) -> list[Dims]:
    rows = call.shape(0)[1 if call.get("transA") else 0]
    return [[rows, call.shape(1)[0 if call.get("transB") else 1]]]


def quantized_gemm(call: Call) -> list[Value]:
    return [tensor(call.input(8).element if call.has(8) else _FLOAT, *gemm(call.select(0, 3)))]


def packed_matmul(call: Call) -> list[Dims]:
    return [[*call.shape()[:-1], call.attributes["N"]]]


def bnb4_matmul(call: Call) -> list[Dims]:
    return [[*call.shape()[:-1], call.attributes["N" if call.get("transB", 1) else "K"]]]


def packed_gather(call: Call) -> list[Dims]:
    table = call.shape()
    if call.input(0).element == TensorProto.UINT8:  # several items share each byte
        table[-1] *= 8 // call.get("bits", 4)
    axis = range(len(table))[call.get("gather_axis", 0)]
    return [[*table[:axis], *call.shape(1), *table[axis + 1 :]]]


def projected_attention(call: Call) -> list[Dims]:
    batch, length, _ = call.shape()
    sizes = call.get("qkv_hidden_sizes")
    return [[batch, length, sizes[2] if sizes else call.shape(1)[1] // 3]]


def multi_head_attention(call: Call) -> list[Dims]:
    query = call.shape()
    if len(query) == 5:  # query, key and value packed together
        return [[*query[:2], query[2] * query[4]]]
    value = call.shape(2) if call.has(2) else query
    return [[*query[:2], value[2] if len(value) == 3 else value[1] * value[3]]]


def group_query_attention(call: Call) -> list[Dims | Value]:
    batch, length, width = call.shape()
    heads, shared = call.attributes["num_heads"], call.attributes["kv_num_heads"]
    if not call.has(1):  # query, key and value packed together
        width = width // (heads + 2 * shared) * heads
    # The length of the cache depends on whether the caller shares one buffer with the past.
    caches = [
        tensor(call.input(past).element, [batch, shared, None, None])
        for past in (3, 4)
        if call.has(3)
    ]
    return [[batch, length, width], *caches]


def quantized_lstm(call: Call) -> list[Dims]:
    length, batch, _ = call.shape()
    state = [call.shape(1)[0], batch, call.attributes["hidden_size"]]
    return [[length, *state], state, state]


def quantized_concat(call: Call) -> list[Dims]:
    return layout.concat(call.select(*range(2, len(call.inputs), 3)))


def quantize(call: Call) -> list[Value]:
    return [tensor(call.input(2).element if call.has(2) else TensorProto.UINT8, call.shape())]


def to_blocks(call: Call) -> list[Dims]:
    shape = call.shape()
    sizes = shape[1:-1] if call.get("channels_last") else shape[2:]
    return [[shape[0], None, *sizes]]  # channels are padded to the processor's vector width


def from_blocks(call: Call) -> list[Dims]:
    (batch, _, *sizes), channels = call.shape(), call.attributes["channels"]
    return [[batch, *sizes, channels] if call.get("channels_last") else [batch, channels, *sizes]]


def upsample_blocks(call: Call) -> list[Dims]:
    return [[a * b for a, b in zip(call.shape(), call.attributes["scales"], strict=True)]]


def attention(call: Call) -> list[Dims]:
    """Where a dim is symbolic, onnx's own rule computes as if it were 0."""
    batch, heads, length, _ = _by_head(call, 0, "q_num_heads")
    _, shared, seen, key_width = _by_head(call, 1, "kv_num_heads")
    width = _by_head(call, 2, "kv_num_heads")[3]
    total = seen + (call.shape(4)[2] if call.has(4) else 0)
    is_flat = len(call.shape()) == 3
    return [
        [batch, length, heads * width] if is_flat else [batch, heads, length, width],
        [batch, shared, total, key_width],
        [batch, shared, total, width],
        [batch, heads, length, total],
    ]


def _by_head(call: Call, index: int, attribute: str) -> list[Dim]:
    if len(shape := call.shape(index)) == 4:
        return shape
    (batch, length, width), heads = shape, call.attributes[attribute]
    return [batch, heads, length, width // heads]


def _rows(call: Call) -> Dim:
    if len(shape := call.shape()) not in (1, 2):
        raise UndecidedError("its input is neither a row nor a table")
    return product(shape[:-1])


def regression(call: Call) -> list[Dims]:
    return [[_rows(call), call.get("n_targets") or call.get("targets", 1)]]


def tree_classifier(call: Call) -> list[Dims]:
    labels = call.get("classlabels_int64s") or call.attributes["classlabels_strings"]
    return [[_rows(call)], [_rows(call), len(labels)]]


def features(call: Call) -> list[Dims]:
    return [[*(call.shape()[:-1] or [1]), product(call.shape(1))]]


def svm_classifier(call: Call) -> list[Dims]:
    return [[_rows(call)], [_rows(call), None]]
