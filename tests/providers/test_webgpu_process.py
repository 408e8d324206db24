"""What WebGPU does once for each process, and what would abort one. Each test has its own."""

import os
import sys

import pytest

import isolation

SETUP = """
x = np.arange(8, dtype=np.float32).reshape(2, 4)
def load(engine=engine, provider="webgpu", **options):
    return engine.session(graphs.double(), provider=provider, provider_options=options)
def works(session):
    return (session.run({"x": x})["y"] == 2 * x).all()
"""


def run(code):
    # Not run_isolated: the library prints its driver's warnings.
    child = isolation.start(code, isolation.PRELUDE + SETUP)
    out, err = isolation.finish(child)
    assert child.returncode == 0, err
    return out


def test_without_the_package_it_says_what_to_install():
    out = run("""
        sys.modules["onnxruntime_ep_webgpu"] = None
        print(refused(engine.device, "webgpu"))
    """)
    assert "pip install onnxruntime-ep-webgpu" in out


def test_importing_the_plugin_loads_no_runtime():
    run("import ortkit_webgpu; assert not any('onnxruntime' in name for name in sys.modules)")


@pytest.mark.webgpu
def test_a_runtime_that_is_too_old_is_refused():
    out = run("""
        import onnxruntime
        onnxruntime.__version__ = "1.30.0"
        print(refused(engine.device, "webgpu"))
    """)
    assert 'pip install "onnxruntime>=1.31"' in out


@pytest.mark.webgpu
def test_engines_and_threads_share_one_registration():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda _: works(load(ortkit.Engine())), range(8)))
    """)


@pytest.mark.webgpu
def test_the_applications_own_registration_is_adopted():
    run("""
        import onnxruntime, onnxruntime_ep_webgpu as library
        onnxruntime.register_execution_provider_library("mine", library.get_library_path())
        assert works(load())
    """)


@pytest.mark.webgpu
@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's drivers can be hidden")
def test_an_unusable_driver_is_an_error_whatever_comes_first(monkeypatch, tmp_path):
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "missing.json"))
    out = run("""
        device = engine.device("webgpu")
        print(refused(device.empty, (4,), np.float32))
        print(refused(device.from_host, x))
        print(refused(device.from_pointer, 4096, (4,), np.float32))
        print(refused(load))
        device.synchronize()
        print(load(provider=["webgpu", "cpu"]).fallbacks["webgpu"])
    """)
    assert out.count("cannot start its adapter") == out.count("Vulkan driver") == 5


@pytest.mark.webgpu
def test_auto_does_not_start_a_software_adapter(engine):
    if not engine.device("webgpu").info.software:
        pytest.skip("this adapter is hardware")
    run("""
        from ortkit_webgpu import _adapter
        session = load(provider="auto")
        assert session.provider == "cpu" and "software" in session.fallbacks["webgpu"]
        assert not _adapter.is_started()
    """)


@pytest.mark.webgpu
def test_adapter_options_are_set_by_the_first_session():
    run("""
        assert "Invalid power preference" in refused(load, powerPreference="none")
        assert works(load(powerPreference="low-power"))
        assert works(load(powerPreference="low-power")) and works(load())
        assert "already started" in refused(load, powerPreference="high-performance")
    """)


@pytest.mark.webgpu
def test_dropping_things_while_another_thread_runs():
    """The bare runtime crashes within a few hundred releases."""
    run("""
        session, done, results = load(), threading.Event(), []
        def keep_running():
            while not done.is_set():
                results.append(works(session))
        things = [session.device.empty((2, 4), np.float32) for _ in range(3000)]
        things += [session.run_tensors({"x": x}) for _ in range(300)]
        for _ in range(20):
            binding = load().bind({"x": x})
            binding.run()
            things.append(binding)
        del binding
        runner = threading.Thread(target=keep_running)
        runner.start()
        while things:
            cycle = [things.pop()]
            cycle.append(cycle)  # so that it is the collector that frees it
            del cycle
            gc.collect(0)
            time.sleep(0)
        done.set()
        runner.join()
        assert results and all(results)
    """)


@pytest.mark.webgpu
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_is_refused_and_exits(tmp_path, monkeypatch):
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(tmp_path))  # filling it starts more threads
    run("""
        tensor = load().run_tensors({"x": x})["y"]
        if os.fork() == 0:
            import signal
            signal.alarm(30)  # a hang is then a failure, and leaves no process behind
            for use in (tensor.to_numpy, load, lambda: tensor.device.from_host(x)):
                assert "forked" in refused(use)
            del tensor, use
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
        assert (tensor.to_numpy() == 2 * x).all()
    """)
