"""Seeded values that suit each role."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ortkit.analysis.ports import Port, mentions
from ortkit.analysis.roles import Role
from ortkit.analysis.usage import ValueUse

_T = TypeVar("_T")
_Made = tuple[Any, str]  # values that broadcast to the shape, and their description

# Stop (exclusive) for ids whose table was not found: inside any vocabulary, then any table.
_FALLBACK_ID_STOPS = (100, 10, 2, 1)
_SAMPLE_RATES = (16000, 8000, 22050, 24000, 44100, 48000)
_SETTINGS = (1, 0, 2, 16)
_LIMITS = (16, 128, 1)
_WORDS_PER_TEXT = 8
_WORDS = ("the", "a", "good", "small", "model", "river", "runs", "reads", "over", "night", "city")

# How many sets of values a role has for the search to try, where it has several.
VARIANTS = {
    Role.IDS: len(_FALLBACK_ID_STOPS),
    Role.SAMPLE_RATE: len(_SAMPLE_RATES),
    Role.SETTING: len(_SETTINGS),
    Role.LIMIT: len(_LIMITS),
    Role.FLAG: 2,
    Role.SCALE: 2,
    Role.LENGTH: 2,
    Role.SHAPE: 2,
    Role.NUMBERS: 2,
    Role.TEXT: 2,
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

    def pick(self, *choices: _T) -> _T:
        return choices[min(self.variant, len(choices) - 1)]

    def uniform(self) -> NDArray[np.float32]:
        return np.asarray(self.rng.random(self.shape, np.float32))

    def along_last_axis(self, values: tuple[int, ...]) -> NDArray[Any]:
        return np.resize(values, self.shape[-1:])


def generate(role: Role, spec: ValueSpec) -> tuple[NDArray[Any], str]:
    """Values for an input, and a few words on what they are."""
    values, description = _MAKERS[role](spec)
    if isinstance(values, int) and spec.port.category == "int":
        values = min(values, _largest_whole(spec.port))
    array = np.empty(spec.shape, spec.port.dtype)
    array[...] = values
    return array, description


def _ids(spec: ValueSpec) -> _Made:
    indices = spec.port.usage.contents.indices
    first = int(ValueUse.POSITIVE in spec.port.usage.contents.uses)  # never divide by zero
    fallback = range(first, first + spec.pick(*_FALLBACK_ID_STOPS))
    if indices and spec.variant == 0:
        why = "the size of the table that they index"
    else:
        indices, why = (indices or fallback)[: len(fallback)], "a range that most tables cover"
    stop = min(indices.stop, _largest_whole(spec.port) + 1)
    ids = spec.rng.integers(min(indices.start, stop - 1), stop, spec.shape)
    return ids, f"random ids below {stop}, {why}"


def _largest_whole(port: Port) -> int:
    """The largest number up to which the dtype holds every whole number."""
    if port.category == "int":
        return int(port.limits.max)
    return 1 << (int(port.limits.nmant) + 1)


def _positions(spec: ValueSpec) -> _Made:
    positions = spec.past + np.arange(math.prod(spec.shape[-1:])).reshape(spec.shape[-1:])
    if indices := spec.port.usage.contents.indices:
        positions = np.clip(positions, indices.start, indices.stop - 1)
    return positions, f"positions counting up from {spec.past}"


def _length(spec: ValueSpec) -> _Made:
    if not spec.extents or spec.variant:
        size = min((size for size in spec.subject_shape if size > 1), default=_LIMITS[0])
        return size, f"{size}, a length that fits every dim"
    if mentions(spec.port.name, "total"):
        return spec.past + spec.extents[-1], "the number of past and new tokens"
    return spec.extents[-1], f"{spec.extents[-1]}, the length of {spec.subject}"


def _last_position(spec: ValueSpec) -> _Made:
    return spec.past + sum(spec.extents[-1:]) - 1, "the position of the last token"


def _offsets(spec: ValueSpec) -> _Made:
    (rows,), total = spec.shape, sum(spec.extents[-1:])
    return np.arange(rows) * total // rows, f"offsets that share out {spec.subject} evenly"


def _image_size(spec: ValueSpec) -> _Made:
    height, width = spec.extents[-2:] if len(spec.extents) > 1 else (224, 224)
    return spec.along_last_axis((height, width, 1)), f"the image's size, {height} by {width}"


def _shape(spec: ValueSpec) -> _Made:
    count = math.prod(spec.shape)
    whole = spec.subject_shape[-count:]
    if spec.variant == 0 and whole and len(spec.shape) < 2:
        padded = (1,) * (count - len(whole)) + whole
        return spec.along_last_axis(padded), f"a shape, taken from {spec.subject}"
    return _LIMITS[0], f"a shape, {_LIMITS[0]} along each dim"


def _flag(spec: ValueSpec) -> _Made:
    value = (spec.past > 0) == (spec.variant == 0)  # with a past, take the branch that uses it
    return value, f"a flag, set to {str(value).lower()}"


def _sample_rate(spec: ValueSpec) -> _Made:
    tested = [rate for rate in spec.port.usage.contents.compared_with if rate >= 1000]
    rate = spec.pick(*sorted(tested, key=lambda rate: rate != _SAMPLE_RATES[0]), *_SAMPLE_RATES)
    return rate, f"a sample rate of {rate} Hz"


def _one_of(values: tuple[int, ...], what: str) -> Callable[[ValueSpec], _Made]:
    return lambda spec: (spec.pick(*values), f"{what}, set to {spec.pick(*values)}")


def _scale(spec: ValueSpec) -> _Made:
    if spec.variant and spec.port.category == "float":
        return 0.5, "a scale of 0.5"
    return 1, "ones: a neutral scale"


def _category(spec: ValueSpec) -> _Made:
    keys = spec.port.usage.contents.keys
    if spec.port.kind == "map":
        return _text(spec) if spec.port.category == "text" else _numbers(spec)
    picks = spec.rng.integers(len(keys), size=spec.shape)
    return np.array(keys, object)[picks], f"random picks from the model's {len(keys)} categories"


def _text(spec: ValueSpec) -> _Made:
    if spec.variant:
        digits = spec.rng.integers(10, size=spec.shape)
        return np.asarray(digits).astype(str), "random digits, as text"
    words = spec.rng.choice(_WORDS, (math.prod(spec.shape), _WORDS_PER_TEXT))
    texts = np.array([" ".join(row) for row in words], object).reshape(spec.shape)
    return texts, "short random sentences"


def _pixels(spec: ValueSpec) -> _Made:
    if spec.port.category == "int":
        stop = min(256, _largest_whole(spec.port) + 1)
        return spec.rng.integers(stop, size=spec.shape, dtype=np.uint8), "random pixels"
    return spec.uniform(), "random pixels from 0 to 1"


def _waveform(spec: ValueSpec) -> _Made:
    full_scale = min(_largest_whole(spec.port), 1 << 15) if spec.port.category == "int" else 1
    floor = 0 if spec.port.dtype.kind == "u" else 0.5
    return (spec.uniform() - floor) * (full_scale / 2), "white noise, as sound"


def _embedding(spec: ValueSpec) -> _Made:
    return spec.rng.standard_normal(spec.shape, np.float32) * 0.1, "small random vectors"


def _numbers(spec: ValueSpec) -> _Made:
    if spec.port.category == "int":
        return _ids(spec)
    if spec.variant:
        return 1, "ones"
    return spec.uniform(), "random numbers from 0 to 1"


_MAKERS: dict[Role, Callable[[ValueSpec], _Made]] = {
    Role.IDS: _ids,
    Role.SEGMENTS: lambda _: (0, "zeros: every token is in the first segment"),
    Role.POSITIONS: _positions,
    Role.MASK: lambda _: (1, "a mask of ones: nothing is hidden"),
    Role.PADDING: lambda _: (0, "a mask of zeros: nothing is hidden"),
    Role.LENGTH: _length,
    Role.LAST_POSITION: _last_position,
    Role.PAST_LENGTH: lambda spec: (spec.past, f"{spec.past}, the length of the past"),
    Role.OFFSETS: _offsets,
    Role.CACHE: lambda spec: (_embedding(spec)[0], "random past keys or values"),
    Role.STATE: lambda _: (0, "zeros: a fresh recurrent state"),
    Role.FLAG: _flag,
    Role.SAMPLE_RATE: _sample_rate,
    Role.SCALE: _scale,
    Role.THRESHOLD: lambda _: (0.5, "a threshold of 0.5"),
    Role.TIMESTEP: lambda _: (1, "a timestep of 1, which every schedule has"),
    Role.IMAGE_SIZE: _image_size,
    Role.SHAPE: _shape,
    Role.LIMIT: _one_of(_LIMITS, "a limit"),
    Role.SETTING: _one_of(_SETTINGS, "a setting"),
    Role.CATEGORY: _category,
    Role.PIXELS: _pixels,
    Role.WAVEFORM: _waveform,
    Role.EMBEDDING: _embedding,
    Role.TEXT: _text,
    Role.NUMBERS: _numbers,
    Role.WEIGHTS: _numbers,
}
