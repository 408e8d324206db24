"""What an input is for, judged by the graph, then by its name, then by its rank and dtype."""

from enum import Enum, auto

from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.usage import AxisUse, ValueUse


class Role(Enum):
    IDS = auto()
    SEGMENTS = auto()
    POSITIONS = auto()
    MASK = auto()
    PADDING = auto()  # an inverted mask: true where there is padding
    LENGTH = auto()
    LAST_POSITION = auto()
    PAST_LENGTH = auto()
    OFFSETS = auto()  # where each row starts, in an input that holds them end to end
    CACHE = auto()
    STATE = auto()
    FLAG = auto()
    SAMPLE_RATE = auto()
    SCALE = auto()
    THRESHOLD = auto()
    TIMESTEP = auto()
    IMAGE_SIZE = auto()
    SHAPE = auto()
    LIMIT = auto()
    SETTING = auto()
    CATEGORY = auto()
    PIXELS = auto()
    WAVEFORM = auto()
    EMBEDDING = auto()
    TEXT = auto()
    NUMBERS = auto()
    WEIGHTS = auto()


# Inputs that annotate another input, element for element.
COMPANIONS = frozenset({Role.MASK, Role.PADDING, Role.SEGMENTS, Role.POSITIONS})
# Inputs that hold the data itself, and not a setting or an annotation.
PAYLOADS = frozenset(
    {Role.IDS, Role.PIXELS, Role.WAVEFORM, Role.EMBEDDING, Role.TEXT, Role.CATEGORY, Role.NUMBERS}
)

_INT, _FLOAT = ("int",), ("float",)
_NUMBER, _ANY = ("int", "float"), ("int", "float", "bool")
_ANY_RANK = range(64)
_LENGTH = "len|lens|length|lengths|seqlens?"

# (role, words of the name, dtype categories, ranks). The first match wins.
_BY_NAME = (
    (Role.FLAG, "use|is|has|do|enable", _ANY, range(2)),
    (Role.PADDING, "pad(ding)? mask|paddings|masked pos", _ANY, _ANY_RANK),
    (Role.PADDING, "(attn|attention) bias|causal mask", _FLOAT, _ANY_RANK),
    (Role.MASK, "masks?", _ANY, _ANY_RANK),
    (Role.SEGMENTS, "token types?|type ids|segments?", _INT, _ANY_RANK),
    (Role.POSITIONS, "positions?|pos ids", _INT, _ANY_RANK),
    (Role.SAMPLE_RATE, "sr|fs|sampl(e|ing) ?rate", _NUMBER, range(2)),
    (Role.IMAGE_SIZE, "(im|img|image|orig|original|target) (sizes?|shape|info)", _NUMBER, (1, 2)),
    (Role.SETTING, "min|beams|return sequences", _INT, range(2)),
    (Role.LIMIT, "max|top ?k|k", _INT, range(2)),
    (Role.PAST_LENGTH, f"(past|cached?|processed).* ({_LENGTH})|offset|start pos", _INT, range(3)),
    (Role.OFFSETS, "offsets", _INT, (1,)),
    (Role.SCALE, "scales?|speed|temperature|penalty|alpha|pace|factor|strength", _NUMBER, range(3)),
    (Role.THRESHOLD, "thresh(old)?|top p|ratio|iou|conf(idence)?", _FLOAT, range(2)),
    (Role.LENGTH, f"{_LENGTH}|num (frames|samples|tokens)", _INT, range(3)),
    (Role.LENGTH, _LENGTH, _FLOAT, range(2)),
    (Role.TIMESTEP, "time ?steps?|t|sigma", _NUMBER, range(2)),
    (Role.CACHE, "past|pkv|kv|(key|value|k|v) cache|cache (key|value|k|v)", _FLOAT, range(3, 6)),
    (Role.EMBEDDING, "hidden states?|embed(s|dings?)?|emb|style|speaker|spk", _FLOAT, _ANY_RANK),
    (Role.STATE, "states?|cached?|hidden|cell|^(initial |init )?[hc][nx]?( in)?$", _FLOAT, (3, 4)),
    (Role.STATE, "states?|cached?", _FLOAT, (5,)),
    (Role.WAVEFORM, "audio|wave?|waveforms?|speech|pcm|signal|input values", _NUMBER, (1, 2)),
    (Role.PIXELS, "images?|img|pixels?", _NUMBER, range(3, 6)),
)
_BY_USE = {
    ValueUse.POSITION: Role.POSITIONS,
    ValueUse.LAST_POSITION: Role.LAST_POSITION,
    ValueUse.LENGTH: Role.LENGTH,
    ValueUse.SHAPE: Role.SHAPE,
}


def find_role(port: Port) -> Role:
    if port.usage.contents.keys:
        return Role.CATEGORY
    if port.category == "text":
        return Role.TEXT
    if port.usage.layout.is_weights:
        return Role.WEIGHTS
    if port.usage.layout.is_state:
        return Role.STATE
    named = _role_by_name(port)
    if port.usage.layout.is_broadcast:
        return named or Role.STATE
    is_fraction = port.category == "float" and ValueUse.FRACTION in port.usage.contents.uses
    if named is Role.LENGTH and is_fraction:
        return Role.SCALE
    # The graph shows that these index a table or bound a range, but only the name says why.
    if named in (Role.SEGMENTS, Role.POSITIONS, Role.PAST_LENGTH, Role.TIMESTEP, Role.LIMIT):
        return named
    return _role_by_graph(port, named) or named or _role_by_type(port)


def _role_by_name(port: Port) -> Role | None:
    for role, pattern, categories, ranks in _BY_NAME:
        if port.category in categories and port.rank in ranks and mentions(port.name, pattern):
            return role
    return None


def _role_by_graph(port: Port, named: Role | None) -> Role | None:
    uses, indices = port.usage.contents.uses, port.usage.contents.indices
    if named and (named in COMPANIONS or named not in PAYLOADS):
        return None
    if indices and port.category != "bool":
        return Role.IDS
    for use, role in _BY_USE.items():
        if use in uses and port.rank <= 2 and port.category == "int":
            return role
    if ValueUse.MASK in uses and port.rank > 1 and not named and not _may_be_ids(port):
        return Role.MASK
    if ValueUse.POSITIVE in uses and port.rank <= 1:
        return Role.SCALE
    return None


def _may_be_ids(port: Port) -> bool:
    return ValueUse.INDEX in port.usage.contents.uses or mentions(port.name, "ids?|tokens?")


def _role_by_type(port: Port) -> Role:
    axis_uses = list(port.usage.layout.uses.values())
    is_single = all(size == 1 for size in port.shape or ())
    if port.category == "bool":
        return Role.FLAG if is_single else Role.MASK
    if AxisUse.SAMPLES in axis_uses:
        return Role.WAVEFORM
    if port.rank >= 4 or (port.rank == 3 and port.dtype.name == "uint8"):
        return Role.PIXELS
    if port.category == "int":
        return Role.SETTING if is_single else Role.IDS
    return Role.SCALE if port.rank == 0 else Role.NUMBERS
