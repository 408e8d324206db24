"""The fused operators of a transformer."""

from functools import partial

from ortkit.ops.record import CONTRIB, Op, Trait, ValueUse

_attention = partial(Op, traits=Trait.ATTENTION, domain=CONTRIB)

OPS = [
    Op(
        "Attention",
        Trait.ATTENTION,
        uses={3: ValueUse.MASK},
        state={1: 4, 2: 5},
        shape="contrib.attention",
        batching="attention.standard",
        batched=(0, 1, 2, 3),
    ),
    _attention(
        "Attention",
        uses={3: ValueUse.MASK},
        state={1: 4},
        floats=(0, 1, 2, 4, 5),
        on_host=(6,),
        shape="contrib.projected_attention",
        dtype=0,
        batching="attention.projected",
        batched=(0, 3, 5),
    ),
    _attention(
        "QAttention",
        state={1: 8},
        shape="contrib.projected_attention",
        dtype=2,
        batching="attention.quantized",
        batched=(0, 5),
    ),
    _attention(
        "MultiHeadAttention",
        state={1: 6, 2: 7},
        floats=(0, 1, 2, 3, 5, 6, 7),
        on_host=(8,),
        shape="contrib.multi_head_attention",
        dtype=0,
        batching="attention.multi_head",
        batched=(0, 1, 2, 4, 5),
    ),
    _attention(
        "GroupQueryAttention",
        uses={5: ValueUse.LAST_POSITION, 6: ValueUse.LENGTH},
        state={1: 3, 2: 4},
        floats=(0, 1, 2, 3, 4, 7, 8, 10, 11, 14, 15),
        on_host=(6,),
        shape="contrib.group_query_attention",
        dtype=0,
        batching="attention.group_query",
        batched=(0, 1, 2, 3, 4, 5, 10),
    ),
    _attention("DecoderMaskedMultiHeadAttention", state={1: 5, 2: 6}, on_host=(7, 8)),
    Op("DecoderMaskedSelfAttention", Trait.COSTLY, domain=CONTRIB, on_host=(6, 7)),
    Op("SparseAttention", Trait.COSTLY, domain=CONTRIB, on_host=(7,)),
    Op("RotaryEmbedding", Trait.SAME_SHAPE, uses={3: ValueUse.POSITION}),
    Op(
        "RotaryEmbedding",
        Trait.SAME_SHAPE,
        domain=CONTRIB,
        uses={1: ValueUse.POSITION},
        shape="layout.same",
        dtype=0,
        batching="layers.row_by_row",
        batched=(0, 1),
    ),
    Op(
        "EmbedLayerNormalization",
        Trait.EMBEDDING | Trait.LAYER_NORM,
        domain=CONTRIB,
        weight=5,
        bias=6,
        uses={7: ValueUse.MASK, 8: ValueUse.POSITION},
        tables={0: 2, 1: 4, 8: 3},
        shape="contrib.embed_layer_norm",
        dtype=2,
        batching="attention.embed",
        batched=(0, 1, 7, 8),
    ),
    Op(
        "QEmbedLayerNormalization",
        Trait.EMBEDDING,
        domain=CONTRIB,
        tables={0: 2, 1: 4},
        shape="contrib.embed_layer_norm",
        dtype="FLOAT",
    ),
]
