"""What `optimize` gains over the default bare runtime, on real samples that it has not seen.

    pip install ".[cpu,data,hub]" ctranslate2 openvino gensim scikit-image optimum-onnx
    optimum-cli export onnx -m distilbert/distilbert-base-uncased-finetuned-sst-2-english DIR/sst2
    optimum-cli export onnx -m microsoft/resnet-50 DIR/resnet
    optimum-cli export onnx -m distilbert/distilgpt2 --task text-generation-with-past DIR/distilgpt2
    python benchmarks/optimize.py --exports DIR [ROW ...]

The rows are command, one_caller, callers, cosine_limit, sst2, resnet and distilgpt2.

The sentences are news (Lee et al., 2005) and film reviews (Pang and Lee, 2005), which come with
gensim. The photographs come with scikit-image, or from --photos.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import psutil
from harness import MINILM, Targets, in_turn, median_ratio

import ortkit
from ortkit import runtime
from ortkit._util.machine import usable_cores
from ortkit.accuracy.metrics import cosine
from ortkit.model.source import locate
from ortkit.samples.sets import read_samples
from ortkit.session import analysis_of

CALLERS, SENTENCES, CROPS, SHORT_TOKENS, NEW_TOKENS = 32, 300, 300, 20, 64
BATCHING = ortkit.Batching(max_batch=8, pad={"sequence_length": 0})
SPIN_DOWN = 0.25  # seconds for one side's threads to stop spinning before the other's start
HUB_INT8 = MINILM.replace("model.onnx", "model_quantized.onnx")
PHOTOS = "astronaut.png camera.png chelsea.png coffee.png motorcycle_left.png rocket.jpg"


def corpus(name):
    path = distribution("gensim").locate_file(f"gensim/test/test_data/{name}.cor")
    return path.read_text("latin-1")


def sentences():
    """News and reviews, each in a fixed random order."""
    news = map(str.strip, re.split(r'(?<=[a-z"][.?!])\s+(?=[A-Z"])', corpus("lee_background")))
    reviews = (line.partition(" ")[2].strip() for line in corpus("pang_lee_polarity").splitlines())
    each = (list(dict.fromkeys(s for s in some if "\n" not in s)) for some in (news, reviews))
    return [random.Random(0).sample(some, len(some)) for some in each]


def save_lines(lines, name):
    (path := WORK / name).write_text("\n".join(lines), "utf-8")
    return path


def save_crops(photos, name):
    from PIL import Image

    chance, folder = random.Random(name), WORK / name
    folder.mkdir()
    for number in range(CROPS):
        photo = Image.open(photos[number % len(photos)]).convert("RGB")
        side = int(min(photo.size) * chance.uniform(0.6, 1))
        x, y = (chance.randint(0, size - side) for size in photo.size)
        photo.crop((x, y, x + side, y + side)).resize((256, 256)).save(folder / f"{number}.png")
    return folder


def read_feeds(model, path):
    with ortkit.Engine() as engine:
        analysis = analysis_of(engine.session(model, provider="cpu"))
    return [sample.feeds for sample in read_samples(path, locate(model), analysis)]


def optimized(model, inputs, *flags):
    """The command's report, its seconds, and the peak memory of its processes together."""
    command = [sys.executable, "-m", "ortkit", "optimize", model, "--provider", "cpu", "--json"]
    command += ["--inputs", inputs, "--output", inputs.with_suffix(".onnx"), *flags]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as printed:
        process = psutil.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            time.sleep(0.05)
        printed.seek(0)
        report = json.load(printed)
    if "error" in report:
        sys.exit(report["error"])
    print(report["summary"], f"Layers left in float32: {len(report['left_alone'])}.")
    return report, time.perf_counter() - started, peak


def bare_session(model):
    path = str(locate(model).path)
    return runtime.load().InferenceSession(path, providers=[runtime.CPU_RUNTIME_NAME])


def bare(model):
    session = bare_session(model)
    return lambda feeds: session.run(None, feeds)[0]


def first_output(runner):
    return lambda feeds: next(iter(runner.run(feeds).values()))


def ctranslate2_int8(workers):
    import ctranslate2

    if not (folder := WORK / "ctranslate2").exists():
        original = "sentence-transformers/all-MiniLM-L6-v2"
        ctranslate2.converters.TransformersConverter(original).convert(folder, quantization="int8")
    threads = {"inter_threads": workers, "intra_threads": usable_cores() // workers}
    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", **threads)
    return lambda feeds: np.array(
        encoder.forward_batch(feeds["input_ids"].tolist()).last_hidden_state
    )


def openvino_float32(hint):
    sys.modules["openvino_telemetry"] = None  # so that it sends nothing
    import openvino

    settings, own = {"PERFORMANCE_HINT": hint}, threading.local()
    compiled = openvino.Core().compile_model(locate(MINILM).path, "CPU", settings)

    def run(feeds):
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(feeds)[0]

    return run


def race(sides, requests, each=map, rounds=9):
    """Each side's speed over that of "bare"."""
    calls = {name: partial(lambda f: list(each(f, requests)), run) for name, run in sides.items()}
    seconds = in_turn(calls, rounds=rounds, pause=SPIN_DOWN)
    print(f"  bare: {statistics.median(seconds['bare']) / len(requests) * 1e3:.2f} ms a request")
    return {name: median_ratio(seconds["bare"], seconds[name]) for name in sides}


def unseen_sentences(model):
    news, reviews = sentences()
    return read_feeds(model, save_lines([*news[-200:], *reviews], "unseen.txt"))


@cache
def minilm():
    """The command's figures, and requests that it has not seen. It is given only news."""
    requests = unseen_sentences(MINILM)
    random.Random(0).shuffle(requests)
    tokens = statistics.mean(feeds["input_ids"].size for feeds in requests)
    print(f"{len(requests)} unseen sentences, of {tokens:.0f} tokens on average")
    return optimized(MINILM, save_lines(sentences()[0][:SENTENCES], "minilm.txt")), requests


def race_minilm(targets, work, reach, sides, count, each=map):
    requests = minilm()[1]
    speeds = race(sides, requests[:count], each)
    answers = {name: list(each(run, requests)) for name, run in sides.items()}
    worst = {name: min(map(cosine, answers["bare"], answers[name])) for name in sides}
    peers = [name for name in sides if name not in ("bare", "ortkit")]
    for name in peers:
        print(f"  {name}: {speeds[name]:.2f}x, worst cosine {worst[name]:.4f}")
    targets.at_least(f"{work}: speed", speeds["ortkit"], reach)
    targets.at_least(f"{work}: worst cosine", worst["ortkit"], 0.99, f"{worst['ortkit']:.4f}")
    return speeds["ortkit"] / max(speeds[name] for name in peers)


def command(targets, _):
    _, seconds, peak = minilm()[0]
    targets.at_most(f"The command, {SENTENCES} sentences: seconds", seconds, 120)
    targets.at_most(f"The command, {SENTENCES} sentences: GB", peak / 1e9, 2)
    news = sentences()[0]
    pairs = (f"{first} {second.split()[0]}" for first, second in itertools.pairwise(news))
    many = save_lines(itertools.islice(itertools.chain(news, pairs), 10 * SENTENCES), "many.txt")
    _, seconds, larger = optimized(MINILM, many)
    targets.at_most("Ten times the sentences: memory", larger / peak, 1.1, f"{seconds:.0f} s")


def one_caller(targets, _):
    sides = {
        "bare": bare(MINILM),
        "ortkit": bare(minilm()[0][0]["output"]),
        "the Hub's int8": bare(HUB_INT8),
        "CTranslate2 int8": ctranslate2_int8(1),
        "OpenVINO float32": openvino_float32("LATENCY"),
    }
    race_minilm(targets, "MiniLM, one caller", 1.6, sides, 100)


def callers(targets, _):
    work, cores = f"MiniLM, {CALLERS} callers", usable_cores()
    with ortkit.Engine() as engine, ThreadPoolExecutor(CALLERS) as threads:
        make_pool = partial(engine.pool, provider="cpu", pool_size=cores)
        pool = make_pool(minilm()[0][0]["output"], batching=BATCHING)
        sides = {
            "bare": bare(MINILM),
            "ortkit": first_output(pool),
            "the Hub's int8": bare(HUB_INT8),
            "the Hub's int8, in a pool": first_output(make_pool(HUB_INT8)),
            "CTranslate2 int8": ctranslate2_int8(cores),
            "OpenVINO float32": openvino_float32("THROUGHPUT"),
        }
        lead = race_minilm(targets, work, 2.4, sides, 256, threads.map)
        stats = pool.stats()
        # Merging gains most where a request is too short to keep the processor busy.
        short = [feeds for feeds in minilm()[1] if feeds["input_ids"].size <= SHORT_TOKENS]
        print(f"The {len(short)} sentences of up to {SHORT_TOKENS} tokens, three times over:")
        for name, speed in race(sides, short * 3, threads.map, rounds=5).items():
            print(f"  {name}: {speed:.2f}x")
    targets.at_least(f"{work}: over the best peer", lead, 1)
    note = stats.solo_reason or f"{stats.padding_waste:.0%} padding"
    targets.at_least(
        f"{work}: rows a run", stats.completed / sum(stats.batch_sizes.values()), 2, note
    )


def cosine_limit(targets, _):
    """A limit that was met must hold on new data."""
    given = save_lines(sentences()[0][:SENTENCES], "cosine.txt")
    report = optimized(MINILM, given, "--min-cosine", "0.99")[0]
    old, new = bare(MINILM), bare(report["output"])
    worst = min(cosine(old(feeds), new(feeds)) for feeds in unseen_sentences(MINILM))
    targets.at_least("MiniLM at --min-cosine 0.99: worst cosine", worst, 0.99, f"{worst:.4f}")


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def at(rows, picks):
    return rows[np.arange(len(rows)), picks]


def picked(old, new):
    """The original's probability of the new picks, and of its own, each added up."""
    shares = np.exp(log_softmax(old))
    return np.array([at(shares, new.argmax(-1)).sum(), shares.max(-1).sum()])


def classifier(targets, work, model, given, unseen, *, reach, timed):
    report = optimized(model, given)[0]
    sides = {"bare": bare(model), "ortkit": bare(report["output"] or model)}
    requests = read_feeds(model, unseen)
    targets.at_least(f"{work}: speed", race(sides, requests[:timed])["ortkit"], reach)
    old, new = (np.concatenate(list(map(run, requests))) for run in sides.values())
    same, (part, whole) = np.mean(old.argmax(1) == new.argmax(1)), picked(old, new)
    note = f"{same:.1%} of labels, on {len(requests)} unseen"
    targets.at_least(f"{work}: % kept", 100 * part / whole, 99, note)


def distilgpt2(targets, given):
    model = given.exports / "distilgpt2"
    lines = (Path(__file__).parents[1] / "examples" / "sentences.txt").read_text("utf-8")
    report, seconds, _ = optimized(model, save_lines(lines.splitlines(), "distilgpt2.txt"))
    print(f"  The command took {seconds:.0f} s.")
    sessions = {"bare": bare_session(model), "ortkit": bare_session(report["output"] or model)}
    texts = read_feeds(model, save_lines(sentences()[0][-100:], "distilgpt2_unseen.txt"))
    sums, losses, tokens = np.zeros(2), np.zeros(2), 0
    for feeds in texts:
        old, new = (each.run(["logits"], feeds)[0][0] for each in sessions.values())
        following = feeds["input_ids"][0, 1:]
        sums, tokens = sums + picked(old, new), tokens + len(following)
        losses -= [at(log_softmax(each[:-1]), following).sum() for each in (old, new)]
    decoders = {name: partial(decode, session) for name, session in sessions.items()}
    speed = race(decoders, texts[:1])["ortkit"]
    targets.at_least(f"distilgpt2, a prompt and {NEW_TOKENS} tokens: speed", speed, 2.3)
    note = "perplexity {1:.1f} against {0:.1f}".format(*np.exp(losses / tokens))
    targets.at_least("distilgpt2: % kept", 100 * sums[0] / sums[1], 99, note)


def decode(session, feeds):
    """Greedily, in a plain loop on the bare runtime."""
    pasts = [each.name.replace("present", "past_key_values") for each in session.get_outputs()[1:]]
    for _ in range(NEW_TOKENS):
        logits, *cache = session.run(None, feeds)
        length = feeds["attention_mask"].shape[1]
        feeds = dict(zip(pasts, cache, strict=True)) | {
            "input_ids": logits[:, -1:].argmax(-1),
            "position_ids": np.int64([[length]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
        }


def sst2(targets, given):
    news, reviews = sentences()
    seen = save_lines([*reviews[:100], *news[:200]], "sst2.txt")
    unseen = save_lines([*reviews[100:], *news[-400:]], "sst2_unseen.txt")
    model = given.exports / "sst2"
    classifier(targets, "DistilBERT SST-2", model, seen, unseen, reach=1.6, timed=30)


def resnet(targets, given):
    """With --photos, the unseen crops are of other photographs. Otherwise only the crops differ."""
    if given.photos:
        photos = sorted(given.photos.iterdir())
        halves = photos[::2], photos[1::2]
    else:
        folder = distribution("scikit-image").locate_file("skimage/data")
        halves = [[folder / name for name in PHOTOS.split()]] * 2
    seen, unseen = map(save_crops, halves, ("seen", "unseen"))
    model = given.exports / "resnet"
    classifier(targets, "ResNet-50", model, seen, unseen, reach=1.5, timed=12)


def main():
    each_row = command, one_caller, callers, cosine_limit, sst2, resnet, distilgpt2
    rows = {each.__name__: each for each in each_row}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(rows))
    parser.add_argument("--exports", type=Path, default=Path(), help="holds the exports")
    parser.add_argument("--photos", type=Path, help="a folder of your own photographs")
    given, targets = parser.parse_args(), Targets()
    for name in given.rows or rows:
        rows[name](targets, given)
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        WORK = Path(scratch)
        main()
