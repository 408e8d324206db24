"""What `optimize` gains with no flags, beside quantize_dynamic and NNCF, on data that it never saw.

    pip install ".[cpu,data,hub]" gensim nncf openvino optimum-onnx
    apt-get install tuxpaint-stamps-default opencv-doc asterisk-core-sounds-en{,-wav}
    get() { optimum-cli export onnx --model $2 --task $3 DIR/$1; }
    get reranker cross-encoder/ms-marco-MiniLM-L6-v2 text-classification
    get ner dslim/bert-base-NER token-classification
    get resnet microsoft/resnet-50 image-classification
    get vit google/vit-base-patch16-224 image-classification
    get distilgpt2 distilbert/distilgpt2 text-generation-with-past
    get t5 google-t5/t5-small text2text-generation-with-past
    get whisper openai/whisper-tiny automatic-speech-recognition-with-past
    get wav2vec2 facebook/wav2vec2-base-960h automatic-speech-recognition
    python benchmarks/optimize.py --exports DIR --work WORK [ROW ...]

Speeds are over the bare runtime on the float32 files, with the sides taken in turn. NNCF's int8
runs on OpenVINO, and the others on the bare runtime.
"""

import argparse
import contextlib
import itertools
import json
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import reach_data
from harness import MINILM, Targets, in_turn, median_ratio
from reach_tasks import tasks

import ortkit
from ortkit import runtime
from ortkit._util.machine import usable_cores

sys.modules["openvino_telemetry"] = None  # so that neither OpenVINO nor NNCF can send anything

ORIGINAL, OURS = "float32", "ortkit"
ROUNDS, CALLERS, CALLERS_SPEED, NNCF_SAMPLES = 15, 32, 3.3, 100
MOST_SECONDS, MOST_GB = 180, 4
SPIN_DOWN = 0.1  # seconds for one side's threads to stop spinning before the other's start


class Side(NamedTuple):
    files: dict[str, Path]
    """By stem."""
    load: Callable
    """From a file to a function from feeds to outputs."""

    def models(self):
        return {stem: self.load(file) for stem, file in self.files.items()}

    @property
    def size(self):
        weights = (
            file.with_suffix(".bin") for file in self.files.values() if file.suffix == ".xml"
        )
        return sum(file.stat().st_size for file in (*self.files.values(), *weights))


def on_the_runtime(path):
    session = runtime.load().InferenceSession(str(path), providers=[runtime.CPU_RUNTIME_NAME])
    inputs, outputs = ([e.name for e in es] for es in (session.get_inputs(), session.get_outputs()))
    return lambda feeds: dict(
        zip(outputs, session.run(None, {n: feeds[n] for n in inputs}), strict=True)
    )


def on_openvino(path, hint="LATENCY"):
    import openvino

    core, settings = openvino.Core(), {"PERFORMANCE_HINT": hint}
    model = core.read_model(path)
    # Its default of bfloat16 ruins some decoders, which would make NNCF look worse than it is.
    if any(each.any_name.startswith("present") for each in model.outputs):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(model, "CPU", settings)
    inputs, outputs = ([e.any_name for e in es] for es in (compiled.inputs, compiled.outputs))
    own = threading.local()

    def run(feeds):
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        results = own.request.infer({name: feeds[name] for name in inputs})
        return dict(zip(outputs, results.values(), strict=True))

    return run


def by_quantize_dynamic(task, stem, path):
    """Its convolutions are slower than float32, so they are left unless there is little else."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(task.files[stem])
    if is_transformer(task.files[stem]):
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"])
    else:
        quantize_dynamic(model, path, weight_type=QuantType.QUInt8)


def by_nncf(task, stem, path):
    """As its manual advises: a decoder gets int8 weights, and any other model is calibrated."""
    import nncf
    import openvino

    model = openvino.Core().read_model(task.files[stem])
    if stem in task.decoders:
        model = nncf.compress_weights(model)
    else:
        samples = nncf.Dataset([each.feeds for each in task.read(task.given, NNCF_SAMPLES)])
        kind = nncf.ModelType.TRANSFORMER if is_transformer(task.files[stem]) else None
        model = nncf.quantize(model, samples, model_type=kind, subset_size=NNCF_SAMPLES)
    openvino.save_model(model, path, compress_to_fp16=False)


def is_transformer(file):
    from ortkit.model.graph import read_graph
    from ortkit.model.source import locate

    return sum(node.op_type == "Softmax" for node in read_graph(locate(file)).nodes) > 1


PEERS = {
    "quantize_dynamic": (by_quantize_dynamic, ".onnx", on_the_runtime),
    "NNCF": (by_nncf, ".xml", on_openvino),
}


def kept(path, make):
    """What `make` gave in an earlier run with the same --work, or else gives now."""
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def peer(name, task, folder):
    convert, suffix, load = PEERS[name]
    files = {stem: folder / f"{name}.{stem}{suffix}" for stem in task.stems}
    for stem, path in files.items():
        kept(folder / f"{name}.{stem}.made", partial(convert, task, stem, path))
    return Side(files, load)


def optimized(model, inputs, output, *flags):
    """The command's report, with its seconds and the peak memory of its processes together."""
    if output.is_dir():
        shutil.rmtree(output)
    command = [sys.executable, "-m", "ortkit", "optimize", model, "--json", "--inputs", inputs]
    command += ["--output", output, *(flags or ("--provider", "cpu"))]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as printed:
        process = psutil.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            time.sleep(0.1)
        printed.seek(0)
        report = json.loads(printed.read() or "{}")
    output.with_name(f"{output.name}.json").write_text(json.dumps(report, indent=1))
    summary = report.get("error") or report.get("summary") or f"It exited with {process.poll()}."
    seconds = time.perf_counter() - started
    return report | {"summary": summary, "seconds": seconds, "gb": peak / 1e9}


class Result(NamedTuple):
    speed: float
    quality: float
    note: str
    size: float

    def __str__(self):
        return f"{self.speed:.2f}x, {self.quality:.4f}{f' ({self.note})' * bool(self.note)}"


def race(calls):
    """Each side's speed over the original's."""
    seconds = in_turn(calls, rounds=ROUNDS, pause=SPIN_DOWN)
    print(f"  {ORIGINAL} takes {statistics.median(seconds[ORIGINAL]) * 1e3:.0f} ms a round")
    return {name: median_ratio(seconds[ORIGINAL], seconds[name]) for name in calls}


def known_sides(task, folder, peers):
    """The original and the peers, with their answers. None of this needs an idle machine."""
    folder.mkdir(parents=True, exist_ok=True)
    sides, answers = {ORIGINAL: Side(task.files, on_the_runtime)}, {}
    for name in (ORIGINAL, *peers):
        side = sides[name] = sides.get(name) or peer(name, task, folder)
        answer = lambda side=side: task.answers(side.models(), answers.get(ORIGINAL))  # noqa: E731
        answers[name] = kept(folder / f"{name}.answers", answer)
    return sides, answers


def measure(task, sides, answers):
    """A Result for each side. The answers of those that have none yet are added to `answers`."""
    models, original = {name: side.models() for name, side in sides.items()}, answers[ORIGINAL]
    answers |= {
        name: task.answers(models[name], original) for name in sides.keys() - answers.keys()
    }
    speeds = race({name: partial(task.work, each, original) for name, each in models.items()})
    return {
        name: Result(
            speeds[name], *task.quality(original, answers[name]), side.size / sides[ORIGINAL].size
        )
        for name, side in sides.items()
    }


def with_callers(task, sides, results):
    """The same files for many callers: ours in a batching pool, and the peers as they do best."""
    batching = ortkit.Batching(max_batch=8, pad={"sequence_length": 0})
    requests = [each.feeds for each in task.samples[::2]]
    with ortkit.Engine() as engine, ThreadPoolExecutor(CALLERS) as threads:
        pool = partial(engine.pool, provider="cpu", pool_size=usable_cores(), batching=batching)
        loads = {OURS: lambda file: pool(file).run, "NNCF": partial(on_openvino, hint="THROUGHPUT")}
        runs = {name: loads.get(name, s.load)(s.files["model"]) for name, s in sides.items()}
        speeds = race({n: lambda r=r: list(threads.map(r, requests)) for n, r in runs.items()})
    return {name: each._replace(speed=speeds[name]) for name, each in results.items()}


def in_sessions(task, sides, original):
    """Our files in ortkit's sessions, whose idle threads do not spin while the next model runs."""
    with ortkit.Engine() as engine:

        def load(file):
            session = engine.session(file, provider="cpu")
            return lambda feeds: session.run({name: feeds[name] for name in session.inputs})

        both = {ORIGINAL: sides[ORIGINAL], OURS: sides[OURS]._replace(load=load)}
        return race({n: partial(task.work, e.models(), original) for n, e in both.items()})[OURS]


def check(targets, task, results, reach):
    ours, peers = results[OURS], {name: results[name] for name in PEERS if name in results}
    for name, each in peers.items():
        print(f"  {name}: {each}, {each.size:.2f} of the size")
    targets.at_least("  speed", ours.speed, reach)
    targets.at_least(
        f"  {task.measure}", ours.quality, task.least, f"{ours.quality:.4f} {ours.note}"
    )
    better = [n for n, e in peers.items() if e.speed > ours.speed and e.quality > ours.quality]
    targets.at_most("  peers both faster and more accurate", len(better), 0, ", ".join(better))
    return [ours, *(peers.get(name, "") for name in PEERS), ", ".join(better) or "none"]


def run_row(targets, task, folder, given):
    """Gives the table's lines."""
    print(task.title, flush=True)
    sides, answers = known_sides(task, folder, given.peers)
    if given.prepare:
        return
    if not given.reuse:
        (folder / "command").unlink(missing_ok=True)
    output = folder / ("ortkit" if len(task.stems) > 1 else "ortkit.onnx")
    report = kept(folder / "command", partial(optimized, task.model, task.given, output))
    print(f"  {report['summary']} Layers left in float32: {len(report.get('left_alone', ()))}.")
    sides[OURS] = Side(task.files_in(report.get("output") or task.model), on_the_runtime)
    results = measure(task, sides, answers)
    cells = check(targets, task, results, task.speed)
    task.other_targets(targets, answers[ORIGINAL], answers[OURS])
    if report.get("output") and not report["left_alone"]:
        targets.at_most("  size, with every layer in int8", results[OURS].size, 0.333)
    targets.at_most("  the command's seconds", report["seconds"], MOST_SECONDS)
    targets.at_most("  the command's GB", report["gb"], MOST_GB)
    if len(task.stems) > 1:
        print(f"  in ortkit's sessions: {in_sessions(task, sides, answers[ORIGINAL]):.2f}x")
    command = f"{report['seconds']:.0f} s, {report['gb']:.1f} GB"
    yield [task.title, task.measure, *cells, f"{results[OURS].size:.2f}", command]
    if task.model == MINILM:
        print(title := f"{task.title}, {CALLERS} callers")
        cells = check(targets, task, with_callers(task, sides, results), CALLERS_SPEED)
        yield [title, task.measure, *cells, "", ""]


def memory(targets, task, folder):
    """Ten times the samples must take no more memory."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = task.given.read_text("utf-8").splitlines()
    more = (f"{line} {other.split()[0]} {n}" for n, other in enumerate(lines[:9]) for line in lines)
    (many := folder / "many.txt").write_text("\n".join(itertools.chain(lines, more)), "utf-8")
    few, lots = (optimized(task.model, e, folder / "ortkit.onnx")["gb"] for e in (task.given, many))
    targets.at_most("Ten times the sentences: memory", lots / few, 1.1)


def arguments(rows):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("rows", nargs="*", help=f"{', '.join(rows)}; and if it is named, memory")
    parser.add_argument("--exports", type=Path, default=Path(), help="holds the exports")
    parser.add_argument("--work", type=Path, help="keeps the peers' files and answers between runs")
    parser.add_argument("--data", type=Path, help="holds the samples. If absent, they are made")
    parser.add_argument("--root", type=Path, default=Path("/"), help="of the Debian packages")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--prepare", action="store_true", help="fill --work, and time nothing")
    parser.add_argument("--reuse", action="store_true", help="keep the last result of optimize too")
    given = parser.parse_args()
    if unknown := set(given.rows) - {*rows, "memory"}:
        parser.error(f"there is no row {unknown.pop()}")
    return given


def main(scratch):
    names = list(tasks(Path(), Path(), MINILM))
    given, targets = arguments(names), Targets()
    work = given.work or scratch
    if not (data := given.data or work / "data").exists():
        reach_data.make(data, given.root)
    table = [["Model", "Measure", OURS, *PEERS, "Better at both", "Size", "The command"]]
    table.append(["---"] * len(table[0]))
    for name in given.rows or names:
        rows = tasks(given.exports, data, MINILM)  # anew, which frees the last row's samples
        if name == "memory":
            memory(targets, rows["minilm"], work / name)
        else:
            table += run_row(targets, rows[name], work / name, given)
    print("", *(f"| {' | '.join(map(str, line))} |" for line in table), sep="\n")
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
