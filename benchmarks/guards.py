"""What the guards in the graph cost, on a real voice detector and on a model that needs none.

    pip install --no-deps silero-vad==5.1.2
    python benchmarks/guards.py

Both sides are ortkit sessions on one thread, whose CPU time is taken. The plain one is loaded
without looking for hazards or limits. Silero VAD is the hard case: a run takes about 0.1 ms, and
its LSTM is inside branches.
"""

import time
from functools import partial
from importlib.metadata import distribution
from unittest import mock

from harness import MINILM, Targets, in_turn, median_ratio

# isort: split
import numpy as np

import ortkit
from ortkit.model.source import locate
from ortkit.model.survey import Survey

engine, targets = ortkit.Engine(), Targets()
LOADS = 6  # two loads of one model can differ by a few percent


def load(path):
    return engine.session(path, provider="cpu", intra_threads=1)


def load_plain(path):
    with mock.patch("ortkit.session.loading.survey", return_value=Survey()):
        return load(path)


def runs(work, path, feeds, calls):
    seconds = {"guarded": [], "plain": []}
    for _ in range(LOADS):
        sessions = {"guarded": load(path), "plain": load_plain(path)}
        sides = {name: partial(session.run, feeds) for name, session in sessions.items()}
        for name, times in in_turn(sides, rounds=50, calls=calls, clock=time.thread_time).items():
            seconds[name] += times
        for session in sessions.values():
            session.close()
    note = f"{np.median(seconds['plain']) * 1e6:.0f} us plain"
    targets.at_most(work, median_ratio(seconds["guarded"], seconds["plain"]), 1.02, note)


def voice_detector():
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    audio = np.random.default_rng(0).standard_normal((1, 576), np.float32)
    feeds = {"input": audio, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    runs("Silero VAD, a run against unguarded", path, feeds, calls=50)


def minilm():
    path = locate(MINILM).path
    names = ("input_ids", "attention_mask", "token_type_ids")
    feeds = dict.fromkeys(names, np.ones((1, 16), np.int64))
    runs("MiniLM, a run against unchecked", path, feeds, calls=1)
    sides = {"guarded": lambda: load(path).close(), "plain": lambda: load_plain(path).close()}
    seconds = in_turn(sides, rounds=30, clock=time.thread_time)
    ratio = median_ratio(seconds["guarded"], seconds["plain"])
    targets.at_most("MiniLM, a load against unchecked", ratio, 1.02)


if __name__ == "__main__":
    voice_detector()
    minilm()
    targets.exit()
