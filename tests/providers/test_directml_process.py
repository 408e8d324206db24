"""What can crash the process, or must come before DirectML starts: each in a child of its own."""

import ctypes
import sys

import pytest

import graphs
import ortkit
from isolation import PRELUDE, run_isolated

ON_DIRECTML = (
    PRELUDE
    + """
import direct3d
X = np.arange(8, dtype=np.float32).reshape(2, 4)
def load(model=None, provider="directml"):
    return engine.session(model or graphs.double(), provider=provider)
"""
)


@pytest.mark.skipif(sys.platform == "win32", reason="DirectML exists here")
def test_other_systems_are_told_why_not(engine):
    with pytest.raises(ortkit.ProviderError, match="only on Windows"):
        engine.device("directml")


@pytest.mark.skipif(sys.platform == "win32", reason="DirectML exists here")
def test_the_probe_loads_nothing_on_the_wrong_wheel():
    run_isolated("""
        refused(engine.device, "directml")
        loaded = {name for name in sys.modules if name.startswith("ortkit_directml.")}
        assert loaded == {"ortkit_directml._identity"}, loaded
    """)


@pytest.mark.directml
def test_a_session_survives_the_end_of_a_newer_one():
    code = """
        import ml_dtypes

        nodes = [
            graphs.node("MatMul", ["x", "a"], ["t"]),
            graphs.node("Neg", ["t"], ["u"]),
            graphs.node("MatMul", ["u", "b"], ["y"]),
        ]
        weights = {name: np.eye(4, dtype=np.float32) for name in "ab"}
        x, y = graphs.tensor("x", (2, 4)), graphs.tensor("y", (2, 4))
        needs_scratch = load(graphs.model(nodes, [x], [y], weights))

        load().close()
        gc.collect()
        assert (needs_scratch.run({"x": X})["y"] == -X).all()

        # Nothing implements this, which comes out only once the providers have been set up.
        refused(load, graphs.unary("Neg", dtype=ml_dtypes.bfloat16))
        gc.collect()
        assert (needs_scratch.run({"x": X})["y"] == -X).all()
    """
    run_isolated(code, ON_DIRECTML)


@pytest.mark.directml
def test_the_collector_frees_while_other_threads_run():
    code = """
        from concurrent.futures import ThreadPoolExecutor

        shared, device = load(), engine.device("directml")

        def work(thread):
            for turn in range(60):
                x = X + 100 * thread + turn
                session = load() if turn % 30 == 0 else shared
                y = session.run_tensors({"x": device.from_host(x)})["y"]
                binding = session.bind({"x": y})
                binding.run()
                assert (binding.outputs["y"].to_numpy() == 4 * x).all()
                cycle = [session, y, binding]
                cycle.append(cycle)

        gc.freeze()
        with ThreadPoolExecutor(3) as threads:
            jobs = [threads.submit(work, thread) for thread in range(3)]
            while not all(job.done() for job in jobs):
                gc.collect()
                time.sleep(0.002)
        for job in jobs:
            job.result()
    """
    run_isolated(code, ON_DIRECTML)


@pytest.mark.directml
def test_exit_is_clean_with_everything_open_and_no_onnx_imported(tmp_path):
    path = graphs.save(graphs.double(), tmp_path / "double.onnx")
    code = f"""
        session = ortkit.Engine().session({str(path)!r}, provider="directml")
        y = session.run_tensors({{"x": np.ones((2, 4), np.float32)}})["y"]
        binding = session.bind({{"x": y}})
        binding.run()
        assert "onnx" not in sys.modules
    """
    run_isolated(code, "import sys, numpy as np, ortkit\n")


@pytest.mark.directml
def test_each_adapter_has_its_own_memory_and_the_fastest_is_the_default():
    code = """
        direct3d.pretend_adapters([{}, {}], fastest_first=[1, 0])
        fast, slow = engine.device("directml"), engine.device("directml:0")
        assert (fast.info.name, slow.info.name) == ("Adapter \\u21161", "Adapter \\u21160")
        assert engine.device() == fast
        assert engine.device(slow.name) == slow

        on_fast, on_slow = load(), load(provider="directml:0")
        y = on_fast.run_tensors({"x": fast.from_host(X)})["y"]
        assert "tensor.to" in refused(on_slow.run, {"x": y})
        for route in routes.ALL:
            assert (route(on_fast, {"x": y})["y"] == 4 * X).all()
            assert (route(on_slow, {"x": y.to(slow)})["y"] == 4 * X).all()

        wrap = lambda address, **kind: slow.from_pointer(address, X.shape, X.dtype, **kind)
        assert "on adapter 1" in refused(wrap, y.data_ptr, kind="allocation")
        assert "adapter 0" in refused(wrap, direct3d.Resource(fast, 256).address)
    """
    skip_unless_wine()
    run_isolated(code, ON_DIRECTML)


@pytest.mark.directml
def test_auto_passes_over_software_adapters():
    code = """
        direct3d.pretend_adapters([{"flags": 2}, {"ids": (0x1414, 0x8C)}], fastest_first=[0, 1])
        assert all(engine.device(f"directml:{number}").info.software for number in (0, 1))
        session = load(provider="auto")
        assert session.provider == "cpu"
        assert "software" in session.fallbacks["directml"]
        assert "software adapter" in refused(load)
    """
    skip_unless_wine()
    run_isolated(code, ON_DIRECTML)


def skip_unless_wine():
    if not hasattr(ctypes.CDLL("ntdll"), "wine_get_version"):
        pytest.skip("Only Wine makes a second device on one adapter")
