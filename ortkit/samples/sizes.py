"""Realistic sizes for each kind of dim, the likeliest first."""

from collections.abc import Mapping

from ortkit.analysis.dims import EXTENTS, Dim, Kind
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import InputSignature

_USUAL = {
    Kind.BATCH: (1, 2),
    Kind.TOKENS: (64, 32, 16, 77, 128, 256, 384, 512, 8, 1),
    Kind.PAST: (64, 0, 1),
    Kind.SAMPLES: (48000, 16000, 512, 1024, 1536, 256, 32768, 160000, 480000),
    Kind.FRAMES: (256, 128, 100, 3000, 1500, 512, 1024, 64, 32, 16, 1),
    Kind.SIDE: (224, 256, 512, 640, 384, 320, 128, 448, 518, 336, 299, 416, 112, 96, 64, 32, 28),
    Kind.GRID: (64, 32, 128, 96, 16, 224, 256, 14, 8, 7),
    Kind.CLIP: (16, 8, 32, 4, 2, 1),
    Kind.CHANNELS: (3, 1, 4, 2),
    Kind.FEATURES: (128, 80, 64, 256, 384, 512, 768, 1024, 40, 32, 16, 8, 4, 3, 2, 1),
    Kind.KERNEL: (3, 1),
    Kind.PARTS: (4, 8, 2, 1, 3, 9, 12, 16, 32),
    Kind.COUNT: (128, 16, 4, 3, 2, 1),
}
# The smallest sizes to which a slow model's guessed dims are reduced.
SMALLEST_REALISTIC = {
    Kind.TOKENS: 16,
    Kind.SAMPLES: 16000,
    Kind.FRAMES: 64,
    Kind.SIDE: 64,
    Kind.GRID: 16,
}
_STREAMING_CHUNK = 512  # a model that carries state is fed sound a few milliseconds at a time


def candidates(dim: Dim, signature: InputSignature, pinned: Mapping[str, int]) -> dict[int, str]:
    """The sizes to try for `dim`, in order, each with the reason for it."""
    sizes = dict.fromkeys(dim.demanded, "fits the rest of the model")
    alike = {name: pinned[name] for name in pinned if signature.dims[name].kind is dim.kind}
    for name, size in alike.items():
        if _goes_with(dim, name, signature):
            sizes.setdefault(size, f"the same as {name}")
    limit = _length_limit(dim, signature, pinned)
    positions = signature.limits.get(dim.name, signature.max_length)
    for size in _usual(dim, signature):
        if limit is not None and size > limit:
            sizes.setdefault(limit, f"the model has {positions} positions")
        else:
            sizes.setdefault(size, _why_usual(dim, size))
        # Try the size of a like dim second, as the model may need the two to be equal.
        for name in alike if dim.kind not in (Kind.FEATURES, Kind.CHANNELS, Kind.COUNT) else ():
            sizes.setdefault(alike[name], f"the same as {name}")
    return sizes


def halved(size: int) -> int:
    """About half of `size`, as a power of two, which strides and windows divide evenly."""
    return 1 << max(0, (size * 3 // 5).bit_length() - 1)


def _goes_with(dim: Dim, other: str, signature: InputSignature) -> bool:
    """A request has one batch and one past, and an image is square unless it is told otherwise."""
    if dim.kind in (Kind.SIDE, Kind.GRID, Kind.KERNEL):
        return any({dim.name, other} <= {d.name for d in each.dims} for each in signature.inputs)
    return dim.kind in (Kind.BATCH, Kind.PAST)


def _why_usual(dim: Dim, size: int) -> str:
    if size == 1 and dim.kind in EXTENTS:
        return "only 1, as the model rejected more"
    return "one item" if size == 1 and dim.kind is Kind.BATCH else "a usual size"


def _usual(dim: Dim, signature: InputSignature) -> tuple[int, ...]:
    first, *rest = _USUAL[dim.kind]
    if dim.kind is Kind.BATCH:  # another input may have its batch fixed
        leading = (each.axes[0] for each in signature.inputs if len(each.axes) > 1)
        return (first, *(size for size in leading if isinstance(size, int) and size), *rest)
    if dim.kind is Kind.SAMPLES and signature.has(Role.STATE):
        return (_STREAMING_CHUNK, first, *rest)
    if dim.kind is Kind.TOKENS and signature.has(Role.CACHE):  # many take one new token only
        return (first, 1, *rest)
    return (first, *rest)


def _length_limit(dim: Dim, signature: InputSignature, pinned: Mapping[str, int]) -> int | None:
    if signature.max_length is None or dim.kind not in (Kind.TOKENS, Kind.PAST, Kind.FRAMES):
        return None
    # Where it is not known which length the positions are for, every guess stays within them.
    lengths = (each.name for each in signature.of_kind(Kind.TOKENS, Kind.FRAMES))
    limits = signature.limits or dict.fromkeys(lengths, signature.max_length)
    pasts = [each.name for each in signature.of_kind(Kind.PAST)]
    if dim.kind is Kind.PAST:  # past and new tokens share the positions
        left = [most - pinned[name] for name, most in signature.limits.items() if name in pinned]
        return max(0, min(left, default=signature.max_length // 2))
    if (most := limits.get(dim.name)) is None or not pasts:
        return most
    return max(1, most - max((pinned[name] for name in pasts if name in pinned), default=most // 2))
