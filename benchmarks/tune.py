"""What `ortkit tune` reaches on MiniLM in 60 s, from an empty cache. Takes about five minutes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import MINILM, Targets, in_turn, median_ratio

import ortkit
from ortkit._util.machine import usable_cores
from ortkit.model.source import locate
from serving import CALLERS, PADDED, SPIN_DOWN, bare_session, check_answers, sentence, sentences

BUDGET = 60


def tuned(model, targets, objective, lengths):
    """The Options that the command saves, and their label."""
    saved = Path(os.environ["ORTKIT_CACHE_DIR"], "tuned.toml")
    command = [sys.executable, "-m", "ortkit", "tune", model, "--objective", objective]
    command += ["--dim", f"sequence_length={','.join(map(str, lengths))}"]
    command += ["--budget", str(BUDGET), "--output", saved, "--json"]
    start = time.monotonic()
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    note = f"{len(report['candidates']) - 1} candidates, {len(report['untried'])} untried"
    targets.at_most(f"{objective}: seconds taken", time.monotonic() - start, BUDGET, note)
    return ortkit.Options.load(saved), report["candidates"][report["winner"]]["label"]


def latency(engine, model, targets):
    options, label = tuned(model, targets, "latency", [16])
    feeds, bare = sentence(16, np.random.default_rng(0)), bare_session(model)
    with engine.session(model, options) as session:
        sides = {"bare": lambda: bare.run(None, feeds), "tuned": lambda: session.run(feeds)}
        seconds = in_turn(sides, rounds=41, calls=40, pause=SPIN_DOWN)
        check_answers([sides["tuned"]()], [sides["bare"]()])
    note = f"{label}; bare takes {statistics.median(seconds['bare']) * 1000:.2f} ms"
    ratio = median_ratio(seconds["bare"], seconds["tuned"])
    targets.at_least("latency: speed against the bare runtime", ratio, 1, note)


def throughput(engine, model, targets):
    """On the traffic of serving.py. The tuner is told only eight typical lengths."""
    requests, bare = sentences(384), bare_session(model)
    lengths = [feeds["input_ids"].shape[1] for feeds in requests]
    typical = np.quantile(lengths, (np.arange(8) + 0.5) / 8).round().astype(int)
    options, label = tuned(model, targets, "throughput", typical)
    with (
        engine.pool(model, options) as pool,
        engine.pool(model, provider="cpu", pool_size=usable_cores(), batching=PADDED) as by_hand,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        sides = {
            "bare": lambda: list(callers.map(lambda feeds: bare.run(None, feeds), requests)),
            "by hand": lambda: list(callers.map(by_hand.run, requests)),
            "tuned": lambda: list(callers.map(pool.run, requests)),
        }
        seconds = in_turn(sides, rounds=21, pause=SPIN_DOWN)
        check_answers(sides["tuned"](), sides["bare"]())
    note = f"{label}; {median_ratio(seconds['by hand'], seconds['tuned']):.2f}x the hand-set pool"
    ratio = median_ratio(seconds["bare"], seconds["tuned"])
    targets.at_least("throughput: against the bare runtime", ratio, 1, note)


def main():
    targets, model = Targets(), str(locate(MINILM).path)
    for measure in (latency, throughput):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as cache, ortkit.Engine() as engine:
                os.environ["ORTKIT_CACHE_DIR"] = cache
                measure(engine, model, targets)
    targets.exit()


if __name__ == "__main__":
    main()
