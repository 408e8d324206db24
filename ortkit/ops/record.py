"""What can be said of an operator. An input is known by its slot, which is its position."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, Flag, auto

CONTRIB, ML = "com.microsoft", "ai.onnx.ml"
EVERY_SLOT, LATER_SLOTS = range(2**31), range(1, 2**31)


class Trait(Flag):
    """Each is true of the first output, whatever the node's attributes are."""

    NONE = 0
    SAME_SHAPE = auto()
    """It has the shape of input 0, after any broadcasting. Items may mix, as in a Softmax."""
    ELEMENTWISE = auto()
    """Each item depends only on the items at the same place. The batching proof trusts this."""
    BROADCASTS = auto()  # its inputs are broadcast against each other
    KEEPS_ZERO = auto()  # it gives 0 for 0
    NO_LARGER = auto()  # no item is larger than the sum of the sizes of its operands
    NOT_NEGATIVE = auto()  # no item is below 0
    SATURATES = auto()  # it is far from linear: it flattens out, repeats or is exponential
    REDUCES = auto()  # it combines the items along some axes of input 0
    AVERAGES = auto()  # each item is a mean of items of input 0
    CONVERTS = auto()  # it gives input 0, perhaps in another dtype
    QUANTISES = auto()  # it rounds input 0 to a few bits
    NEEDS_FLOAT32 = auto()  # its sums or coordinates need more range or digits than float16 has
    MOVES = auto()  # each item is an item of input 0
    PERMUTES = auto()  # it holds every item of input 0 once
    RESHAPES = auto()  # it holds them in the same order, too
    LOOKS_UP = auto()  # input 1 indexes one axis of input 0
    OVERWRITES = auto()  # it gives input 0 with some items replaced
    READS_SHAPE = auto()  # it depends on the shape of input 0, and not on its items
    PRODUCT = auto()  # it multiplies input 0 by the matrix in `weight`
    PACKED_PRODUCT = auto()  # the same, but only its attributes give the matrix's shape
    CONVOLUTION = auto()
    TRANSPOSED_CONVOLUTION = auto()
    POOL = auto()
    RECURRENT = auto()  # its inputs are laid out as those of an LSTM
    ATTENTION = auto()
    EMBEDDING = auto()  # it adds the embeddings of tokens to those of their positions
    CHANNEL_NORM = auto()  # its later inputs have one item for each channel
    LAYER_NORM = auto()  # it normalises the last axes, multiplies by `weight` and adds `bias`
    COSTLY = auto()  # it is no product, convolution, recurrence or attention, and works as hard


class ValueUse(Enum):
    """What the items of an input mean."""

    INDEX = auto()
    MASK = auto()
    POSITION = auto()
    LENGTH = auto()
    LAST_POSITION = auto()
    POSITIVE = auto()
    FRACTION = auto()  # of a dim
    SHAPE = auto()


@dataclass(frozen=True)
class Op:
    """The record of an operator. Whatever it leaves out is never assumed."""

    names: str = ""
    """Its type. Operators that are alike share a record, with spaces between their types."""
    traits: Trait = Trait.NONE
    _: KW_ONLY
    domain: str = ""

    weight: int = 1
    """The slot of its matrix, its filters or its gain, if its traits say that it has any."""
    bias: int | None = None
    zero_point: int = 2
    """The slot of input 0's zero point, if it is quantised."""
    uses: Mapping[int, ValueUse] = field(default_factory=dict)
    tables: Mapping[int, int] = field(default_factory=dict)
    """For each slot of indices, the slot of the table whose rows they pick."""
    axis_attribute: str = "axis"
    state: Mapping[int, int] = field(default_factory=dict)
    """For each output that is state, the slot of the input that it continues."""
    gates: int = 0
    floats: Collection[int] = ()
    """The slots that share a float dtype with its outputs. Only needed if onnx has no schema."""
    sized_by: Collection[int] = ()
    """The slots whose items decide the shape of an output."""
    on_host: Collection[int] = ()
    """Further slots that a GPU's kernel reads in host memory."""

    shape: str = ""
    """A function in `ortkit.shapes.rules`, where onnx infers nothing or loses symbolic dims."""
    operands: Collection[int] = ()
    """The slots that the shape rule is given, if there are scales between them."""
    dtype: int | str | None = None
    """The slot whose dtype the outputs have, or a dtype's name. Only needed if onnx infers none."""

    batching: str = ""
    """A function in `ortkit.analysis.coupling.rules`. ELEMENTWISE operators have a default."""
    batched: Collection[int] = (0,)
    """The slots in which that rule allows a batch axis or a padded axis."""
    batch_sizes: Collection[int] = ()
    """The slots in which it allows the size of such an axis, as in the target of a Reshape."""
    couples_rows: str = ""
    """How the operator makes one row's result depend on other rows, if it is known to."""

    def has(self, traits: Trait) -> bool:
        """Whether it has any of these."""
        return bool(self.traits & traits)
