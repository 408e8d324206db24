"""Whether `ortkit compare --fail-above 10%` can be trusted on this machine, noise and all.

python benchmarks/compare.py [TRIALS]

Each trial runs the command twice with its default timing settings: on a model against itself, and
against the same model with 10 layers in place of 8. The default is 40 trials.
"""

import contextlib
import io
import json
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from time import perf_counter
from timeit import repeat

from harness import Targets, median_ratio

# isort: split
import numpy as np

import graphs
import ortkit
from ortkit.cli import main as ortkit_main

ROWS, WIDTH, LOADS = 32, 256, 11
FEEDS = {"h0": np.ones((ROWS, WIDTH), np.float32)}

targets = Targets()


def layers(count: int, folder: Path) -> Path:
    random = np.random.default_rng(0)
    nodes, weights = [], {}
    for n in range(count):
        weights[f"w{n}"] = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        nodes.append(graphs.node("MatMul", [f"h{n}", f"w{n}"], [f"m{n}"]))
        nodes.append(graphs.node("Tanh", [f"m{n}"], [f"h{n + 1}"]))
    first, last = ([graphs.tensor(f"h{n}", [ROWS, WIDTH])] for n in (0, count))
    return graphs.save(graphs.model(nodes, first, last, weights), folder / f"{count}.onnx")


def median_ms(*models: Path, threads: int | None = None, rounds: int, calls: int) -> list[float]:
    """The plain way, apart from `compare`: all stay loaded, and take turns of so many calls."""
    with ortkit.Engine() as engine:
        sessions = [engine.session(each, provider="cpu", intra_threads=threads) for each in models]
        runs = [partial(session.run, FEEDS) for session in sessions]
        seconds = [[repeat(run, number=1, repeat=calls) for run in runs] for _ in range(rounds)]
    return (1000 * np.median(seconds, axis=(0, 2))).tolist()


def ratios_by_load(a: Path, b: Path) -> list[float]:
    """On one thread each, so that nothing spins and the sides can alternate quickly."""
    loads = (median_ms(a, b, threads=1, rounds=100, calls=1) for _ in range(LOADS))
    return [second / first for first, second in loads]


def compare(a: Path, b: Path, *flags: str) -> dict:
    """The command's one row, and whether it failed B."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        status = ortkit_main(["compare", str(a), str(b), "--provider=cpu", "--json", *flags])
    report = json.loads(printed.getvalue())
    if status not in (0, 1):
        sys.exit(report.get("error") or report["stop_reason"])
    return report["rows"][0] | {"failed": status == 1}


def check_method(base: Path, slower: Path) -> None:
    alone, compared, beside = [], [], []
    for _ in range(LOADS):
        alone += median_ms(base, rounds=7, calls=10)
        compared.append(compare(base, base, "--iterations=60")["b"]["p50_ms"])
        beside.append(median_ms(base, base, rounds=7, calls=10)[1])
    note = f"beside a loaded rival: {median_ratio(beside, alone):.2f}"
    targets.at_most("A side's time over its time alone", median_ratio(compared, alone), 1.1, note)
    same = ratios_by_load(base, base)
    print(f"Two sessions of one model, by load: {min(same):.3f} to {max(same):.3f}")
    slowdown = float(np.median(ratios_by_load(base, slower)))
    targets.at_most("The slower model's time", slowdown, 1.3, "by design 1.25")


def check_gate(base: Path, slower: Path, trials: int) -> None:
    start, same, slowed = perf_counter(), [], []
    for _ in range(trials):
        same.append(compare(base, base, "--fail-above=10%"))
        slowed.append(compare(base, slower, "--fail-above=10%"))
    alarms, caught = (sum(row["failed"] for row in rows) for rows in (same, slowed))
    targets.at_most(f"False alarms in {trials}", alarms, trials // 40, summary(same))
    targets.at_least(
        f"Slowdowns caught in {trials}", caught, trials - trials // 20, summary(slowed)
    )
    print(f"A comparison took {(perf_counter() - start) / (2 * trials):.1f} s on average.")


def summary(rows: list[dict]) -> str:
    verdicts = Counter(row["verdict"] for row in rows)
    counts = ", ".join(f"{verdicts[each]} {each}" for each in ("faster", "slower", "same"))
    return f"{counts}; median ratio {np.median([row['ratio']['value'] for row in rows]):.3f}"


with tempfile.TemporaryDirectory() as folder:
    models = layers(8, Path(folder)), layers(10, Path(folder))
    check_method(*models)
    check_gate(*models, trials=int(sys.argv[1]) if sys.argv[1:] else 40)
targets.exit()
