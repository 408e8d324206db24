"""Sound: a sample for each file, as a mono waveform at the model's rate or as its features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ortkit.analysis.roles import Role
from ortkit.memory.dtypes import Array
from ortkit.samples.readers.base import (
    Reading,
    SampleConsumer,
    Values,
    as_request,
    file_entries,
    library,
)
from ortkit.samples.readers.images import CONFIG
from ortkit.samples.readers.mel import LogMel

SOUND_SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".mp3")

_USUAL_RATE = 16000


def read_sounds(paths: Sequence[Path], folder: Path, target: SampleConsumer) -> Reading:
    config = target.settings(CONFIG)
    rate = int(config.get("sampling_rate") or _USUAL_RATE)
    features = next((e for e in target.payloads if len(e.axes) == 3), None)
    if features and config.get("feature_extractor_type") == "WhisperFeatureExtractor":
        mel = LogMel(config, rate)
        entries = file_entries(
            paths,
            folder,
            lambda path: {features.name: as_request(mel(_open(path, rate)), features)},
        )
        how = f"{mel.bands} log-mel bands of {mel.seconds} s at {rate:,} Hz, as {CONFIG} says"
        return Reading(entries, f"sound, as {how}")
    candidates = target.with_role(Role.WAVEFORM) + target.with_role(Role.NUMBERS)
    fitting = (e for e in candidates if len(e.axes) in (1, 2) or e.axes[1:-1] == (1,))
    if (each := next(fitting, None)) is None:
        raise ValueError(
            f"it holds sound, and the model takes {target.describe_inputs()}, not a waveform. "
            "Save the model's features as a folder of .npz files"
        )
    length = each.axes[-1] if isinstance(each.axes[-1], int) else None
    is_integer = each.port.category == "int"
    normalises = bool(config.get("do_normalize")) and not is_integer

    def load(path: Path) -> Values:
        sound = _open(path, rate)[:length]
        if normalises:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        if is_integer:
            sound = np.clip(np.round(sound * 32768), -32768, 32767)
        if length:
            sound = np.pad(sound, (0, length - len(sound)))
        rates = {e.name: np.array([rate]) for e in target.with_role(Role.SAMPLE_RATE)}
        return {each.name: as_request(sound, each), **rates}

    source = f"as {CONFIG} says" if "sampling_rate" in config else "by default"
    values = "normalised" if normalises else "as 16-bit integers" if is_integer else "from -1 to 1"
    how = f"sound, in mono at {rate:,} Hz {source}, {values}"
    return Reading(
        file_entries(paths, folder, load),
        how + f", cut or padded to {length} samples" * bool(length),
    )


def _open(path: Path, rate: int) -> Array:
    soundfile = library("soundfile", "soundfile", "sound")
    try:
        with path.open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it cannot be read as sound ({error.error_string})") from error
    if not len(channels):
        raise ValueError("it holds no sound")
    sound: Array = channels.mean(axis=1)
    if own_rate != rate:
        sound = library("soxr", "soxr", "sound at another rate").resample(sound, own_rate, rate)
    return sound
