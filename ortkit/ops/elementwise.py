"""Operators that compute each item from the items at the same place."""

from functools import partial

from ortkit.ops.record import CONTRIB, EVERY_SLOT, ML, Op, Trait, ValueUse

_PLAIN = Trait.ELEMENTWISE | Trait.SAME_SHAPE
_ACTIVATION = _PLAIN | Trait.KEEPS_ZERO | Trait.NO_LARGER
_BINARY = _PLAIN | Trait.BROADCASTS
_CAST = _PLAIN | Trait.CONVERTS
_QUANTIZER = Trait.SAME_SHAPE | Trait.CONVERTS

_binary = partial(Op, traits=_BINARY, shape="layout.elementwise", batched=EVERY_SLOT)
_contrib = partial(Op, domain=CONTRIB, shape="layout.same", dtype=0, batched=EVERY_SLOT)
_quantizer = partial(Op, traits=_QUANTIZER, batching="elementwise.quantize", batched=EVERY_SLOT)

OPS = [
    Op("Abs Acos Acosh BitwiseNot Ceil Cosh Erf Floor IsInf IsNaN Neg Not RegexFullMatch", _PLAIN),
    Op("Shrink Sign Softplus ThresholdedRelu", _PLAIN),
    Op("Cos Exp HardSigmoid Sin Tanh", _PLAIN | Trait.SATURATES),
    Op("Relu", _PLAIN | Trait.NOT_NEGATIVE),
    Op("Sigmoid", _PLAIN | Trait.NOT_NEGATIVE | Trait.SATURATES),
    Op("Log Reciprocal Sqrt", _PLAIN, uses={0: ValueUse.POSITIVE}),
    Op("Asin Atanh Celu Round Selu Sinh Tan", _PLAIN | Trait.KEEPS_ZERO),
    Op("Softsign", _PLAIN | Trait.KEEPS_ZERO | Trait.SATURATES),
    Op("Asinh Atan Gelu HardSwish Mish Swish", _ACTIVATION),
    Op("Elu LeakyRelu", _ACTIVATION, batching="elementwise.leaky"),
    Op("Clip", _PLAIN | Trait.SATURATES, batching="elementwise.clip"),
    Op("Binarizer CategoryMapper LabelEncoder", _PLAIN, domain=ML),
    _contrib("FastGelu Gelu QuickGelu", _ACTIVATION, floats=(0, 1)),
    _contrib("BiasGelu", _PLAIN | Trait.NO_LARGER, floats=(0, 1)),
    _contrib("BiasAdd QLinearLeakyRelu QLinearSigmoid", _PLAIN),
    _binary("Add Max Min Mul Pow StringConcat Sub Sum Where"),
    _binary("And BitShift BitwiseAnd BitwiseOr BitwiseXor Equal Greater Less Or Xor"),
    _binary("GreaterOrEqual LessOrEqual", dtype="BOOL"),
    _binary("Div Mod", uses={1: ValueUse.POSITIVE}),
    _binary("Mean", traits=_BINARY | Trait.NO_LARGER),
    _binary("PRelu", shape="layout.prelu"),
    _binary("QLinearAdd QLinearMul", domain=CONTRIB, operands=(0, 3), dtype=0),
    _binary("QLinearWhere", domain=CONTRIB, operands=(0, 1, 4), dtype=1),
    Op("Cast", _CAST),
    Op("CastLike", _CAST, batching="elementwise.cast_like", batched=(0, 1), batch_sizes=(1,)),
    _quantizer("DequantizeLinear"),
    _quantizer("QuantizeLinear", traits=_QUANTIZER | Trait.QUANTISES),
    _quantizer("DequantizeLinear", domain=CONTRIB, shape="layout.same", dtype=1),
    _quantizer(
        "QuantizeLinear",
        traits=_QUANTIZER | Trait.QUANTISES,
        domain=CONTRIB,
        shape="contrib.quantize",
        dtype=0,
    ),
    Op("Dropout", _PLAIN, shape="layout.dropout", batching="elementwise.dropout", on_host=(1, 2)),
    Op("MemcpyFromHost MemcpyToHost", Trait.SAME_SHAPE, shape="layout.same", dtype=0),
]
