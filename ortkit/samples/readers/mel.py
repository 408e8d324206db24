"""The log-mel spectrogram that Whisper and its descendants take in place of a waveform."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortkit.memory.dtypes import Array

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
_TOP_HZ = 8000
_DYNAMIC_RANGE = 8  # in powers of ten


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
