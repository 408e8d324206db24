"""Whether `ortkit compare` can be trusted as a gate on this machine, and what --locate costs.

python benchmarks/compare.py [TRIALS]

Each trial runs `--fail-above 10%` twice with the default timing settings: on a model against
itself, and against the same model with 10 layers in place of 8. The default is 40 trials. With 0,
only --locate is measured, for which MiniLM is downloaded.
"""

import contextlib
import io
import json
import subprocess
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
import onnx

import graphs
import ortkit
from ortkit.cli import main as ortkit_main
from ortkit.model.source import locate

ROWS, WIDTH, LOADS = 32, 256, 11
FEEDS = {"h0": np.ones((ROWS, WIDTH), np.float32)}

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model{}.onnx"
WITH_PEAK = """
import sys
from ortkit.bench.budget import peak_rss_bytes
from ortkit.cli import main
main(sys.argv[1:])
print(peak_rss_bytes(), file=sys.stderr)
"""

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


def in_a_process(a: Path, b: Path, *flags: str) -> tuple[list[str], float, float]:
    """The causes that the command names, its seconds, and its peak memory in MiB."""
    arguments = ["compare", str(a), str(b), "--provider=cpu", "--json", *flags]
    start = perf_counter()
    ran = subprocess.run(
        [sys.executable, "-c", WITH_PEAK, *arguments], capture_output=True, check=True
    )
    causes = [each["node"] for each in json.loads(ran.stdout)["causes"]]
    return causes, perf_counter() - start, int(ran.stderr.split()[-1]) / 2**20


def check_locate(name: str, a: Path, b: Path, faults: set[str] | None, *flags: str) -> None:
    causes, seconds, peak = in_a_process(a, b, "--locate", *flags)
    *_, plain = in_a_process(a, b, "--iterations=2", *flags)
    if faults:
        targets.at_most(f"{name}: nodes missed or wrongly named", len(faults ^ set(causes)), 0)
    targets.at_most(f"{name}: seconds to locate", seconds, 60, f"{len(causes)} causes")
    targets.at_most(
        f"{name}: peak memory over a plain comparison's", peak / plain, 2, f"{peak:.0f} MiB"
    )


def check_minilm(folder: Path) -> None:
    original, flag = locate(MINILM.format("")).path, "--dim=sequence_length=128"
    model = onnx.load(original)
    faulty = [node for node in model.graph.node if node.op_type == "Erf"]
    for node in faulty:
        node.op_type = "Tanh"
    wrong = graphs.save(model, folder / "wrong.onnx")
    check_locate("MiniLM with six faults", original, wrong, {node.name for node in faulty}, flag)
    check_locate("MiniLM in int8", original, locate(MINILM.format("_quantized")).path, None, flag)


def check_large_values(folder: Path) -> None:
    """The values of one run add up to 3 GiB."""

    def chain(odd_one: str) -> Path:
        kinds = [odd_one if n == 133 else "Neg" for n in range(384)]
        nodes = [graphs.node(kind, [f"v{n}"], [f"v{n + 1}"]) for n, kind in enumerate(kinds)]
        first, last = ([graphs.tensor(f"v{n}", [1, 2048, 1024])] for n in (0, len(nodes)))
        return graphs.save(graphs.model(nodes, first, last), folder / f"{odd_one}.onnx")

    check_locate("3 GiB of values", chain("Neg"), chain("Sin"), {"v134"})


with tempfile.TemporaryDirectory() as folder:
    check_minilm(Path(folder))
    check_large_values(Path(folder))
    if trials := int(sys.argv[1]) if sys.argv[1:] else 40:
        models = layers(8, Path(folder)), layers(10, Path(folder))
        check_method(*models)
        check_gate(*models, trials)
targets.exit()
