"""Decoding with a State, against a plain loop on the bare runtime and against onnxruntime-genai.

Export the models as docs/state.md shows, into the folders smollm2 and distilgpt2 of one folder:

    python benchmarks/state.py FOLDER [smollm2] [genai] [distilgpt2] [beams] [python] [memory]

The row `genai` needs onnxruntime-genai. Every side must give the same tokens.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from unittest import mock

import harness
import numpy as np
import onnxruntime
import psutil

import decoders
import ortkit
from ortkit.runtime import NativeBinding

ROUNDS, TOKENS_A_ROUND = 21, 8
MOST_NEW_TOKENS = (ROUNDS + 1) * TOKENS_A_ROUND + 1
HEAD_SIZE = 64  # of both models; the bare runtime cannot tell SmolLM2's
STEPS = 10_000
BEAMS = 4


def make_prompt(length: int) -> np.ndarray:
    """A repeating pattern, which a model continues with no near ties and no end of text."""
    return np.resize(np.random.default_rng(0).integers(1000, 20_000, 37), length)


class WithAState:
    def __init__(self, model: Path, prompt: np.ndarray) -> None:
        session = ortkit.Engine().session(model, provider="cpu")
        self.state = session.stateful(max_length=len(prompt) + MOST_NEW_TOKENS)
        self.reorder = self.state.reorder

    def step(self, ids: np.ndarray) -> np.ndarray:
        return self.state.run({"input_ids": ids})["logits"]


class PlainLoop:
    def __init__(self, model: Path, prompt: np.ndarray) -> None:
        path, providers = model / "model.onnx", ["CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(path, providers=providers)
        self.shapes = shapes = {each.name: each.shape for each in self.session.get_inputs()}
        pasts = [name for name in shapes if name.startswith("past")]
        self.cache = {name: np.zeros((1, shapes[name][1], 0, HEAD_SIZE), "f") for name in pasts}
        self.outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
        self.total = 0

    def step(self, ids: np.ndarray) -> np.ndarray:
        past, self.total = self.total, self.total + ids.shape[1]
        feeds = {"input_ids": ids, "attention_mask": np.ones((len(ids), self.total), np.int64)}
        if "position_ids" in self.shapes:
            feeds["position_ids"] = np.arange(past, self.total)[None]
        logits, *presents = self.session.run(self.outputs, feeds | self.cache)
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits

    def reorder(self, rows: np.ndarray) -> None:
        self.cache = {name: array[rows] for name, array in self.cache.items()}


def greedy(kind, model: Path, prompt: np.ndarray) -> Iterator[int]:
    ids, decoder = prompt[None], kind(model, prompt)
    while True:
        ids = decoder.step(ids)[:, -1].argmax(-1, keepdims=True)
        yield ids.item()


def with_beams(kind, model: Path, prompt: np.ndarray) -> Iterator[list[int]]:
    ids, scores, decoder = prompt[None], np.zeros(1, "f"), kind(model, prompt)
    while True:
        logits = decoder.step(ids)[:, -1]
        logits = logits - logits.max(axis=1, keepdims=True)
        totals = logits + (scores - np.log(np.exp(logits).sum(axis=1)))[:, None]
        best = np.argpartition(totals, -BEAMS, axis=None)[-BEAMS:]
        best = best[np.argsort(-totals.flat[best])]
        rows, tokens = np.unravel_index(best, totals.shape)
        decoder.reorder(rows)
        ids, scores = tokens[:, None].copy(), totals.flat[best]
        yield tokens.tolist()


def with_genai(model: Path, prompt: np.ndarray) -> Iterator[int]:
    import onnxruntime_genai as genai

    config = genai.Config(str(model))
    threads = psutil.cpu_count(logical=False)  # as the other sides take by default
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    loaded = genai.Model(config)
    settings = genai.GeneratorParams(loaded)
    settings.set_search_options(max_length=len(prompt) + MOST_NEW_TOKENS + 1)
    generator = genai.Generator(loaded, settings)
    generator.append_tokens(prompt)
    while True:
        generator.generate_next_token()
        yield int(generator.get_next_tokens()[0])


def compare(targets, work: str, model: Path, length: int, search, other, reach: float) -> None:
    streams = {"state": partial(search, WithAState), "other": other or partial(search, PlainLoop)}
    streams = {name: start(model, make_prompt(length)) for name, start in streams.items()}
    tokens = {name: [next(stream)] for name, stream in streams.items()}  # the prompt is not timed
    sides = {
        name: lambda name=name: tokens[name].extend(islice(streams[name], TOKENS_A_ROUND))
        for name in streams
    }
    seconds = harness.in_turn(sides, rounds=ROUNDS, pause=0.3)
    assert tokens["state"] == tokens["other"], "The sides gave different tokens."
    ours, theirs = (TOKENS_A_ROUND / statistics.median(each) for each in seconds.values())
    ratio = harness.median_ratio(seconds["other"], seconds["state"])
    targets.at_least(work, ratio, reach, f"{ours:.1f} against {theirs:.1f} tokens a second")


def check_memory(targets) -> None:
    state = ortkit.Engine().session(decoders.lstm(256), provider="cpu").stateful()
    feeds, process, resident = {"x": np.ones((1, 1, 4), "f")}, psutil.Process(), []
    for steps in (100, STEPS):
        for _ in range(steps):
            state.run(feeds)
        resident.append(process.memory_info().rss / 2**20)
    targets.at_most(f"MiB gained in {STEPS:,} steps of an LSTM", resident[1] - resident[0], 0.5)


def check_python_time(targets, model: Path) -> None:
    """A step's time outside the runtime's own run, which has just emptied the CPU's caches."""
    prompt, inside, outside, run = make_prompt(256), [], [], NativeBinding.run
    state = WithAState(model, prompt).state
    state.run({"input_ids": prompt[None]})

    def timed(binding, control=None):
        started = perf_counter()
        run(binding, control)
        inside.append(perf_counter() - started)

    with mock.patch.object(NativeBinding, "run", timed):
        for token in prompt[:100]:
            feeds, started = {"input_ids": np.int64([[token]])}, perf_counter()
            state.run(feeds)
            outside.append(1000 * (perf_counter() - started - inside.pop()))
    targets.at_most("ms in Python for a step of SmolLM2", harness.Median(outside), 0.1)


# The work, the model, the prompt's length, the search, any rival but the plain loop, a target.
COMPARISONS = {
    "smollm2": ("SmolLM2 after 1,024, x a plain loop", "smollm2", 1024, greedy, None, 1.55),
    "genai": ("SmolLM2 after 1,024, x onnxruntime-genai", "smollm2", 1024, greedy, with_genai, 1),
    "distilgpt2": ("distilgpt2 after 256, x a plain loop", "distilgpt2", 256, greedy, None, 1),
    "beams": ("SmolLM2, 4 beams after 256, x a plain loop", "smollm2", 256, with_beams, None, 1.3),
}


def main() -> None:
    parser, rows = argparse.ArgumentParser(description=__doc__), ["memory", "python", *COMPARISONS]
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; by default, all")
    arguments, targets = parser.parse_args(), harness.Targets()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}")
    for row in arguments.rows or rows:
        if row == "memory":
            check_memory(targets)
        elif row == "python":
            check_python_time(targets, arguments.folder / "smollm2")
        else:
            work, model, *rest = COMPARISONS[row]
            compare(targets, work, arguments.folder / model, *rest)
    targets.exit()


if __name__ == "__main__":
    main()
