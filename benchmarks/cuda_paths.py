"""Times ortkit beside the bare runtime on an NVIDIA GPU. `bash benchmarks/cuda.sh` runs it.

The two sides of each case take turns, and the figure is the median of their ratios in each round.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from harness import in_turn, median_ratio
from onnx import TensorProto, helper

import ortkit
from ortkit import runtime

onnxruntime = runtime.load()

ROUNDS = 31
ROUND_SECONDS = 0.02
STAGES = 4
SIZES = {"4 KiB": 2**10, "1 MiB": 2**18, "64 MiB": 2**24}


class Case(NamedTuple):
    """Each side returns something that `host_array` can read."""

    ours: Callable[[], Any]
    bare: Callable[[], Any]


def negations(count: int) -> bytes:
    names = ["x", *(f"t{index}" for index in range(count - 1)), "y"]
    nodes = [helper.make_node("Neg", [names[i]], [names[i + 1]]) for i in range(count)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in "xy")
    graph = helper.make_graph(nodes, "negations", [x], [y])
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def bare_session(model: bytes) -> Any:
    session = onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise SystemExit("The bare runtime fell back to the CPU.")
    return session


def bare_value(array: Any) -> Any:
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def chain(engine: ortkit.Engine, x: Any) -> Case:
    """Several runs, each fed the last one's output where it lies."""
    session, bare = engine.session(negations(1), provider="cuda"), bare_session(negations(1))
    first_tensor, first_value = session.device.from_host(x), bare_value(x)

    def ours() -> Any:
        tensor = first_tensor
        for _ in range(STAGES):
            tensor = session.run_tensors({"x": tensor})["y"]
        return tensor

    def theirs() -> Any:
        value = first_value
        for _ in range(STAGES):
            binding = bare.io_binding()
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("y", "cuda", 0)
            bare.run_with_iobinding(binding)
            value = binding.get_outputs()[0]
        return value

    return Case(ours, theirs)


def bound(engine: ortkit.Engine, x: Any, capture_graph: bool) -> Case:
    """Against a prepared binding that launches each kernel."""
    model = negations(33)
    session = engine.session(model, provider="cuda", capture_graph=capture_graph)
    y, bare, bare_y = session.device.empty(x.shape, x.dtype), bare_session(model), bare_value(x)
    binding, bare_x = session.bind({"x": session.device.from_host(x)}, {"y": y}), bare_value(x)
    bare_binding = bare.io_binding()
    bare_binding.bind_ortvalue_output("y", bare_y)
    bare_binding.bind_ortvalue_input("x", bare_x)

    def ours() -> Any:
        binding.run()
        return y

    def theirs(held: Any = bare_x) -> Any:
        bare.run_with_iobinding(bare_binding)
        return bare_y

    return Case(ours, theirs)


def from_the_host(engine: ortkit.Engine, x: Any, way: str, *, pinned: bool) -> Case:
    """Host to host, against the runtime's `run` on pageable arrays."""
    model, feeds = negations(1), {"x": x}
    session, bare = engine.session(model, provider="cuda", pinned=pinned), bare_session(model)
    run = session.scratchpad().run if way == "scratchpad" else session.run
    return Case(lambda: run(feeds)["y"], lambda: bare.run(None, feeds)[0])


def pinned_tensors(engine: ortkit.Engine, x: Any) -> Case:
    """The same through a binding, which saves the copy into pinned memory."""
    session, bare = engine.session(negations(1), provider="cuda"), bare_session(negations(1))
    pinned_x, pinned_y = (session.device.empty(x.shape, x.dtype, pinned=True) for _ in range(2))
    pinned_x.copy_from(x)
    binding = session.bind({"x": pinned_x}, {"y": pinned_y})

    def ours() -> Any:
        binding.run()
        return pinned_y

    return Case(ours, lambda: bare.run(None, {"x": x})[0])


CASES: dict[str, Callable[[ortkit.Engine, Any], Case]] = {
    "chain": chain,
    "binding": partial(bound, capture_graph=False),
    "captured_binding": partial(bound, capture_graph=True),
    "run": partial(from_the_host, way="run", pinned=False),
    "pinned_run": partial(from_the_host, way="run", pinned=True),
    "pinned_scratchpad": partial(from_the_host, way="scratchpad", pinned=True),
    "pinned_tensors": pinned_tensors,
}


def host_array(result: Any) -> Any:
    return result.numpy() if isinstance(result, onnxruntime.OrtValue) else np.asarray(result)


def measure(case: Case) -> str:
    np.testing.assert_array_equal(host_array(case.ours()), host_array(case.bare()))
    warm = max(map(statistics.median, in_turn(case._asdict(), rounds=5).values()))
    seconds = in_turn(case._asdict(), rounds=ROUNDS, calls=max(1, round(ROUND_SECONDS / warm)))
    ours, bare = (statistics.median(seconds[side]) * 1e3 for side in Case._fields)
    ratio = median_ratio(seconds["ours"], seconds["bare"])
    return f"ortkit {ours:8.3f} ms, bare {bare:8.3f} ms, ratio {ratio:.2f} {ratio.range}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--small", action="store_true", help="only the smallest tensor")
    arguments = parser.parse_args()
    if arguments.list:
        print(*CASES)
        return
    sizes = list(SIZES.items())[: 1 if arguments.small else None]
    for name, (size, elements) in itertools.product(arguments.cases, sizes):
        x = np.random.default_rng(0).random(elements, np.float32)
        with ortkit.Engine() as engine:
            print(f"{name:<18}{size:>7}  {measure(CASES[name](engine, x))}", flush=True)


if __name__ == "__main__":
    main()
