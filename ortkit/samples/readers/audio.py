"""Sound: a sample for each file or chunk, as a mono waveform at the model's rate or as features."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ortkit.analysis.dims import Dim
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.memory.dtypes import Array
from ortkit.samples.attempts import STREAMING_CHUNK, plans
from ortkit.samples.overrides import read_overrides
from ortkit.samples.readers.base import Reading, SampleConsumer, Values, as_request, library
from ortkit.samples.readers.processor import Processor, find_processor
from ortkit.samples.refusals import file_errors

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
_TOP_HZ = 8000
_DYNAMIC_RANGE = 8  # in powers of ten
SOUND_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".mp3")

MOST_SECONDS = 1800

_USUAL_RATE = 16000
_BLOCK_VALUES = 1 << 18
_SETTINGS = ("sampling_rate", "feature_size", "padding_side", "return_attention_mask")
_MEL_SETTINGS = ("chunk_length", "hop_length", "n_fft", "n_samples", "nb_max_frames", "mel_filters")

_Loader = tuple[Callable[[Path], Values], str]  # with how it prepares a file


class LogMel:
    """Takes the settings of a WhisperFeatureExtractor, as transformers saves them."""

    def __init__(self, config: Mapping[str, Any], rate: int) -> None:
        self.bands: int = config.get("feature_size", 80)
        self.seconds: int = config.get("chunk_length", 30)
        self._length = self.seconds * rate
        self._hop, self._width = config.get("hop_length", 160), config.get("n_fft", 400)
        mels = np.linspace(
            0, _KNEE_MELS + _MELS_PER_LOG * np.log(_TOP_HZ / _KNEE_HZ), self.bands + 2
        )
        above = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
        hertz = np.fft.rfftfreq(self._width, 1 / rate)
        triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
        self._filters = np.array(
            [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles]
        )

    def __call__(self, sound: Array) -> Array:
        """Bands by frames, of the sound cut or padded to `seconds`."""
        sound = np.pad(sound[: self._length], (0, max(0, self._length - len(sound))))
        centred = np.pad(sound, self._width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self._width)[:: self._hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self._width + 1)[:-1])) ** 2
        # Not a matrix product, whose BLAS threads would go on spinning into the timings.
        levels = np.log10(np.maximum(np.einsum("bf,tf->bt", self._filters, power), 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4, np.float32)


def read_sounds(paths: Sequence[Path], folder: Path, target: SampleConsumer) -> Reading:
    processor = find_processor(target, "feature_extractor", "audio_processor")
    rate = int(processor.settings.get("sampling_rate") or _USUAL_RATE)
    features = next((e for e in target.payloads if len(e.axes) == 3), None)
    if features and processor.family == "Whisper":
        return Reading.of_files(paths, folder, *_log_mels(processor, rate, features))
    return _waveforms(partial(Reading.of_files, paths, folder), processor, rate, target)


def _log_mels(processor: Processor, rate: int, features: Input) -> _Loader:
    processor.refuse_all_but((*_SETTINGS, *_MEL_SETTINGS))
    if processor.settings.get("padding_side", "right") != "right":
        raise processor.refusal("sets 'padding_side'")
    mel = LogMel(processor.settings, rate)

    def load(path: Path) -> Values:
        return {features.name: as_request(mel(_open(path, rate, mel.seconds * rate)), features)}

    how = f"{mel.bands} log-mel bands of {mel.seconds} s at {rate:,} Hz"
    return load, f"sound, as {how}, as {processor.file} says"


def _waveforms(
    of_files: Callable[..., Reading], processor: Processor, rate: int, target: SampleConsumer
) -> Reading:
    config = processor.settings
    is_left = config.get("padding_side") == "left"
    if config.get("feature_size", 1) != 1:
        raise processor.refusal(f"asks for the features of {processor.family!r} ('feature_size')")
    processor.refuse_all_but((*_SETTINGS, "do_normalize", "padding_value"))
    candidates = target.with_role(Role.WAVEFORM) + target.with_role(Role.NUMBERS)
    fitting = (e for e in candidates if len(e.axes) in (1, 2) or e.axes[1:-1] == (1,))
    if (each := next(fitting, None)) is None:
        raise ValueError(
            f"it holds sound, and the model takes {target.describe_inputs()}, not a waveform. "
            "Save the model's features as a folder of .npz files"
        )
    length = each.axes[-1] if isinstance(each.axes[-1], int) else None
    is_integer = each.port.category == "int"
    normalises = bool(config.get("do_normalize", processor.family == "Wav2Vec2")) and not is_integer
    filler = config.get("padding_value") or 0

    def prepare(sound: Array) -> Values:
        values = {e.name: np.array([rate]) for e in target.with_role(Role.SAMPLE_RATE)}
        if normalises:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        if is_integer:
            sound = np.clip(np.round(sound * 32768), -32768, 32767)
        if length:
            edges = (length - len(sound), 0) if is_left else (0, length - len(sound))
            sound = np.pad(sound, edges, constant_values=filler)
            for mask in target.with_role(Role.MASK):
                if mask.axes[-1:] == (length,):
                    heard = np.pad(np.ones(length - sum(edges), bool), edges)
                    values[mask.name] = as_request(heard, mask)
        return {each.name: as_request(sound, each), **values}

    source = f"as {processor.file} says" if "sampling_rate" in config else "by default"
    values = "normalised" if normalises else "as 16-bit integers" if is_integer else "from -1 to 1"
    how = f"sound, in mono at {rate:,} Hz {source}, {values}"
    fitted = how + f", cut or padded to {length} samples" * bool(length)
    files = of_files(lambda path: prepare(_open(path, rate, length)), fitted)
    if not target.with_role(Role.STATE):
        return files
    size = _chunk_size(each, target)
    chunks = partial(_chunks, files, rate, size)
    return Reading(chunks, prepare, f"{how}, in chunks of {size} samples")


def _chunk_size(waveform: Input, target: SampleConsumer) -> int:
    """The length that the model, --dim or --shape sets, or else the usual one."""
    analysis = target.analysis
    plan = next(plans(*read_overrides(target.flags, analysis, target.defaults), analysis))
    is_free = isinstance(axis := waveform.axes[-1], Dim) and plan.is_guessed(axis)
    return STREAMING_CHUNK if is_free else plan.shapes()[waveform.name][-1]


def _chunks(files: Reading, rate: int, size: int) -> Iterator[tuple[str, Array]]:
    """A model that carries state hears a recording a little at a time."""
    for label, path in files.items():
        with file_errors(label):
            sound = _open(path, rate, None)
        for index, chunk in enumerate(np.pad(sound, (0, -len(sound) % size)).reshape(-1, size)):
            yield f"{label} at {index * size / rate:.2f} s", chunk


def _open(path: Path, rate: int, length: int | None) -> Array:
    """In mono at `rate`. Only the first `length` samples are decoded, if that is given."""
    soundfile = library("soundfile", "soundfile", "sound")
    try:
        with path.open("rb") as stored, soundfile.SoundFile(stored) as file:
            seconds = file.frames / file.samplerate
            if length:  # a second more, which the resampler's filter reaches into
                seconds = min(seconds, length / rate + 1)
            elif seconds > MOST_SECONDS:
                raise ValueError(
                    f"it lasts {seconds / 60:,.0f} minutes, and the limit for a model that takes "
                    f"any length is {MOST_SECONDS // 60}. Cut it into the clips that the model sees"
                )
            sound = np.concatenate(list(_blocks(file, math.ceil(seconds * file.samplerate), rate)))
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it cannot be read as sound ({error.error_string})") from error
    if not len(sound):
        raise ValueError("it holds no sound")
    return sound[:length]


def _blocks(file: Any, frames: int, rate: int) -> Iterator[Array]:
    """A block at a time, so that many channels or a high rate take no more memory."""
    stream = None
    if file.samplerate != rate:
        soxr = library("soxr", "soxr", "sound at another rate")
        stream = soxr.ResampleStream(file.samplerate, rate, 1)
    while True:
        block = file.read(min(frames, _BLOCK_VALUES // file.channels), "float32", always_2d=True)
        frames -= len(block)
        mono = block.mean(axis=1)
        yield stream.resample_chunk(mono, last=not len(block)) if stream else mono
        if not len(block):
            return
