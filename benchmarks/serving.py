"""A Pool's throughput, latency and memory, against the bare runtime.

All rows take about five minutes. To run some, give their functions' names, such as `warmup`.
"""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise
from time import perf_counter, sleep
from timeit import timeit

import numpy as np
from harness import MINILM, Median, Targets, in_turn, median_ratio

import graphs
import ortkit
from ortkit._util.machine import usable_cores
from ortkit.model.source import locate

CALLERS = 32
PADDED = ortkit.Batching(max_batch=8, pad={"sequence_length": 0})
SPAWN = multiprocessing.get_context("spawn")
SPIN_DOWN = 0.1  # seconds for one side's threads to stop spinning before the other's start


def bare_session(model):
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def sentence(length, rng):
    ids = rng.integers(1000, 30000, (1, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def sentences(count):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(2.7, 0.6, count).round().clip(4, 128)
    return [sentence(int(length), rng) for length in lengths]


def mlp(widths=(256, 1024, 1024, 10)):
    rng = np.random.default_rng(0)
    nodes, weights, value = [], {}, "x"
    for layer, shape in enumerate(pairwise(widths)):
        weights[f"w{layer}"] = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        weights[f"b{layer}"] = rng.normal(0, 0.1, shape[1]).astype(np.float32)
        nodes.append(graphs.node("Gemm", [value, f"w{layer}", f"b{layer}"], [f"sum{layer}"]))
        nodes.append(graphs.node("Relu", [f"sum{layer}"], [value := f"relu{layer}"]))
    x = graphs.tensor("x", ["batch", widths[0]])
    y = graphs.tensor(nodes[-1].input[0], ["batch", widths[-1]])
    return graphs.model(nodes[:-1], [x], [y], weights).SerializeToString()


def check_answers(pooled, bare):
    for got, expected in zip(pooled, bare, strict=True):
        np.testing.assert_allclose(*got.values(), *expected, atol=1e-4)


def describe(pool):
    stats = pool.stats()
    mean = stats.completed / sum(stats.batch_sizes.values())
    checked = stats.verified / stats.completed
    return f"{mean:.1f} rows a run, {stats.padding_waste:.0%} padding, {checked:.0%} checked"


def concurrent_callers(engine, targets):
    model, requests = str(locate(MINILM).path), sentences(384)
    bare = bare_session(model)
    with (
        engine.pool(model, provider="cpu", pool_size=usable_cores(), batching=PADDED) as pool,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        sides = {
            "bare": lambda: list(callers.map(lambda feeds: bare.run(None, feeds), requests)),
            "pool": lambda: list(callers.map(pool.run, requests)),
        }
        seconds = in_turn(sides, rounds=9, pause=SPIN_DOWN)
        check_answers(sides["pool"](), sides["bare"]())
    rate = len(requests) / statistics.median(seconds["pool"])
    ratio = median_ratio(seconds["bare"], seconds["pool"])
    note = f"{rate:.0f} requests/s, {describe(pool)}"
    targets.at_least(f"MiniLM, {CALLERS} callers: throughput", ratio, 1.25, note)


def mapped_rows(engine, targets):
    model = mlp()
    rows = np.random.default_rng(0).standard_normal((2048, 1, 256), np.float32)
    requests, bare = [{"x": row} for row in rows], bare_session(model)
    batching = ortkit.Batching(max_batch=64)
    with engine.pool(model, provider="cpu", pool_size=usable_cores(), batching=batching) as pool:
        sides = {
            "bare": lambda: [bare.run(None, feeds) for feeds in requests],
            "pool": lambda: list(pool.map(requests)),
        }
        seconds = in_turn(sides, rounds=21, pause=SPIN_DOWN)
        check_answers(sides["pool"](), sides["bare"]())
    rate = len(requests) / statistics.median(seconds["pool"])
    ratio = median_ratio(seconds["bare"], seconds["pool"])
    note = f"{rate:.0f} requests/s, {describe(pool)}"
    targets.at_least("MLP, map over 2,048 rows: throughput", ratio, 2, note)


def lone_caller(engine, targets):
    feeds = sentence(16, np.random.default_rng(0))
    with (
        engine.session(MINILM, provider="cpu") as session,
        engine.pool(MINILM, provider="cpu", batching=PADDED) as pool,
    ):
        sides = {"session": lambda: session.run(feeds), "pool": lambda: pool.run(feeds)}
        seconds = in_turn(sides, rounds=41, calls=40, pause=SPIN_DOWN)
    ratio = median_ratio(seconds["pool"], seconds["session"])
    note = f"Session.run takes {statistics.median(seconds['session']) * 1000:.2f} ms"
    targets.at_most("MiniLM, one caller: latency", ratio, 1.05, note)


def warmup(engine, targets):
    """Each round makes a pool, and times the same requests first and after 512 others."""
    first, others = sentences(128), sentences(128 + 512)[128:]
    options = ortkit.Options(provider="cpu", pool_size=usable_cores(), batching=PADDED)
    rates, warming = {True: [], False: []}, []
    with ThreadPoolExecutor(CALLERS) as callers:

        def seconds(pool, requests):
            started = perf_counter()
            list(callers.map(pool.run, requests))
            return perf_counter() - started

        list(callers.map(sleep, [SPIN_DOWN] * CALLERS))  # starts the callers' threads
        for is_warmed in [True, True, False, True, True] * 6:
            with engine.pool(MINILM, options) as pool:
                if is_warmed:
                    warming.append(timeit(pool.warmup, number=1))
                at_first = seconds(pool, first)
                seconds(pool, others)
                steady = statistics.median(seconds(pool, first) for _ in range(3))
                rates[is_warmed].append(steady / at_first)
    note = f"{Median(rates[False]):.2f} without warmup, which takes {Median(warming):.1f} s"
    targets.at_least(
        "MiniLM, first 128 requests: of the steady rate", Median(rates[True]), 0.95, note
    )


def peak_of_a_large_request(split):
    """In a new process: the seconds that 20,000 rows take, and how far they raise its memory."""
    import psutil

    model, process = mlp((256, 4096, 4096, 10)), psutil.Process()
    feeds = {"x": np.random.default_rng(0).standard_normal((20_000, 256), np.float32)}
    batching = ortkit.Batching(max_batch=32, split=split)
    with ortkit.Engine().pool(model, provider="cpu", batching=batching) as pool:
        before = peak = process.memory_info().rss
        future = pool.submit(feeds)
        while not future.done():
            peak = max(peak, process.memory_info().rss)
            sleep(0.01)
        expected = pool.sessions[0].run({"x": feeds["x"][-50:]})
        check_answers([{n: y[-50:] for n, y in future.result().items()}], [expected.values()])
    return future.compute_ms / 1000, peak - before


def split(_, targets):
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as process:
        seconds, peaks = zip(*process.map(peak_of_a_large_request, [False, True] * 3), strict=True)
    note = (
        f"{statistics.median(peaks[1::2]) >> 20} MiB against {statistics.median(peaks[::2]) >> 20} "
        f"whole, in {median_ratio(seconds[1::2], seconds[::2]):.2f}x the time"
    )
    targets.at_most(
        "MLP, 20,000 rows split by 32: added memory",
        median_ratio(peaks[1::2], peaks[::2]),
        0.1,
        note,
    )


def resident_after_serving(model, options):
    """In a new process: its memory after 32 callers on a pool, or one caller on a bare session."""
    import psutil

    requests = sentences(192)
    if options is None:
        session = bare_session(model)
        for feeds in requests:
            session.run(None, feeds)
        return psutil.Process().memory_info().rss
    with ortkit.Engine().pool(model, options) as pool, ThreadPoolExecutor(CALLERS) as callers:
        for _ in callers.map(pool.run, requests):
            pass
        return psutil.Process().memory_info().rss


def memory(_, targets):
    four = ortkit.Options(provider="cpu", pool_size=4)
    sides = {"bare": None, "": four, ", batching": four.replace(batching=PADDED)}
    sizes = {name: [] for name in sides}
    model = str(locate(MINILM).path)
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as process:
        for _ in range(3):
            for name, options in sides.items():
                sizes[name].append(process.submit(resident_after_serving, model, options).result())
    bare = sizes.pop("bare")
    for name, pooled in sizes.items():
        note = f"{statistics.median(pooled) >> 20} MiB against {statistics.median(bare) >> 20}"
        targets.at_most(f"MiniLM, pool of 4{name}: memory", median_ratio(pooled, bare), 1.3, note)


def main():
    targets = Targets()
    with ortkit.Engine() as engine:
        for measure in (concurrent_callers, mapped_rows, lone_caller, warmup, split, memory):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(engine, targets)
    targets.exit()


if __name__ == "__main__":
    main()
