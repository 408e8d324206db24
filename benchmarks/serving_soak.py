"""A batching Pool under abuse: no request is lost or mixed up, and memory stays flat."""

import time
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil
from harness import Targets

import graphs
import ortkit

REQUESTS, CALLERS, STRETCHES = 100_000, 64, 5
MAPPED = 2048
PATIENCE = 60  # seconds after which a request counts as lost
TABLE = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
OPTIONS = ortkit.Options(
    provider="cpu",
    pool_size=2,
    queue_size=48,  # fewer than the callers, so that some wait for room
    batching=ortkit.Batching(max_batch=8, pad={"length": 0}),
)
# What is done to a request: how often, and the ways in which it may then end.
KINDS = {
    "run": (0.45, {"answered"}),
    "submit": (0.40, {"answered"}),
    "wrong dtype": (0.025, {"InputError"}),
    "index out of range": (0.025, {"LimitError"}),
    "cancel": (0.05, {"answered", "CancelledError"}),
    "timeout": (0.05, {"answered", "DeadlineError"}),
}


def model():
    """y = TABLE[ids] + tag, where the tag is the number of the request."""
    nodes = [
        graphs.node("Gather", ["table", "ids"], ["found"]),
        graphs.node("Add", ["found", "tag"], ["y"]),
    ]
    inputs = [
        graphs.tensor("ids", ["batch", "length"], np.int64),
        graphs.tensor("tag", ["batch", 1, 1]),
    ]
    y = graphs.tensor("y", ["batch", "length", TABLE.shape[1]])
    return graphs.model(nodes, inputs, [y], {"table": TABLE})


def request(number, rng):
    rows, length = rng.integers((1, 4), (4, 64))
    ids = rng.integers(len(TABLE), size=(rows, length))
    return {"ids": ids, "tag": np.full((rows, 1, 1), number, np.float32)}


def is_right(feeds, outputs):
    return np.array_equal(outputs["y"], TABLE[feeds["ids"]] + feeds["tag"])


def send(pool, kind, feeds, rng):
    if kind == "run":
        return pool.run(feeds, timeout=PATIENCE)
    if kind == "wrong dtype":
        feeds["ids"] = feeds["ids"].astype(np.int32)
    elif kind == "index out of range":
        feeds["ids"][-1, -1] = len(TABLE)
    future = pool.submit(feeds, timeout=rng.uniform(0, 0.01) if kind == "timeout" else None)
    if kind == "cancel":
        time.sleep(rng.uniform(0, 0.005))
        future.cancel()
    return future.result(PATIENCE)


def call(pool, numbers):
    """One caller's requests, counted by how they ended."""
    rng, endings = np.random.default_rng(numbers[0]), Counter()
    kinds = rng.choice(list(KINDS), len(numbers), p=[share for share, _ in KINDS.values()])
    for number, kind in zip(numbers, kinds, strict=True):
        feeds = request(number, rng)
        try:
            ending = "answered" if is_right(feeds, send(pool, kind, feeds, rng)) else "wrong"
        except (ortkit.OrtkitError, CancelledError, TimeoutError) as error:
            ending = type(error).__name__
        endings[ending if ending in {"wrong", *KINDS[kind][1]} else "lost"] += 1
    return endings


def resident():
    return psutil.Process().memory_info().rss


def soak(engine, targets):
    endings, sizes, stretch = Counter(), [], REQUESTS // STRETCHES
    with engine.pool(model(), OPTIONS) as pool, ThreadPoolExecutor(CALLERS) as callers:
        for start in range(0, REQUESTS, stretch):
            shares = [range(start + i, start + stretch, CALLERS) for i in range(CALLERS)]
            endings = sum(callers.map(call, [pool] * CALLERS, shares), endings)
            sizes.append(resident())
    stats = pool.stats()
    print(f"{REQUESTS:,} requests from {CALLERS} callers: {dict(endings)}")
    counted = stats.completed + stats.failed + stats.cancelled + stats.timed_out
    merged = sum(rows * runs for rows, runs in stats.batch_sizes.items() if rows > 3)
    share = merged / sum(rows * runs for rows, runs in stats.batch_sizes.items())
    targets.at_most("Requests lost, or ended the wrong way", endings["lost"], 0)
    targets.at_most("Wrong answers", endings["wrong"], 0)
    targets.at_most("Requests missing from stats()", abs(REQUESTS - counted), 0)
    targets.at_least("Share of rows that were merged", share, 0.5, stats.solo_reason or "")
    note = "MiB after each fifth: " + ", ".join(f"{size / 2**20:.1f}" for size in sizes)
    targets.at_most("Memory at the end, against the first fifth", sizes[-1] / sizes[0], 1.05, note)


def peak_while_mapping(pool, count):
    rng, peak = np.random.default_rng(0), 0
    for number, _ in enumerate(pool.map(request(number, rng) for number in range(count))):
        peak = peak if number % 64 else max(peak, resident())
    return peak


def long_map(engine, targets):
    with engine.pool(model(), OPTIONS.replace(queue_size=ortkit.Options().queue_size)) as pool:
        usual, tenfold = (peak_while_mapping(pool, count) for count in (MAPPED, 10 * MAPPED))
    note = f"{tenfold / 2**20:.1f} MiB against {usual / 2**20:.1f}"
    targets.at_most("Peak memory of map over ten times the input", tenfold / usual, 1.05, note)


def main():
    targets = Targets()
    with ortkit.Engine() as engine:
        long_map(engine, targets)  # first, or it would reuse what the soak had freed
        soak(engine, targets)
    targets.exit()


if __name__ == "__main__":
    main()
