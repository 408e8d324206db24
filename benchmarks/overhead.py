"""What a call costs, as a ratio to the bare runtime's InferenceSession.run."""

import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import MINILM, Targets, in_turn, median_ratio

# isort: split
import numpy as np
import onnxruntime

import graphs
import ortkit
from ortkit.model.source import locate

engine, targets = ortkit.Engine(), Targets()


def sessions(model):
    """Both with their default settings."""
    bare = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return bare, engine.session(model, provider="cpu")


def report(work, seconds, side, target):
    bare = statistics.median(seconds["bare"]) * 1e6
    ratio = median_ratio(seconds[side], seconds["bare"])
    targets.at_most(work, ratio, target, f"bare: {bare:,.1f} us")


def one_node():
    bare, session = sessions(graphs.unary("Relu").SerializeToString())
    feeds = {"x": np.ones((1, 4), np.float32)}
    sides = {
        "bare": lambda: bare.run(None, feeds),
        "run": lambda: session.run(feeds),
        "binding": session.bind(feeds).run,
    }
    seconds = in_turn(sides, rounds=101, calls=2000)
    report("Session.run, one node", seconds, "run", 1.0)
    report("Binding.run, one node", seconds, "binding", 0.6)


def large_tensor():
    bare, session = sessions(graphs.unary("Relu").SerializeToString())
    feeds, pad = {"x": np.ones((4 << 20, 4), np.float32)}, session.scratchpad()
    out, prepared = np.empty_like(feeds["x"]), bare.io_binding()
    prepared.bind_cpu_input("x", feeds["x"])
    prepared.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    sides = {
        "bare": lambda: bare.run(None, feeds),
        "pad": lambda: pad.run(feeds),
        "floor": lambda: bare.run_with_iobinding(prepared),
    }
    seconds = in_turn(sides, rounds=41, calls=10, pause=0.1)
    report("Scratchpad.run, 64 MiB", seconds, "pad", 1.0)
    floor = median_ratio(seconds["floor"], seconds["bare"])
    print(f"{'  its floor, a bare prepared binding':<46}{floor:>8.2f}")


def minilm():
    bare, session = sessions(str(locate(MINILM).path))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 16))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    sides = {"bare": lambda: bare.run(None, feeds), "run": lambda: session.run(feeds)}
    seconds = in_turn(sides, rounds=81, calls=30, pause=0.1)
    report("Session.run, MiniLM at 16 tokens", seconds, "run", 1.02)


def idle_spin():
    """The default limit on spinning, against the runtime's own spin."""
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.random((256, 256), np.float32) / 256 for i in range(4)}
    nodes = [graphs.node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(4)]
    x, y = (graphs.tensor(name, [32, 256]) for name in ("x0", "x4"))
    ids = rng.integers(1000, 30000, (1, 16))
    sentence = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    rows = {"x0": np.ones((32, 256), np.float32)}
    for name, model, feeds, calls in (
        ("a small MLP", graphs.model(nodes, [x], [y], weights), rows, 1000),
        ("MiniLM", locate(MINILM).path, sentence, 30),
    ):
        sides = {
            side: partial(engine.session(model, provider="cpu", spin=spin).run, feeds)
            for side, spin in (("bare", True), ("bounded", None))
        }
        seconds = in_turn(sides, rounds=41, calls=calls, pause=0.1)
        report(f"Bounded spin, back to back, {name}", seconds, "bounded", 1.03)
        used = {side: [] for side in sides}
        for side in [*sides] * 5:
            time.sleep(0.2)
            started = time.process_time()
            for _ in range(30):
                sides[side]()
                time.sleep(1 / 30)
            used[side].append(time.process_time() - started)
        report("  its CPU time at 30 calls a second", used, "bounded", 0.5)


def decoder():
    """One step after 256 tokens. $DECODER is an export of a decoder with a key-value cache."""
    if not (path := os.environ.get("DECODER")):
        print("Session.run, a decoder: set DECODER, as docs/performance.md says")
        return
    bare, session = sessions(str(locate(path).path))
    feeds = {}
    for name, spec in session.inputs.items():
        free = iter((1, 256 if len(spec.shape) == 4 else 257 if "mask" in name else 1))
        shape = [dim if isinstance(dim, int) else next(free) for dim in spec.shape]
        feeds[name] = np.ones(shape, spec.dtype)
    sides = {"bare": lambda: bare.run(None, feeds), "run": lambda: session.run(feeds)}
    seconds = in_turn(sides, rounds=81, calls=10, pause=0.1)
    report(f"Session.run, a decoder with {len(session.outputs)} outputs", seconds, "run", 1.02)


def many_inputs():
    """Ten times the inputs and outputs should cost about ten times the time."""

    def calls(count):
        nodes = [graphs.node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(count)]
        xs, ys = ([graphs.tensor(f"{c}{i}", ["n", 1]) for i in range(count)] for c in "xy")
        model = graphs.model(nodes, xs, ys).SerializeToString()
        session = engine.session(model, provider="cpu", intra_threads=1)
        feeds = {f"x{i}": view for i, view in enumerate(np.ones((count, 2, 1), np.float32))}
        pad, out = session.scratchpad(), session.run(feeds)

        def refuse():
            with contextlib.suppress(ortkit.InputError):
                session.run(dict(list(feeds.items())[:-1]))

        return {
            "Scratchpad.run": lambda: pad.run(feeds),
            "bind": lambda: session.bind(feeds, out),
            "a batching pool": lambda: engine.pool(model, batching=ortkit.Batching()).close(),
            "a missing input": refuse,
        }

    few, many = calls(150), calls(1500)
    for name in few:
        seconds = in_turn({"few": few[name], "many": many[name]}, rounds=7)
        ratio = median_ratio(seconds["many"], seconds["few"])
        targets.at_most(f"1,500 inputs against 150: {name}", ratio, 20)


def start_up():
    """Timed inside each new interpreter, from before the import until the session exists."""
    programs = {
        "bare": "import onnxruntime as o; o.InferenceSession(path, None, ['CPUExecutionProvider'])",
        "ortkit": "import ortkit; ortkit.Engine().session(path)",
    }
    template = "import sys, time; path = sys.argv[1]; t = time.perf_counter(); {}; "
    template += "print(time.perf_counter() - t)"
    seconds = {name: [] for name in programs}
    for package in ("ortkit", "providers"):  # as installing does
        compileall.compile_dir(Path(ortkit.__file__).parents[1] / package, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        path = graphs.save(graphs.unary("Relu"), Path(folder) / "model.onnx")
        for _ in range(31):
            for name, program in programs.items():
                command = [sys.executable, "-c", template.format(program), path]
                seconds[name].append(float(subprocess.check_output(command, cwd=folder)))
    report("import and first session", seconds, "ortkit", 1.5)


def buffer_import():
    cpu = engine.device("cpu")
    small, large = np.zeros(1 << 10, np.uint8), np.zeros(1 << 30, np.uint8)
    ways = {
        "from_host": cpu.from_host,
        "from_dlpack": lambda array: cpu.from_dlpack(array.__dlpack__()),
        "from_pointer": lambda array: cpu.from_pointer(array.ctypes.data, array.shape, "u1", array),
    }
    for name, way in ways.items():
        sides = {"small": lambda way=way: way(small), "large": lambda way=way: way(large)}
        seconds = in_turn(sides, rounds=31, calls=300)
        ratio = median_ratio(seconds["large"], seconds["small"])
        note = f"{statistics.median(seconds['large']) * 1e6:.0f} us"
        targets.at_most(f"{name}, 1 GiB against 1 KiB", ratio, 1.2, note)


if __name__ == "__main__":
    print(f"onnxruntime {onnxruntime.__version__}")
    for benchmark in (
        one_node,
        large_tensor,
        minilm,
        idle_spin,
        decoder,
        many_inputs,
        start_up,
        buffer_import,
    ):
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
    targets.exit()
