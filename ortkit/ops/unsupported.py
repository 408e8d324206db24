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
        RandomNormalLike RandomUniform RandomUniformLike Scale ScaledTanh Scatter
        SequenceConstruct SequenceEmpty SequenceLength SoftmaxCrossEntropyLoss SwiGLU""",
    ML: """CastMap DictVectorizer""",
    CONTRIB: """BeamSearch BiasDropout BiasSplitGelu BifurcationDetector BitmaskBiasDropout
        BitmaskDropout BranchwiseRMSNorm CDist ComplexMul ComplexMulConj ConvStateReplay
        CropAndResize DequantizeBFP DequantizeWithOrder DynamicTimeWarping EPContext EngramGate
        ExpandDims GatedAdd GatedDeltaNetStateReplay GatedRMSNorm GatedRelativePositionBias
        GatherPacked GemmaRotaryEmbedding GreedySearch GridSample HyperConnectionLowRankMix
        HyperConnectionPostMix HyperConnectionPreMix Irfft IsAllFinite LinearAttentionGate
        MRotaryEmbedding Mamba2Verify MaxpoolWithMask MoEGroupRouter MulInteger MurmurHash3
        NGramHashMapping NGramRepeatBlock PackedSparseAttentionIndexer
        PackedSparseAttentionIndexerMerge QLinearReduceMean QOrderedGelu QOrderedLayerNormalization
        QuantizeBFP QuantizeWithOrder RMSNormRotary ReduceSumInteger RelativePositionBias
        RemovePadding RestorePadding Rfft RouterGateUpProj SampleOp Sampling ScaledSiLU
        SkipGroupNorm Snpe SparseAttentionIndexer SpeculativePrefixCommit SwiGLU TorchEmbedding
        UnfoldTensor VarlenNGramHashMapping WhisperBeamSearch""",
}
