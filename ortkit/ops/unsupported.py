"""The operators of the runtime that have no record.

They run as any other does. ortkit knows only the shapes that onnx infers for them, and never merges
requests through them. To teach it one, take its name from here and write its record.
"""

from ortkit.ops.record import CONTRIB, ML

INTERNAL_DOMAINS = ("com.microsoft.dml", "com.ms.internal.nhwc")
"""Providers use these inside a session, and no model file holds them."""

UNSUPPORTED = {
    "": """Affine Bernoulli BitCast ConcatFromSequence Crop CumProd DisentangledAttention_TRT
        DynamicSlice EfficientNMS_TRT EyeLike GRUUnit GivenTensorFill ImageScaler MaxRoiPool
        MultilevelCropAndResize_TRT Multinomial NegativeLogLikelihoodLoss Optional
        OptionalGetElement OptionalHasElement ParametricSoftplus PyramidROIAlign_TRT RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike RoiAlign Scale ScaledTanh Scatter
        SequenceConstruct SequenceEmpty SequenceLength SoftmaxCrossEntropyLoss SwiGLU""",
    ML: """CastMap DictVectorizer""",
    CONTRIB: """AttnLSTM BeamSearch BiasDropout BiasSplitGelu BifurcationDetector BitmaskBiasDropout
        BitmaskDropout BranchwiseRMSNorm CDist ComplexMul ComplexMulConj ConvStateReplay
        ConvTransposeWithDynamicPads CropAndResize DecoderAttention DequantizeBFP
        DequantizeWithOrder DynamicSparseAttention DynamicTimeWarping EPContext EngramGate
        ExpandDims FusedMatMulActivation GatedAdd GatedDeltaNetStateReplay GatedRMSNorm
        GatedRelativePositionBias GatherPacked GemmFloat8 GemmaRotaryEmbedding GreedySearch
        GridSample HyperConnectionLowRankMix HyperConnectionPostMix HyperConnectionPreMix Irfft
        IsAllFinite LinearAttentionGate LongformerAttention MRotaryEmbedding Mamba2Verify
        MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulFpQ4 MatMulInteger16
        MatMulNBitsMlp MatMulNBitsQLoRA MatMulNBitsQkv MatMulPacked MaxpoolWithMask MoE
        MoEGroupRouter MoEPacked MulInteger MurmurHash3 NGramHashMapping NGramRepeatBlock NhwcConv
        NhwcFusedConv PackedAttention PackedMultiHeadAttention PackedSparseAttentionIndexer
        PackedSparseAttentionIndexerMerge PagedAttention QLinearReduceMean QMoE QOrderedAttention
        QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention QOrderedMatMul
        QuantizeBFP QuantizeWithOrder RMSNormRotary ReduceSumInteger RelativePositionBias
        RemovePadding RestorePadding Rfft RouterGateUpProj SampleOp Sampling ScaledSiLU
        SkipGroupNorm Snpe SparseAttentionIndexer SparsePagedAttention SparseToDenseMatMul
        SpeculativePrefixCommit SwiGLU TorchEmbedding UnfoldTensor VarlenCausalConvWithState
        VarlenNGramHashMapping WhisperBeamSearch WordConvEmbedding""",
}
