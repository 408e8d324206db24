"""What a free dim stands for, judged one input at a time."""

from dataclasses import dataclass
from enum import Enum, IntEnum

from ortkit.analysis.demands import AxisUse
from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.roles import COMPANIONS, PAYLOADS, Role


class Kind(Enum):
    """The values are how a guess describes the dim."""

    BATCH = "the batch"
    TOKENS = "a text length"
    PAST = "the length of past keys and values"
    TOTAL = "past plus new tokens"
    SAMPLES = "audio samples"
    FRAMES = "time steps"
    SIDE = "an image side"
    GRID = "a side of a feature map or volume"
    CLIP = "frames of a video"
    CHANNELS = "channels"
    FEATURES = "features"
    PARTS = "parts of one item"
    COUNT = "a count of unknown meaning"


# Kinds along which an input can be cut and still mean the same.
EXTENTS = (Kind.TOKENS, Kind.SAMPLES, Kind.FRAMES, Kind.SIDE, Kind.GRID, Kind.PAST, Kind.COUNT)


class Evidence(IntEnum):
    POSITION = 0
    NAME = 1
    GRAPH = 2
    STATED = 3  # the model's author called it the batch


@dataclass(frozen=True)
class Dim:
    """A free dim. One without a name in the model is called INPUT[AXIS]."""

    name: str
    kind: Kind
    evidence: Evidence
    demanded: tuple[int, ...] = ()  # sizes that fit the graph's weights


_CHANNEL_COUNTS = (1, 2, 3, 4)
_BY_NAME = (
    (Kind.PAST, "past"),
    (Kind.SIDE, "height|width|^[hw]$|(image|img) size"),
    (Kind.CHANNELS, "channels?|^ch?$"),
    (Kind.FEATURES, "features?|feats?|hidden|mels?|bins|heads?|embed(ding)?"),
    (Kind.TOKENS, "seq|seqlen|sequence|tokens?|phonemes?|text|words?|chars?"),
    (Kind.FRAMES, "frames?|time|timesteps?|len|length|^[tl]$"),
    (Kind.PARTS, "choices|codebooks|quantizers|views|crops|tiles|(num|n) images"),
    (Kind.COUNT, "nodes|edges|points|keypoints|boxes|atoms|vertices"),
)
_MADE_UP_NAME = "dynamic axes"  # exporters build these from the name of the input
_LENGTH_WORDS = "len|length|frames?|time"


def describe_dim(port: Port, role: Role, axis: int) -> Dim:
    """The free dim at `axis`, as far as this one input can tell."""
    declared = (port.shape or ())[axis]
    name = declared if isinstance(declared, str) else ""
    meaning = "" if mentions(name, _MADE_UP_NAME) else name
    named = _kind_by_name(port, role, axis, meaning)
    use = port.demands.layout.uses.get(axis)
    if mentions(meaning, "batch|batchsize|bsz?"):
        kind, evidence = Kind.BATCH, Evidence.STATED
    elif use and not (use is AxisUse.SPACE and named in (Kind.FEATURES, Kind.CLIP)):
        kind, evidence = _kind_by_use(port, role, axis, use), Evidence.GRAPH
        if named is Kind.FRAMES and kind in (Kind.SIDE, Kind.GRID):  # a spectrogram, not a picture
            kind, evidence = named, Evidence.NAME
    elif named:
        kind, evidence = named, Evidence.NAME
    else:
        kind, evidence = _kind_by_position(port, role, axis), Evidence.POSITION
    demanded = () if kind is Kind.BATCH else port.demands.layout.sizes.get(axis, ())
    return Dim(name or f"{port.name}[{axis}]", kind, evidence, demanded)


def _kind_by_use(port: Port, role: Role, axis: int, use: AxisUse) -> Kind:
    if use is AxisUse.BATCH:
        return Kind.BATCH
    if use is AxisUse.FEATURES:
        return Kind.CHANNELS if role is Role.PIXELS else Kind.FEATURES
    if use is AxisUse.SAMPLES and role is not Role.IDS:
        return Kind.SAMPLES
    if use is AxisUse.SPACE and (role is Role.PIXELS or _count(port, use, free=True) > 1):
        return _side_kind(port, axis)
    return _length_kind(port, role)


def _kind_by_name(port: Port, role: Role, axis: int, name: str) -> Kind | None:
    if axis == 0 and mentions(name, "^[nb]$"):
        return Kind.BATCH
    if mentions(name, "samples") and (axis > 0 or role is Role.WAVEFORM):
        return Kind.SAMPLES
    kind = next((kind for kind, pattern in _BY_NAME if mentions(name, pattern)), None)
    if kind is Kind.FEATURES and mentions(name, _LENGTH_WORDS):  # as in "mel_length"
        kind = Kind.FRAMES
    if kind is Kind.PARTS and axis == 0 and role is Role.PIXELS:
        return Kind.BATCH
    if kind is Kind.SIDE:
        return _side_kind(port, axis)
    if kind is Kind.FRAMES and role is Role.PIXELS and port.rank > 4:
        return Kind.CLIP
    if kind in (Kind.TOKENS, Kind.FRAMES) and port.rank == 1 and role is Role.LENGTH:
        return Kind.BATCH  # one length for each row
    if kind in (Kind.TOKENS, Kind.FRAMES) and role not in (Role.NUMBERS, Role.PIXELS):
        return _length_kind(port, role)
    return kind


def _kind_by_position(port: Port, role: Role, axis: int) -> Kind:
    shape = port.shape or ()
    if role in (Role.STATE, Role.CACHE):
        return _state_kind(port, role, axis)
    if port.rank == 1:
        return _vector_kind(port, role)
    if role is Role.PIXELS and port.rank == 3 and {shape[0], shape[2]} & set(_CHANNEL_COUNTS):
        return Kind.SIDE  # one image, with no batch dim
    if axis == 0:
        return Kind.BATCH
    if role is Role.PIXELS:
        is_channels = port.rank > 3 and axis == _channel_axis(port)
        return Kind.CHANNELS if is_channels else _side_kind(port, axis)
    if role in (Role.NUMBERS, Role.EMBEDDING) and axis == port.rank - 1:
        return Kind.FRAMES if port.rank > 2 and isinstance(shape[-2], int) else Kind.FEATURES
    return _length_kind(port, role)


def _state_kind(port: Port, role: Role, axis: int) -> Kind:
    """Recurrent state is [layers, batch, size]; a cache is [batch, heads, length, size]."""
    shape = port.shape or ()
    if role is Role.STATE:
        is_batch = axis == (1 if isinstance(shape[0], int) else 0)
        return Kind.BATCH if is_batch else Kind.FEATURES
    if axis == (1 if port.rank == 5 else 0):
        return Kind.BATCH
    is_length = axis == port.rank - 2 or isinstance(shape[-2], int)
    return _length_kind(port, role) if is_length else Kind.FEATURES


def _vector_kind(port: Port, role: Role) -> Kind:
    if role is Role.WAVEFORM:
        return Kind.SAMPLES
    if role in COMPANIONS or mentions(port.name, "tokens?|input ids|phonemes?"):
        return Kind.TOKENS
    return Kind.COUNT if role in (Role.NUMBERS, Role.SHAPE, Role.IMAGE_SIZE) else Kind.BATCH


def _length_kind(port: Port, role: Role) -> Kind:
    if role is Role.CACHE:
        return Kind.TOKENS if mentions(port.name, "encoder|cross") else Kind.PAST
    if role is Role.WAVEFORM:
        return Kind.SAMPLES
    if role in (Role.IDS, Role.EMBEDDING, Role.TEXT) or role in COMPANIONS:
        return Kind.TOKENS
    return Kind.FRAMES if role in PAYLOADS or role is Role.STATE else Kind.COUNT


def _side_kind(port: Port, axis: int) -> Kind:
    if port.rank < 4:
        return Kind.SIDE
    channel_axis = _channel_axis(port)
    declared = (port.shape or ())[channel_axis]
    channels = port.demands.layout.sizes.get(channel_axis, (declared,))[0]
    if port.rank > 4 and channels != 3 and _count(port, AxisUse.SPACE) > 2:
        return Kind.GRID
    if port.rank > 4 and axis < port.rank - (3 if channel_axis == port.rank - 1 else 2):
        return Kind.CLIP
    is_latent = isinstance(channels, int) and channels > 3 and port.category == "float"
    return Kind.GRID if is_latent else Kind.SIDE


def _count(port: Port, use: AxisUse, *, free: bool = False) -> int:
    axes = (axis for axis, each in port.demands.layout.uses.items() if each is use)
    return sum(not (free and isinstance((port.shape or ())[axis], int)) for axis in axes)


def _channel_axis(port: Port) -> int:
    shape = port.shape or ()
    for axis, use in port.demands.layout.uses.items():
        if use is AxisUse.FEATURES:
            return axis
    for axis in (port.rank - 3, 1, port.rank - 1):
        if shape[axis] in _CHANNEL_COUNTS:
            return axis
    # Bytes come straight from an image decoder, which puts the channels last.
    return port.rank - 1 if port.dtype.name == "uint8" else port.rank - 3
