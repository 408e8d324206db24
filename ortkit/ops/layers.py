"""Convolutions, pools, normalisations, recurrent layers and classical models."""

from functools import partial

from ortkit.ops.record import CONTRIB, EVERY_SLOT, LATER_SLOTS, ML, Op, Trait, ValueUse
from ortkit.ops.reductions import ONE_SCALE

_CHANNEL_NORM = Trait.SAME_SHAPE | Trait.CHANNEL_NORM
_LAYER_NORM = Trait.SAME_SHAPE | Trait.LAYER_NORM

_conv = partial(Op, traits=Trait.CONVOLUTION, shape="windows.conv", batching="layers.windows")
_linear_conv = partial(_conv, weight=3, bias=8, operands=(0, 3))
_rows = partial(Op, batching="layers.row_by_row")
_fused = partial(_rows, domain=CONTRIB, dtype=0)
_blocked = partial(Op, domain="com.microsoft.nchwc", dtype=0)
_same = partial(Op, traits=Trait.SAME_SHAPE, shape="layout.same", dtype=0)
_norm = partial(Op, traits=_LAYER_NORM | Trait.BROADCASTS, batching="layers.from_axis")
_skip_norm = partial(
    _fused,
    traits=_LAYER_NORM,
    weight=2,
    shape="contrib.skip_layer_norm",
    batching="layers.last_axis",
    batched=(0, 1),
)
_resize = partial(
    Op, sized_by=LATER_SLOTS, shape="windows.resize", batching="layers.resize", batch_sizes=(3,)
)
_recurrent = partial(Op, traits=Trait.RECURRENT, uses={4: ValueUse.LENGTH}, state={1: 5})
_cell = partial(_recurrent, on_host=(4,), batching="layers.recurrent", batched=(0, 4, 5, 6))
_model = partial(_rows, domain=ML)

OPS = [
    _conv("Conv", bias=2),
    _conv("ConvInteger"),
    _conv("FusedConv", domain=CONTRIB, bias=2, dtype=0),
    _linear_conv("QLinearConv"),
    _linear_conv("QLinearConv", domain=CONTRIB, shape="contrib.conv", dtype=7),
    _rows("ConvTranspose", Trait.TRANSPOSED_CONVOLUTION, bias=2, shape="windows.conv_transpose"),
    Op("DeformConv", Trait.COSTLY, shape="windows.conv"),
    Op("AveragePool LpPool MaxPool", Trait.POOL, shape="windows.pool", batching="layers.windows"),
    _fused("NhwcMaxPool", shape="contrib.channels_last_pool"),
    _fused("QLinearAveragePool", shape="contrib.pool"),
    _fused("QLinearGlobalAveragePool", shape="contrib.global_pool"),
    _blocked("Conv", shape="windows.conv"),
    _blocked("AveragePool MaxPool", shape="windows.pool"),
    _blocked("GlobalAveragePool GlobalMaxPool", shape="windows.global_pool"),
    _blocked("ReorderInput", shape="contrib.to_blocks"),
    _blocked("ReorderOutput", shape="contrib.from_blocks"),
    _blocked("Upsample", shape="contrib.upsample_blocks"),
    _resize("Resize", uses={2: ValueUse.POSITIVE, 3: ValueUse.SHAPE}),
    _resize("Upsample"),
    Op("RoiAlign", Trait.NEEDS_FLOAT32),
    _rows("GridSample", Trait.NEEDS_FLOAT32, batched=(0, 1)),
    _rows("Col2Im STFT", sized_by=LATER_SLOTS),
    _rows("TfIdfVectorizer"),
    Op("DFT", sized_by=LATER_SLOTS, shape="windows.fourier"),
    Op("BatchNormalization", _CHANNEL_NORM, batching="layers.batch_norm"),
    _rows("InstanceNormalization", _CHANNEL_NORM),
    _same("GroupNormalization", batching="layers.row_by_row"),
    _same("GroupNorm", domain=CONTRIB, batching="layers.row_by_row"),
    _same("MeanVarianceNormalization", batching="layers.listed_axes"),
    Op("LRN", Trait.SAME_SHAPE, batching="layers.channels"),
    Op("LpNormalization", Trait.SAME_SHAPE, batching="layers.one_axis"),
    _norm("LayerNormalization", bias=2, shape="contrib.layer_norm", dtype=1),
    _norm("SimplifiedLayerNormalization", shape="layout.same", dtype=1),
    _norm("RMSNormalization"),
    _skip_norm("SkipLayerNormalization", bias=3),
    _skip_norm("SkipSimplifiedLayerNormalization"),
    _cell("RNN", gates=1),
    _cell("GRU", gates=3),
    _cell("LSTM", gates=4, state={1: 5, 2: 6}),
    _recurrent(
        "DynamicQuantizeLSTM",
        domain=CONTRIB,
        gates=4,
        state={1: 5, 2: 6},
        shape="contrib.quantized_lstm",
        dtype=0,
        couples_rows=ONE_SCALE,
    ),
    Op("CausalConvWithState LinearAttention", Trait.COSTLY, state={1: 3}),
    Op("CausalConvWithState LinearAttention", Trait.COSTLY, domain=CONTRIB, state={1: 3}),
    Op("GatedDeltaNet", Trait.COSTLY, domain=CONTRIB, state={1: 6}),
    Op(
        """AttnLSTM ConvTransposeWithDynamicPads DecoderAttention DynamicSparseAttention
        FusedMatMulActivation GemmFloat8 LongformerAttention MatMulBlockQuantizedFp4Weight
        MatMulBlockQuantizedFp8Weight MatMulFpQ4 MatMulInteger16 MatMulNBitsMlp MatMulNBitsQLoRA
        MatMulNBitsQkv MatMulPacked MoE MoEPacked NhwcConv NhwcFusedConv PackedAttention
        PackedMultiHeadAttention PagedAttention QMoE QOrderedAttention QOrderedLongformerAttention
        QOrderedMatMul SparsePagedAttention SparseToDenseMatMul VarlenCausalConvWithState
        WordConvEmbedding""",
        Trait.COSTLY,
        domain=CONTRIB,
    ),
    _same("Imputer", domain=ML, batching="layers.last_axis"),
    _same("Normalizer Scaler", domain=ML, dtype="FLOAT", batching="layers.last_axis"),
    _model("ZipMap"),
    _model("LinearClassifier TreeEnsemble", Trait.COSTLY),
    _model(
        "LinearRegressor SVMRegressor TreeEnsembleRegressor",
        Trait.COSTLY,
        shape="contrib.regression",
        dtype="FLOAT",
    ),
    _model("SVMClassifier", Trait.COSTLY, shape="contrib.svm_classifier"),
    _model("TreeEnsembleClassifier", Trait.COSTLY, shape="contrib.tree_classifier"),
    _model("FeatureVectorizer", batched=EVERY_SLOT),
]
