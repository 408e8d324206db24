"""Operators that combine the items along an axis: matrix products, reductions and softmax."""

from functools import partial

from ortkit.ops.record import CONTRIB, EVERY_SLOT, LATER_SLOTS, Op, Trait

ONE_SCALE = "takes one scale from all the rows of a batch"
_WIDE = Trait.REDUCES | Trait.NEEDS_FLOAT32

_product = partial(Op, traits=Trait.PRODUCT, shape="layout.matmul", batched=(0, 1))
_fused = partial(_product, domain=CONTRIB, dtype=0)
_integer = partial(_product, batching="sums.quantized_matmul")
_linear = partial(_integer, weight=3, batched=(0, 3))
_packed = partial(_fused, traits=Trait.PACKED_PRODUCT, batching="layers.last_axis", batched=(0,))
_same = partial(Op, traits=Trait.SAME_SHAPE, domain=CONTRIB, shape="layout.same", dtype=0)
_reduction = partial(Op, traits=Trait.REDUCES, sized_by=LATER_SLOTS, batching="sums.reduction")

OPS = [
    _product("MatMul", batching="sums.matmul"),
    Op("Gemm", Trait.PRODUCT, batching="sums.gemm", batched=EVERY_SLOT),
    Op("Einsum", Trait.COSTLY, shape="layout.einsum", batching="sums.einsum", batched=EVERY_SLOT),
    _fused(
        "FusedMatMul TransposeMatMul",
        shape="contrib.fused_matmul",
        batching="sums.matmul",
        floats=(0, 1),
    ),
    _fused("FusedGemm", shape="contrib.gemm", batching="sums.gemm", batched=EVERY_SLOT),
    _fused("GemmFastGelu", batching="layers.last_axis", batched=(0,)),
    _fused("DynamicQuantizeMatMul", traits=Trait.PRODUCT | Trait.QUANTISES, couples_rows=ONE_SCALE),
    Op("DynamicQuantizeLinear", Trait.SAME_SHAPE | Trait.QUANTISES, couples_rows=ONE_SCALE),
    _integer("MatMulInteger"),
    _integer("MatMulIntegerToFloat", domain=CONTRIB, zero_point=4, dtype=2),
    _linear("QLinearMatMul", operands=(0, 3)),
    _linear("QGemm", domain=CONTRIB, shape="contrib.quantized_gemm", dtype=0),
    _packed("MatMulNBits", shape="contrib.packed_matmul"),
    _packed("MatMulBnb4", shape="contrib.bnb4_matmul"),
    _reduction("ReduceL1 ReduceSum", batching="sums.summation"),
    _reduction("ReduceL2 ReduceSumSquare", traits=_WIDE, batching="sums.summation"),
    _reduction("ReduceProd", traits=_WIDE),
    _reduction("ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin"),
    _reduction("GlobalAveragePool ReduceMean", traits=Trait.REDUCES | Trait.AVERAGES),
    _reduction("ArgMax ArgMin GlobalLpPool GlobalMaxPool"),
    _reduction("TopK", shape="layout.top_k", batching="layers.one_axis"),
    Op("Hardmax LogSoftmax Softmax", Trait.SAME_SHAPE | Trait.SATURATES, batching="sums.softmax"),
    Op("CumSum", Trait.SAME_SHAPE | Trait.NEEDS_FLOAT32, batching="sums.running_sum", on_host=(1,)),
    Op("Det", batching="layers.last_two_axes"),
    _same("QLinearSoftmax", batching="layers.from_axis"),
    _same("BiasSoftmax Inverse"),
]
