"""What a call costs, as a ratio to the bare runtime's InferenceSession.run."""

import compileall
import statistics
import subprocess
import sys
import tempfile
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
    report("Scratchpad.run, 64 MiB", seconds, "pad", 0.85)
    floor = median_ratio(seconds["floor"], seconds["bare"])
    print(f"{'  its floor, a bare prepared binding':<46}{floor:>8.2f}")


def minilm():
    bare, session = sessions(str(locate(MINILM).path))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 16))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    sides = {"bare": lambda: bare.run(None, feeds), "run": lambda: session.run(feeds)}
    seconds = in_turn(sides, rounds=81, calls=30, pause=0.1)
    report("Session.run, MiniLM at 16 tokens", seconds, "run", 1.02)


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
    report("import and first session", seconds, "ortkit", 1.6)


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
    for benchmark in (one_node, large_tensor, minilm, start_up, buffer_import):
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
    targets.exit()
