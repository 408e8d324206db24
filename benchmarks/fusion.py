"""What `fuse=True` gains on MiniLM over the default bare runtime, and what it costs at load.

python benchmarks/fusion.py [another export of MiniLM]
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
from harness import MINILM, Targets, in_turn, median_ratio

import ortkit
from ortkit import runtime
from ortkit.model.source import locate

TARGET_TOKENS = 16


def seconds_to_load(engine: ortkit.Engine, path: str, *, fuse: bool) -> float:
    started = time.perf_counter()
    engine.session(path, provider="cpu", fuse=fuse).close()
    return time.perf_counter() - started


def speed_up(bare, fused: ortkit.Session, tokens: int) -> tuple[float, str]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens), np.int64)
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    sides = {"bare": partial(bare.run, None, feeds), "fused": partial(fused.run, feeds)}
    error = np.abs(sides["bare"]()[0] - sides["fused"]()["last_hidden_state"]).max()
    seconds = in_turn(sides, rounds=20, calls=max(2, 480 // tokens), pause=0.1)
    note = f"{np.median(seconds['fused']) * 1e3:.1f} ms; largest difference {error:.0e}"
    return median_ratio(seconds["bare"], seconds["fused"]), note


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else MINILM
    path, engine, targets = str(locate(model).path), ortkit.Engine(), Targets()
    bare = runtime.load().InferenceSession(path, providers=[runtime.CPU_RUNTIME_NAME])
    for work, fuse in (("plain", False), ("fusing", True), ("from the cache", True)):
        print(f"Load, {work}: {seconds_to_load(engine, path, fuse=fuse):.2f} s")
    fused = engine.session(path, provider="cpu", fuse=True)
    for tokens in (TARGET_TOKENS, 128, 512):
        ratio, note = speed_up(bare, fused, tokens)
        if tokens == TARGET_TOKENS:
            targets.at_least(f"Speed-up at {tokens} tokens", ratio, 1, note)
        else:
            print(f"Speed-up at {tokens} tokens: {ratio:.2f} ({note})")
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ORTKIT_CACHE_DIR"] = cache
        main()
