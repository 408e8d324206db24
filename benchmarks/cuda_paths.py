"""Times ortkit beside the bare runtime on an NVIDIA GPU. `bash benchmarks/cuda.sh` runs it.

The two sides of each case take turns, and the figure is the median of their ratios in each round.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import ortkit

ROUNDS = 31
ROUND_SECONDS = 0.02
STAGES = 4
SIZES = {"4 KiB": 2**10, "1 MiB": 2**18, "64 MiB": 2**24}


class Case(NamedTuple):
    """Each side returns something that `host_array` can read."""

    name: str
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

    return Case(f"chain of {STAGES} on the device", ours, theirs)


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

    return Case("binding, captured" if capture_graph else "binding", ours, theirs)


def transfers(engine: ortkit.Engine, x: Any) -> Iterator[Case]:
    """Host to host, against the runtime's `run` on pageable arrays."""
    model, feeds = negations(1), {"x": x}
    bare = bare_session(model)

    def theirs() -> Any:
        return bare.run(None, feeds)[0]

    plain = engine.session(model, provider="cuda")
    yield Case("run", lambda: plain.run(feeds)["y"], theirs)
    staged = engine.session(model, provider="cuda", pinned=True)
    yield Case("run, pinned=True", lambda: staged.run(feeds)["y"], theirs)
    pad = staged.scratchpad()
    yield Case("scratchpad, pinned=True", lambda: pad.run(feeds)["y"], theirs)
    pinned_x, pinned_y = (plain.device.empty(x.shape, x.dtype, pinned=True) for _ in range(2))
    pinned_x.copy_from(x)
    binding = plain.bind({"x": pinned_x}, {"y": pinned_y})

    def ours() -> Any:
        binding.run()
        return pinned_y

    yield Case("binding on pinned tensors", ours, theirs)


def host_array(result: Any) -> Any:
    return result.numpy() if isinstance(result, onnxruntime.OrtValue) else np.asarray(result)


def seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - started) / calls


def measure(case: Case) -> tuple[float, float, float]:
    """The median seconds of each side, and the median ratio."""
    np.testing.assert_array_equal(host_array(case.ours()), host_array(case.bare()))
    warm = max(seconds_per_call(side, 5) for side in (case.ours, case.bare))
    calls = max(1, round(ROUND_SECONDS / warm))
    ours, bare = [], []
    turns = [(case.ours, ours), (case.bare, bare)]
    for _ in range(ROUNDS):
        for side, samples in turns:
            samples.append(seconds_per_call(side, calls))
        turns.reverse()
    ratios = [mine / theirs for mine, theirs in zip(ours, bare, strict=True)]
    return statistics.median(ours), statistics.median(bare), statistics.median(ratios)


def main() -> None:
    print(f"{ortkit.Engine().device('cuda').info.name}, onnxruntime {onnxruntime.__version__}\n")
    print("| Case | Tensor | ortkit, ms | Bare, ms | Ratio |\n|---|---|---|---|---|")
    for size, elements in SIZES.items():
        x = np.random.default_rng(0).random(elements, np.float32)
        with ortkit.Engine() as engine:
            on_device = [chain(engine, x), bound(engine, x, False), bound(engine, x, True)]
            for case in (*on_device, *transfers(engine, x)):
                ours, bare, ratio = measure(case)
                print(
                    f"| {case.name} | {size} | {ours * 1e3:.3f} | {bare * 1e3:.3f} | {ratio:.2f} |"
                )


if __name__ == "__main__":
    main()
