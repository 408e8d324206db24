"""The OpenVINO provider: what ortkit adds to a run, what bfloat16 gains, and what `optimize` finds.

    python benchmarks/openvino_provider.py --exports DIR --work WORK [ROW ...]

It needs what benchmarks/optimize.py does, and shares its exports, its samples and its --work.
Speeds are over the bare runtime on the float32 files, with the sides taken in turn.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import reach_data
from harness import MINILM, Targets, in_turn, median_ratio
from reach_tasks import Embedding, tasks

import ortkit
from optimize import ORIGINAL, OURS, Side, known_sides, measure, on_the_runtime, optimized, race
from ortkit.model.source import locate
from ortkit_openvino import sdk
from ortkit_openvino.settings import Settings

ENGINE = ortkit.Engine()
BFLOAT16 = ortkit.Options(provider="openvino", provider_options={"precision": "BF16"})


def overhead(targets, rows, work):
    """Against the SDK called directly, with the same properties."""
    for threads in dict.fromkeys([1, ENGINE.session(MINILM).options.intra_threads]):
        session = ENGINE.session(MINILM, provider="openvino", intra_threads=threads)
        compiled = sdk.core().compile_model(locate(MINILM).path, *Settings.of(session.options))
        request = compiled.create_infer_request()
        for length in (18, 128):
            feeds = {name: np.ones((1, length), np.int64) for name in session.inputs}
            sides = {OURS: partial(session.run, feeds), "direct": partial(request.infer, feeds)}
            seconds = in_turn(sides, rounds=40, calls=5)
            ratio = median_ratio(seconds[OURS], seconds["direct"])
            targets.at_most(f"MiniLM, {length} tokens, on {threads}: over the SDK", ratio, 1.03)


def bfloat16(targets, rows, work):
    for task in (rows["encoder"], rows["vit"], rows["resnet"]):
        file, [sample] = task.files["model"], task.read(task.unseen, 1)
        runs = {ORIGINAL: on_the_runtime(file), OURS: ENGINE.session(file, BFLOAT16).run}
        speed = race(
            {n: lambda r=r, s=sample: [r(s.feeds) for _ in range(3)] for n, r in runs.items()}
        )
        targets.at_least(f"{task.title} in bfloat16: speed", speed[OURS], 1.6)


def searched(task, folder, provider, peers=()):
    """A Result for the original, for each peer, and for what `optimize` writes."""
    sides, answers = known_sides(task, folder, peers)
    report = optimized(task.model, task.given, folder / f"{provider}.onnx", "--provider", provider)
    print(f"  {report['summary']} It took {report['seconds']:.0f} s.")
    saved, written = report.get("options_file"), report.get("output")
    options = ortkit.Options.load(saved) if saved else ortkit.Options(provider="cpu")
    if provider != "all" and not saved:
        options = options.replace(provider=provider)
    sides[OURS] = Side(
        task.files_in(written or task.model), lambda f: ENGINE.session(f, options).run
    )
    return measure(task, sides, answers)


def resnet(targets, rows, work):
    results = searched(rows["resnet"], work / "resnet", "openvino", ["NNCF"])
    ours, theirs = results[OURS], results["NNCF"]
    targets.at_least("ResNet-50: speed over NNCF's", ours.speed / theirs.speed, 0.95, str(ours))
    targets.at_least("ResNet-50: % kept", 100 * ours.quality, 99, f"NNCF: {theirs}")


def encoder(targets, rows, work):
    ours = searched(rows["encoder"], work / "encoder", "all")[OURS]
    note = f"worst position's cosine {ours.quality:.4f}"
    targets.at_least("whisper-tiny's encoder: speed", ours.speed, 2, note)


def main(scratch):
    each_row = {row.__name__: row for row in (overhead, bfloat16, resnet, encoder)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(each_row))
    parser.add_argument("--exports", type=Path, default=Path(), help="holds the exports")
    parser.add_argument("--work", type=Path, default=scratch, help="keeps NNCF's file between runs")
    parser.add_argument("--data", type=Path, help="holds the samples. If absent, they are made")
    given, targets = parser.parse_args(), Targets()
    if unknown := set(given.rows) - each_row.keys():
        parser.error(f"there is no row {unknown.pop()}")
    data = given.data or given.work / "data"
    if given.rows != ["overhead"] and not data.exists():
        reach_data.make(data, Path("/"))
    rows = tasks(given.exports, data, MINILM)
    whole, file = rows["whisper"], given.exports / "whisper" / "encoder_model.onnx"
    # The two sets of clips change places, since the default limits need the larger one.
    rows["encoder"] = Embedding("whisper-tiny's encoder", file, whole.unseen, whole.given, 2, 2, 16)
    for name in given.rows or each_row:
        each_row[name](targets, rows, given.work)
    targets.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
