"""What a free dim stands for, judged one input at a time."""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum

from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.roles import COMPANIONS, PAYLOADS, Role
from ortkit.analysis.usage import AxisUse
from ortkit.model.names import meaningful_name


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
    KERNEL = "a side of a kernel"
    PARTS = "parts of one item"
    COUNT = "a count of unknown meaning"


# Kinds along which an input can be cut and still mean the same.
EXTENTS = (Kind.TOKENS, Kind.SAMPLES, Kind.FRAMES, Kind.SIDE, Kind.GRID, Kind.PAST, Kind.COUNT)


class Basis(IntEnum):
    """What a dim's kind was judged by, from the weakest to the strongest."""

    POSITION = 0
    NAME = 1
    STATED = 2  # the model's author called it the batch
    GRAPH = 3


@dataclass(frozen=True)
class Dim:
    """A free dim. One without a name in the model is called INPUT[AXIS]."""

    name: str
    kind: Kind
    basis: Basis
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
_LENGTH_WORDS = "len|length|frames?|time"
_STEP_WORDS = "seq|seqlen|sequence|time|timesteps?|^[tl]$"


def describe_axes(port: Port, role: Role) -> tuple[int | Dim, ...]:
    """An input's fixed sizes and free dims, as far as this one input can tell."""
    axes = [
        size if isinstance(size, int) else _describe_dim(port, role, axis)
        for axis, size in enumerate(port.shape or ())
    ]
    batches = {i: d for i, d in enumerate(axes) if isinstance(d, Dim) and d.kind is Kind.BATCH}
    if any(dim.basis >= Basis.STATED for dim in batches.values()):
        for axis, dim in batches.items():
            if dim.basis < Basis.STATED:  # a guess gives way to a known batch dim
                axes[axis] = replace(dim, kind=_length_kind(port, role), basis=Basis.POSITION)
    return tuple(axes)


def _describe_dim(port: Port, role: Role, axis: int) -> Dim:
    layout, name = port.usage.layout, meaningful_name((port.shape or ())[axis])
    named, use = _kind_by_name(port, role, axis, name), layout.uses.get(axis)
    if use in (None, AxisUse.BATCH) and ("batch" in name.lower() or mentions(name, "bsz?")):
        kind, basis = Kind.BATCH, Basis.STATED
    elif role is Role.WEIGHTS:
        is_kernel = use is AxisUse.KERNEL
        kind, basis = (Kind.KERNEL, Basis.GRAPH) if is_kernel else (Kind.FEATURES, Basis.POSITION)
    elif use and not (use is AxisUse.SPACE and named in (Kind.FEATURES, Kind.CLIP)):
        kind, basis = _kind_by_use(port, role, axis, use), Basis.GRAPH
        if named is Kind.FRAMES and kind in (Kind.SIDE, Kind.GRID):  # a spectrogram, not a picture
            kind, basis = named, Basis.NAME
    elif named:
        kind, basis = named, Basis.NAME
    else:
        kind, basis = _kind_by_position(port, role, axis), Basis.POSITION
    if kind is Kind.BATCH and axis in layout.time_axes:
        # The first layers treat the steps as a batch of frames, and a later one connects them.
        kind, basis = (
            Kind.FRAMES if role is Role.WAVEFORM else _length_kind(port, role),
            Basis.GRAPH,
        )
    demanded = () if kind is Kind.BATCH else layout.sizes.get(axis, ())
    return Dim(port.dim_name(axis), kind, basis, demanded)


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
    follows_length = axis == 1 and mentions(meaningful_name((port.shape or ())[0]), _STEP_WORDS)
    if (axis == 0 or follows_length) and mentions(name, "^[nb]$"):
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
    is_transposed = port.rank == 2 and port.usage.layout.uses.get(0) is AxisUse.FEATURES
    if axis == 0 or is_transposed:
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
    channels = port.usage.layout.sizes.get(channel_axis, (declared,))[0]
    if port.rank > 4 and channels != 3 and _count(port, AxisUse.SPACE) > 2:
        return Kind.GRID
    if port.rank > 4 and axis < port.rank - (3 if channel_axis == port.rank - 1 else 2):
        return Kind.CLIP
    is_latent = isinstance(channels, int) and channels > 3 and port.category == "float"
    return Kind.GRID if is_latent else Kind.SIDE


def _count(port: Port, use: AxisUse, *, free: bool = False) -> int:
    axes = (axis for axis, each in port.usage.layout.uses.items() if each is use)
    return sum(not (free and isinstance((port.shape or ())[axis], int)) for axis in axes)


def _channel_axis(port: Port) -> int:
    shape = port.shape or ()
    for axis, use in port.usage.layout.uses.items():
        if use is AxisUse.FEATURES:
            return axis
    for axis in (port.rank - 3, 1, port.rank - 1):
        if shape[axis] in _CHANNEL_COUNTS:
            return axis
    # Bytes come straight from an image decoder, which puts the channels last.
    return port.rank - 1 if port.dtype.name == "uint8" else port.rank - 3
