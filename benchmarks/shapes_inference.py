"""Shape inference beside the other engines: ONNX's node tests, real models, and growth.

Needs the `hub` extra and magika. The other engines need sympy and onnx-shape-inference.
"""

import collections
import contextlib
import copy
import importlib.util
import io
import logging
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
from harness import MINILM, Targets, in_turn, median_ratio

import large_graphs
import real_shapes
from node_cases import node_cases
from ortkit.model.source import locate
from ortkit.shapes.protos import declared_edge

PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
VERDICTS = ("right", "unknown", "wrong", "crash")


def with_onnx(model):
    return outputs_of(onnx.shape_inference.infer_shapes(model, data_prop=True))


def with_runtime_tool(model):
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    # It saves the model in the working folder when it gives up.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        inferred = SymbolicShapeInference.infer_shapes(model, auto_merge=True)
    return outputs_of(inferred or model)  # None is how it declines a model


def with_onnx_shape_inference(model):
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes

    return outputs_of(onnx_ir.to_proto(infer_symbolic_shapes(onnx_ir.from_proto(model))))


def outputs_of(model):
    return {each.name: declared_edge(each.type) for each in model.graph.output}


ENGINES = {  # each with the module that it needs
    "onnx.shape_inference": (with_onnx, "onnx"),
    "onnxruntime's symbolic tool": (with_runtime_tool, "sympy"),
    "onnx-shape-inference": (with_onnx_shape_inference, "onnx_shape_inference"),
    "ortkit": (real_shapes.infer, "ortkit"),
}


def judge(engine, case):
    """The verdict on a case's worst output."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            edges = engine(copy.deepcopy(case.model))
        found = [
            real_shapes.verdict(edges[name], shape, outputs_of(case.model)[name].dtype)
            for name, shape in case.expected.items()
        ]
    except Exception:
        return "crash"
    return max(found, key=VERDICTS.index)


def node_tests(targets):
    cases, scores = node_cases(), {}
    print(f"{f'{len(cases)} node tests':<30}" + "".join(f"{name:>9}" for name in VERDICTS))
    for name, (engine, module) in ENGINES.items():
        if importlib.util.find_spec(module) is None:
            print(f"{name:<30}not run: {module} is not installed")
            continue
        scores[name] = collections.Counter(judge(engine, case) for case in cases)
        print(f"{name:<30}" + "".join(f"{scores[name][each]:>9}" for each in VERDICTS), flush=True)
    ours = scores.pop("ortkit")
    best_other = max(score["right"] for score in scores.values())
    targets.at_least("node tests right", ours["right"], max(2050, best_other + 1))
    targets.at_most("node tests wrong", ours["wrong"], 0)
    targets.at_most("node tests crashed", ours["crash"], 0)


def compare(model, requests):
    """Counts of values by verdict. Each request is checked symbolically, then at its sizes."""
    run, symbolic, counts = (
        real_shapes.observer(model),
        real_shapes.infer(model),
        collections.Counter(),
    )
    for feeds in requests:
        values, concrete = run(feeds), {name: array.shape for name, array in feeds.items()}
        for shapes in (symbolic, real_shapes.infer(model, concrete)):
            found = real_shapes.verdicts(shapes, values, real_shapes.sizes_in(model, feeds))
            counts.update({verdict: len(names) for verdict, names in found.items()})
    return counts, f"{counts['right'] / counts.total():.0%} of {len(values)} values known"


def minilm(targets, folder):
    for label, address in {
        "float": MINILM,
        "int8": MINILM.replace(".onnx", "_quantized.onnx"),
    }.items():
        model = onnx.load(locate(address).path)
        requests = [
            {each.name: np.ones(shape, np.int64) for each in model.graph.input}
            for shape in ((1, 1), (3, 17))
        ]
        forms = {
            label: model,
            f"{label}, optimised": real_shapes.optimised(model, folder / "m.onnx"),
        }
        for name, form in forms.items():
            counts, note = compare(form, requests)
            missed = counts["unknown"] + counts["wrong"]
            targets.at_most(f"MiniLM {name}: unknown or wrong", missed, 0, note)


def piper_and_magika(targets):
    speech = [
        {
            "input": np.ones((1, length), np.int64),
            "input_lengths": np.int64([length]),
            "scales": np.float32([0.667, 1, 0.8]),
        }
        for length in (3, 21)
    ]
    files = [{"bytes": np.ones((count, 2048), np.int32)} for count in (1, 3)]
    package = Path(importlib.util.find_spec("magika").origin).parent
    models = {
        "Piper": (locate(PIPER).path, speech),
        "magika": (max(package.rglob("*.onnx")), files),
    }
    for name, (path, requests) in models.items():
        counts, note = compare(onnx.load(path), requests)
        targets.at_most(f"{name}: wrong", counts["wrong"], 0, note)


def growth(targets):
    small, big = (large_graphs.with_blocks(count).SerializeToString() for count in (200, 2000))
    sides = {"small": lambda: real_shapes.infer(small), "big": lambda: real_shapes.infer(big)}
    seconds = in_turn(sides, rounds=3)
    note = f"{min(seconds['big']):.2f} s for 10,000 nodes"
    targets.at_most(
        "time for 10x the nodes", median_ratio(seconds["big"], seconds["small"]), 12, note
    )


def huge_weights(targets, folder):
    path = large_graphs.with_huge_weights(folder)
    tracemalloc.start()
    shapes = real_shapes.infer(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shapes["y"].shape == ("n", 16384)
    targets.at_most("3 GiB model: MiB allocated by Python", peak / 2**20, 16)


def main():
    logging.disable(logging.CRITICAL)  # the other engines log each case that they miss
    targets = Targets()
    node_tests(targets)
    with tempfile.TemporaryDirectory() as folder:
        minilm(targets, Path(folder))
        piper_and_magika(targets)
        growth(targets)
        huge_weights(targets, Path(folder))
    targets.exit()


if __name__ == "__main__":
    main()
