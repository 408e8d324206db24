"""Whether resident memory stays flat over many calls and many shapes."""

import itertools
import tracemalloc

from harness import Targets

# isort: split
import numpy as np
import psutil
from onnx.numpy_helper import from_array

import graphs
import ortkit
from graphs import node, tensor

CALLS, SHAPES, MIB = 200_000, 10_000, 1 << 20
engine, targets = ortkit.Engine(), Targets()


def growth_in_mib(call, count):
    """Over `count` calls, after a twentieth as many to warm up."""
    for _ in range(count // 20):
        call()
    before = psutil.Process().memory_info().rss
    for _ in range(count):
        call()
    return (psutil.Process().memory_info().rss - before) / MIB


def chain(shape, length=20):
    """Nodes that the runtime cannot fuse, so that it has intermediate values to plan."""
    names = ["x", *(f"v{index}" for index in range(length - 1)), "y"]
    operators = itertools.cycle(["Sin", "Abs", "Neg"])
    nodes = [node(next(operators), [a], [b]) for a, b in itertools.pairwise(names)]
    return graphs.model(nodes, [tensor("x", shape)], [tensor("y", shape)])


def many_calls():
    session = engine.session(graphs.double(), provider="cpu")
    x, cpu = np.ones((64, 4), np.float32), session.device
    pad, pool = session.scratchpad(), engine.pool(graphs.double(), provider="cpu")
    routes = {
        "run": lambda: session.run({"x": x}),
        "run_tensors": lambda: session.run_tensors({"x": x}),
        "Binding.run": session.bind({"x": x}).run,
        "Scratchpad.run": lambda: pad.run({"x": x}),
        "Pool.run": lambda: pool.run({"x": x}),
        "DLPack in and out": lambda: np.from_dlpack(cpu.from_dlpack(x.__dlpack__())),
        "from_pointer": lambda: cpu.from_pointer(x.ctypes.data, x.shape, x.dtype, x).to_numpy(),
    }
    for name, call in routes.items():
        targets.at_most(f"MiB gained in {CALLS:,} calls: {name}", growth_in_mib(call, CALLS), 1)


def many_shapes():
    pad = engine.session(chain(["n"]), provider="cpu").scratchpad()
    sizes = itertools.count(2 * SHAPES, -1)  # largest first, so no buffer has to grow
    growth = growth_in_mib(lambda: pad.run({"x": np.ones(next(sizes), np.float32)}), SHAPES)
    targets.at_most(f"MiB gained in {SHAPES:,} shapes: Scratchpad.run", growth, 1)


def steady_scratchpad():
    pad = engine.session(graphs.double(), provider="cpu", mem_arena=False).scratchpad()
    feeds = {"x": np.ones((4 * MIB, 4), np.float32)}
    addresses = {pad.run(feeds)["y"].ctypes.data}
    tracemalloc.start()
    addresses.update(pad.run(feeds)["y"].ctypes.data for _ in range(20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    targets.at_most("KiB allocated by a 64 MiB scratchpad run", peak / 1024, 16)
    targets.at_most("addresses of its output in 21 runs", len(addresses), 1)


def closing():
    """Weights small enough that the C library would keep them in its heap."""
    names = ["x", *(f"v{index}" for index in range(99)), "y"]
    nodes = [node("MatMul", [a, f"{a}.w"], [b]) for a, b in itertools.pairwise(names)]
    model = graphs.model(nodes, [tensor("x", ["n", 512])], [tensor("y", ["n", 512])])
    random = np.random.default_rng(0)
    for name in names[:-1]:
        model.graph.initializer.append(from_array(random.random((512, 512), "f4"), f"{name}.w"))
    data, resident = model.SerializeToString(), lambda: psutil.Process().memory_info().rss
    engine.session(graphs.double(), provider="cpu").close()  # loads the runtime, which stays
    before = resident()
    with engine.session(data, provider="cpu"):
        loaded = resident()
    kept = (resident() - before) / (loaded - before)
    targets.at_most("share of a 100 MiB model kept after close", kept, 0.1)


if __name__ == "__main__":
    closing()
    many_shapes()
    many_calls()
    steady_scratchpad()
    targets.exit()
