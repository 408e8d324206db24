"""Decoding with a State, against a plain loop on the bare runtime and against onnxruntime-genai.

Export the models as docs/state.md shows, into the folders smollm2 and distilgpt2 of one folder:

    python benchmarks/state.py FOLDER [smollm2] [genai] [distilgpt2] [memory]

The row `genai` needs onnxruntime-genai. Every side decodes greedily, and must give the same tokens.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import harness
import numpy as np
import onnxruntime
import psutil

import decoders
import ortkit

ROUNDS, TOKENS_A_ROUND = 21, 8
MOST_NEW_TOKENS = (ROUNDS + 1) * TOKENS_A_ROUND + 1
HEAD_SIZE = 64  # of both models; the bare runtime cannot tell SmolLM2's
STEPS = 10_000


def make_prompt(length: int) -> np.ndarray:
    """A repeating pattern, which a model continues with no near ties and no end of text."""
    return np.resize(np.random.default_rng(0).integers(1000, 20_000, 37), length)


def decode(step, names, prompt: np.ndarray) -> Iterator[int]:
    ids, total = prompt[None], 0
    while True:
        past, total = total, total + ids.shape[1]
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in names:
            feeds["position_ids"] = np.arange(past, total)[None]
        ids = step(feeds)[:, -1].argmax(-1, keepdims=True)
        yield ids.item()


def with_a_state(model: Path, prompt: np.ndarray) -> Iterator[int]:
    session = ortkit.Engine().session(model, provider="cpu")
    state = session.stateful(max_length=len(prompt) + MOST_NEW_TOKENS)
    return decode(lambda feeds: state.run(feeds)["logits"], session.inputs, prompt)


def in_a_plain_loop(model: Path, prompt: np.ndarray) -> Iterator[int]:
    session = onnxruntime.InferenceSession(model / "model.onnx", providers=["CPUExecutionProvider"])
    shapes = {each.name: each.shape for each in session.get_inputs()}
    pasts = [name for name in shapes if name.startswith("past")]
    cache = {name: np.zeros((1, shapes[name][1], 0, HEAD_SIZE), "f") for name in pasts}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]

    def step(feeds):
        logits, *presents = session.run(outputs, feeds | cache)
        cache.update(zip(pasts, presents, strict=True))
        return logits

    return decode(step, shapes, prompt)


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


def compare(targets, work: str, model: Path, length: int, other, reach: float) -> None:
    streams = {"state": with_a_state, "other": other}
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


COMPARISONS = {
    "smollm2": ("SmolLM2 after 1,024, x a plain loop", "smollm2", 1024, in_a_plain_loop, 1.55),
    "genai": ("SmolLM2 after 1,024, x onnxruntime-genai", "smollm2", 1024, with_genai, 0.97),
    "distilgpt2": ("distilgpt2 after 256, x a plain loop", "distilgpt2", 256, in_a_plain_loop, 1),
}


def main() -> None:
    parser, rows = argparse.ArgumentParser(description=__doc__), ["memory", *COMPARISONS]
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}; by default, all")
    arguments, targets = parser.parse_args(), harness.Targets()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}")
    for row in arguments.rows or rows:
        if row == "memory":
            check_memory(targets)
        else:
            work, model, *rest = COMPARISONS[row]
            compare(targets, work, arguments.folder / model, *rest)
    targets.exit()


if __name__ == "__main__":
    main()
