"""Operators that rearrange, pick or generate items, and those that hold other graphs."""

from functools import partial

from ortkit.ops.record import CONTRIB, EVERY_SLOT, LATER_SLOTS, ML, Op, Trait, ValueUse

_PERMUTES = Trait.MOVES | Trait.PERMUTES
_RESHAPES = _PERMUTES | Trait.RESHAPES
_IDENTITY = _RESHAPES | Trait.SAME_SHAPE | Trait.ELEMENTWISE | Trait.CONVERTS
_PADS_ROWS = "pads every row to the longest of a batch"

_sized = partial(Op, sized_by=LATER_SLOTS)
_moves = partial(_sized, traits=Trait.MOVES)
_reshape = partial(_sized, traits=_RESHAPES, batching="layout.reshape")
_shaped = partial(_moves, uses={1: ValueUse.SHAPE}, batch_sizes=(1,))
_indexed = partial(Op, uses={1: ValueUse.INDEX})
_gather = partial(_indexed, tables={1: 0}, batched=(0, 1))
_source = partial(Op, sized_by=EVERY_SLOT, batched=())

OPS = [
    Op("Identity", _IDENTITY, batching="elementwise.identity"),
    _shaped("Reshape", traits=_RESHAPES, shape="layout.reshape", batching="layout.reshape"),
    _reshape("Flatten", shape="layout.flatten"),
    _reshape("Squeeze", shape="layout.squeeze"),
    _reshape("Unsqueeze"),
    Op("Transpose", _PERMUTES, batching="layout.transpose"),
    Op("DepthToSpace", shape="layout.depth_to_space", batching="layers.row_by_row"),
    Op("SpaceToDepth", shape="layout.space_to_depth", batching="layers.row_by_row"),
    Op("ReverseSequence", Trait.MOVES, uses={1: ValueUse.LENGTH}),
    _shaped("Expand", shape="layout.expand", batching="layout.expand"),
    _moves("Tile", shape="layout.tile", batching="layout.tile", batch_sizes=(1,)),
    _moves("Slice", shape="slicing.sliced", batching="indexing.sliced", batch_sizes=(1, 2)),
    _moves("Split", shape="layout.split", batching="layout.split"),
    _moves("Compress"),
    _sized("Pad", shape="layout.pad", batching="layout.pad"),
    _sized("OneHot", shape="layout.one_hot", batching="indexing.one_hot"),
    _sized("AffineGrid CenterCropPad MaxUnpool SequenceAt SplitToSequence"),
    _sized("Pad", domain=CONTRIB),
    Op("Concat", shape="layout.concat", batching="layout.concat", batched=EVERY_SLOT),
    Op(
        "QLinearConcat",
        domain=CONTRIB,
        shape="contrib.quantized_concat",
        dtype=1,
        batching="layout.quantized_concat",
        batched=EVERY_SLOT[2::3],
    ),
    Op("Trilu", batching="layout.triangle", on_host=(1,)),
    Op(
        "Trilu",
        domain=CONTRIB,
        shape="layout.same",
        dtype=0,
        batching="layout.triangle",
        on_host=(1,),
    ),
    _gather("Gather", Trait.MOVES | Trait.LOOKS_UP, batching="indexing.gather"),
    _gather("GatherElements", Trait.MOVES | Trait.LOOKS_UP, batching="indexing.gather_elements"),
    _gather("GatherND", Trait.MOVES, shape="layout.gather_nd", batching="indexing.gather_nd"),
    _gather("GatherND", Trait.MOVES, domain=CONTRIB),
    _gather(
        "GatherBlockQuantized",
        Trait.LOOKS_UP,
        domain=CONTRIB,
        axis_attribute="gather_axis",
        shape="contrib.packed_gather",
        dtype=2,
        batching="indexing.gather",
    ),
    _indexed("ScatterElements", Trait.OVERWRITES, batching="indexing.scatter", batched=EVERY_SLOT),
    _indexed("ScatterND", Trait.OVERWRITES),
    Op("TensorScatter", Trait.OVERWRITES),
    Op("OneHotEncoder", domain=ML, batching="indexing.one_hot"),
    Op(
        "ArrayFeatureExtractor",
        domain=ML,
        shape="contrib.features",
        batching="indexing.extract_features",
        batched=(0, 1),
    ),
    Op("Shape Size", Trait.READS_SHAPE),
    _source("ConstantOfShape", shape="layout.filled", batching="layout.filled", batch_sizes=(0,)),
    _source(
        "Range",
        Trait.NEEDS_FLOAT32,
        uses={1: ValueUse.LENGTH},
        shape="layout.arange",
        batching="indexing.arange",
        batch_sizes=(1,),
    ),
    _source("NonZero", shape="layout.non_zero"),
    _source("BlackmanWindow HammingWindow HannWindow MelWeightMatrix"),
    _source("ImageDecoder NonMaxSuppression StringNormalizer Unique"),
    _source("Range Unique", domain=CONTRIB),
    _source("StringSplit", couples_rows=_PADS_ROWS),
    Op("Tokenizer", domain=CONTRIB, couples_rows=_PADS_ROWS),
    Op("SequenceErase", on_host=(1,)),
    Op("SequenceInsert", on_host=(2,)),
    # The walks themselves read a constant, and go into the graph that a node holds.
    Op("Constant Scan SequenceMap"),
    Op("If", sized_by=(0,)),
    Op("Loop", sized_by=(0, 1)),
]
