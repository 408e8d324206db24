"""Seeded values that suit each role."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.roles import Role
from ortkit.analysis.usage import ValueUse

_Made = tuple[Any, str]  # values that broadcast to the shape, and their description

# Stop (exclusive) for ids whose table was not found: inside any vocabulary, then any table.
_FALLBACK_ID_STOPS = (100, 10, 2, 1)
_USUAL_RATE, _USUAL_SIZE = 16000, 16
_WORDS_PER_TEXT = 8
_WORDS = ("the", "a", "good", "small", "model", "river", "runs", "reads", "over", "night", "city")

# The roles that get one value throughout: the values to try, in order, and their description.
_CONSTANTS: dict[Role, tuple[tuple[float, ...], str]] = {
    Role.SEGMENTS: ((0,), "zeros: every token is in the first segment"),
    Role.MASK: ((1,), "a mask of ones: nothing is hidden"),
    Role.PADDING: ((0,), "a mask of zeros: nothing is hidden"),
    Role.STATE: ((0,), "zeros: a fresh recurrent state"),
    Role.THRESHOLD: ((0.5,), "a threshold of 0.5"),
    Role.TIMESTEP: ((1,), "a timestep of 1, which every schedule has"),
    Role.SAMPLE_RATE: ((_USUAL_RATE, 8000, 22050, 24000, 44100, 48000), "a sample rate of {} Hz"),
    Role.LIMIT: ((_USUAL_SIZE, 128, 1), "a limit, set to {}"),
    Role.SETTING: ((1, 0, 2, 16), "a setting, set to {}"),
}
# How many sets of values a role has for the search to try, where it has several.
VARIANTS = {
    Role.IDS: len(_FALLBACK_ID_STOPS),
    **{role: len(values) for role, (values, _) in _CONSTANTS.items()},
    **dict.fromkeys((Role.FLAG, Role.SCALE, Role.LENGTH, Role.SHAPE, Role.NUMBERS, Role.TEXT), 2),
}


@dataclass(frozen=True)
class ValueSpec:
    """All that the values of one input depend on. The subject is the input that it describes."""

    port: Port
    shape: tuple[int, ...]
    rng: np.random.Generator
    variant: int
    past: int
    subject: str
    subject_shape: tuple[int, ...]
    extents: tuple[int, ...]


def generate(role: Role, spec: ValueSpec) -> tuple[NDArray[Any], str]:
    """Values for an input, and a few words on what they are."""
    values, description = _settled(role, spec) or _measured(role, spec) or _random(role, spec)
    if isinstance(values, int) and spec.port.category == "int":
        values = min(values, _largest_whole(spec.port))
    array = np.empty(spec.shape, spec.port.dtype)
    array[...] = values
    return array, description


def _settled(role: Role, spec: ValueSpec) -> _Made | None:
    """For a role whose values depend on no other input, and are not random."""
    contents = spec.port.usage.contents
    if role in _CONSTANTS:
        values, description = _CONSTANTS[role]
        if role is Role.SAMPLE_RATE:  # the rates that the graph tests for come first
            tested = (rate for rate in contents.compared_with if rate >= 1000)
            values = (*sorted(tested, key=lambda rate: rate != _USUAL_RATE), *values)
        return values[spec.variant], description.format(values[spec.variant])
    if role is Role.POSITIONS:
        positions = spec.past + np.arange(math.prod(spec.shape[-1:])).reshape(spec.shape[-1:])
        if indices := contents.indices:
            positions = np.clip(positions, indices.start, indices.stop - 1)
        return positions, f"positions counting up from {spec.past}"
    if role is Role.FLAG:
        value = (spec.past > 0) == (spec.variant == 0)  # with a past, take the branch that uses it
        return value, f"a flag, set to {str(value).lower()}"
    if role is Role.SCALE:
        is_half = spec.variant and spec.port.category == "float"
        return (0.5, "a scale of 0.5") if is_half else (1, "ones: a neutral scale")
    return None


def _measured(role: Role, spec: ValueSpec) -> _Made | None:
    """For a role whose values state the size of the subject."""
    length, past = sum(spec.extents[-1:]), spec.past
    match role:
        case Role.LENGTH if spec.variant or not spec.extents:
            size = min((size for size in spec.subject_shape if size > 1), default=_USUAL_SIZE)
            return size, f"{size}, a length that fits every dim"
        case Role.LENGTH if mentions(spec.port.name, "total"):
            return past + length, "the number of past and new tokens"
        case Role.LENGTH:
            return length, f"{length}, the length of {spec.subject}"
        case Role.PAST_LENGTH:
            return past, f"{past}, the length of the past"
        case Role.LAST_POSITION:
            return past + length - 1, "the position of the last token"
        case Role.OFFSETS:
            [rows] = spec.shape
            return np.arange(rows) * length // rows, f"offsets that share out {spec.subject} evenly"
        case Role.IMAGE_SIZE:
            height, width = spec.extents[-2:] if len(spec.extents) > 1 else (224, 224)
            sides = np.resize((height, width, 1), spec.shape[-1:])
            return sides, f"the image's size, {height} by {width}"
        case Role.SHAPE if spec.variant or not spec.subject_shape or len(spec.shape) > 1:
            return _USUAL_SIZE, f"a shape, {_USUAL_SIZE} along each dim"
        case Role.SHAPE:
            count = math.prod(spec.shape)
            padded = ((1,) * count + spec.subject_shape)[-count:]
            return np.resize(padded, spec.shape), f"a shape, taken from {spec.subject}"
    return None


def _random(role: Role, spec: ValueSpec) -> _Made:
    port, shape, rng = spec.port, spec.shape, spec.rng
    is_int, keys = port.category == "int", port.usage.contents.keys
    if role is Role.CATEGORY and port.kind != "map":
        picks = np.array(keys, object)[rng.integers(len(keys), size=shape)]
        return picks, f"random picks from the model's {len(keys)} categories"
    if port.category == "text":
        return _text(spec)
    if role in (Role.CACHE, Role.EMBEDDING):
        what = "random past keys or values" if role is Role.CACHE else "small random vectors"
        return rng.standard_normal(shape, np.float32) * 0.1, what
    if role is Role.PIXELS and is_int:
        stop = min(256, _largest_whole(port) + 1)
        return rng.integers(stop, size=shape, dtype=np.uint8), "random pixels"
    if role is Role.WAVEFORM:
        full_scale = min(_largest_whole(port), 1 << 15) if is_int else 1
        floor = 0 if port.dtype.kind == "u" else 0.5
        return (rng.random(shape, np.float32) - floor) * (full_scale / 2), "white noise, as sound"
    if role is Role.IDS or is_int:
        return _ids(spec)
    what = f"random {'pixels' if role is Role.PIXELS else 'numbers'} from 0 to 1"
    return (1, "ones") if spec.variant else (rng.random(shape, np.float32), what)


def _ids(spec: ValueSpec) -> _Made:
    indices = spec.port.usage.contents.indices
    first = int(ValueUse.POSITIVE in spec.port.usage.contents.uses)  # never divide by zero
    fallback = range(first, first + _FALLBACK_ID_STOPS[spec.variant])
    if indices and spec.variant == 0:
        why = "the size of the table that they index"
    else:
        indices, why = (indices or fallback)[: len(fallback)], "a range that most tables cover"
    stop = min(indices.stop, _largest_whole(spec.port) + 1)
    ids = spec.rng.integers(min(indices.start, stop - 1), stop, spec.shape)
    return ids, f"random ids below {stop}, {why}"


def _text(spec: ValueSpec) -> _Made:
    if spec.variant:
        digits = spec.rng.integers(10, size=spec.shape)
        return np.asarray(digits).astype(str), "random digits, as text"
    words = spec.rng.choice(_WORDS, (math.prod(spec.shape), _WORDS_PER_TEXT))
    texts = np.array([" ".join(row) for row in words], object).reshape(spec.shape)
    return texts, "short random sentences"


def _largest_whole(port: Port) -> int:
    """The largest number up to which the dtype holds every whole number."""
    if port.category == "int":
        return int(port.limits.max)
    return 1 << (int(port.limits.nmant) + 1)
