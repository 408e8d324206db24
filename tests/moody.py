"""A provider on the real CPU whose `mood` option makes it slow, wrong, crash or hang.

Its tuning choices are the moods listed in $MOODS. Tuning runs in other processes, so tests install
it by entry point.
"""

import os
import time
from pathlib import Path

import numpy as np

from ortkit.plugin import ProviderInfo, SessionConfig, TuningChoice, hookimpl

_THREE = np.array(3, np.float32)
_NAP_SECONDS = {"sluggish": 0.004, "dozing": 0.012, "asleep": 0.1}
_LOAD_SECONDS = {"compiles": 3.5, "toils": 1000}


class _Runs:
    """Entered around the load and every run."""

    def __init__(self, mood):
        self.mood, self.count = mood, 0

    def __enter__(self):
        self.count += 1
        if self.mood == "crashes" or (self.mood == "fickle" and _was_here("rival")):
            print("farewell", flush=True)
            os._exit(3)
        if self.mood == "hangs" or (self.mood == "tires" and self.count > 10):
            time.sleep(1000)
        if self.count == 1:
            _load(self.mood)
        if self.mood in _NAP_SECONDS:
            time.sleep(_NAP_SECONDS[self.mood])

    def __exit__(self, *exception):
        pass


def _load(mood):
    end = time.monotonic() + _LOAD_SECONDS.get(mood, 0)
    while time.monotonic() < end:
        pass


def _trace(mood):
    return Path(__file__).with_name(f"{mood}.seen")


def _was_here(mood):
    return _trace(mood).exists()


@hookimpl
def ortkit_provider_info():
    return ProviderInfo(name="moody", runtime_name="CPUExecutionProvider", api_version=1)


@hookimpl
def ortkit_session_config(options):
    mood = options.provider_options.get("mood", "sluggish")
    behaviour = "dozing" if mood == "vain" and _was_here("vain") else mood
    _trace(mood).touch()
    return SessionConfig.from_options(options, guard=_Runs(behaviour), provider_options={"m": mood})


@hookimpl
def ortkit_attach(session_options, config):
    if config.provider_options["m"] == "wrong":
        import onnxruntime

        ortkit_attach.three = onnxruntime.OrtValue.ortvalue_from_numpy(_THREE)
        session_options.add_initializer("two", ortkit_attach.three)


@hookimpl
def ortkit_tuning_choices():
    return [
        TuningChoice({"provider_options": {"mood": mood}}, lowers_precision=mood == "sloppy")
        for mood in os.environ["MOODS"].split()
    ]
