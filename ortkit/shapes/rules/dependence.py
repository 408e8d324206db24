"""Which operators let the contents of an input decide the shape of an output."""

from collections.abc import Sequence

from ortkit.model.flow import RANDOM_OPERATORS
from ortkit.shapes.value import Value

_BY_EVERY_INPUT = """BlackmanWindow ConstantOfShape HammingWindow HannWindow ImageDecoder
    MelWeightMatrix NonMaxSuppression NonZero Range StringNormalizer StringSplit Unique"""
_BY_LATER_INPUTS = """AffineGrid CenterCropPad Col2Im Compress DFT Expand MaxUnpool OneHot Pad
    Reshape Resize STFT SequenceAt Slice Split SplitToSequence Squeeze Tile TopK Unsqueeze
    Upsample"""
_DECIDING = {
    **dict.fromkeys(_BY_EVERY_INPUT.split(), slice(None)),
    **dict.fromkeys(_BY_LATER_INPUTS.split(), slice(1, None)),
    "If": slice(1),
    "Loop": slice(2),
}


def sizing_inputs(op_type: str) -> slice:
    return _DECIDING.get("Slice" if op_type.startswith("Reduce") else op_type, slice(0))


def is_sized_by_values(op_type: str, inputs: Sequence[Value | None]) -> bool:
    return any(value.is_fed for value in inputs[sizing_inputs(op_type)] if value)


def is_fed(op_type: str, inputs: Sequence[Value | None]) -> bool:
    """Whether the outputs' contents depend on those of the model's inputs, or on chance."""
    if op_type in ("Shape", "Size"):
        return any(value.varies for value in inputs if value)
    return op_type in RANDOM_OPERATORS or any(value.is_fed for value in inputs if value)
