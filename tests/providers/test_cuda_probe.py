"""Why CUDA cannot run. Each case has a process to itself, as a library cannot be unloaded."""

import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import onnxruntime
import pytest

import fake_cuda
from ortkit_cuda.probe import _has_bindings

HAS_GPU_WHEEL = "CUDAExecutionProvider" in onnxruntime.get_available_providers()

# No machine has the libraries of this version, whatever else is installed.
PROBE_FOR_CUDA_99 = """
from ortkit_cuda.probe import probe
found = probe("99.0", "1.32.0")
print(json.dumps([d.name for d in found] if isinstance(found, list) else str(found)))
"""
LIBRARIES = ("cudart.so.99", "cublas.so.99", "cublasLt.so.99", "curand.so.10", "cudnn.so.9")
# The bus is a folder that the test fills, as this machine's may have a GPU.
CHOOSE_PROVIDERS = """
import graphs, numpy as np, ortkit, ortkit_cuda.probe, os, pathlib, warnings
ortkit_cuda.probe._BUS = pathlib.Path(os.environ["BUS"])
engine, found = ortkit.Engine(), []
try:
    engine.session(graphs.double(), provider="cuda")
except ortkit.ProviderError as error:
    reason = str(error)
for provider in ("auto", ["cuda", "cpu"]):
    with warnings.catch_warnings(record=True) as warned:
        session = engine.session(graphs.double(), provider=provider)
    assert (session.run({"x": np.ones((1, 4), np.float32)})["y"] == 2).all()
    assert session.fallbacks["cuda"] == reason
    found.append([str(each.message) for each in warned])
print(json.dumps([reason, *found]))
"""
NVIDIA_GPU = "pci:v000010DEd00002330sv000010DEsd000016C1bc03sc02i00\n"
NVIDIA_AUDIO = "pci:v000010DEd000022BAsv000010DEsd000016C1bc04sc03i00\n"

without_a_driver = pytest.mark.skipif(
    sys.platform != "linux" or fake_cuda.has_a_driver(), reason="needs Linux with no driver"
)
with_bindings = pytest.mark.skipif(not _has_bindings(), reason="needs cuda-bindings")


def run(script, *, driver=None, site=None, **environment):
    """What the script prints, as JSON. It may print nothing else, on either stream."""
    if driver is not None:
        with tempfile.TemporaryDirectory() as folder:
            fake_cuda.build_driver(Path(folder), **driver)
            return run(script, site=site, LD_LIBRARY_PATH=folder, **environment)
    folders = [Path(fake_cuda.__file__).parent, *([site] if site else [])]
    folders += filter(None, [os.environ.get("PYTHONPATH")])
    inherited = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(
        [sys.executable, "-c", f"import json, sys\n{textwrap.dedent(script)}"],
        env={**inherited, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.skipif(HAS_GPU_WHEEL, reason="needs a runtime without CUDA")
def test_the_wrong_wheel_is_found_without_starting_the_driver():
    script = """
        import ortkit
        try:
            ortkit.Engine().device("cuda")
        except ortkit.ProviderError as error:
            print(json.dumps([str(error), [name for name in sys.modules if "cuda" in name]]))
    """
    reason, modules = run(script)
    assert "built without CUDA" in reason
    assert 'pip install "onnxruntime-gpu' in reason
    assert not [name for name in modules if name.startswith(("cuda", "ortkit_cuda.driver"))]


@without_a_driver
@pytest.mark.parametrize(
    ("driver", "environment", "expected"),
    [
        (None, {}, "no NVIDIA driver (libcuda.so.1). On a machine with an NVIDIA GPU, install"),
        ({"init_status": 34}, {}, "no NVIDIA driver"),
        ({"init_status": 803}, {}, "SYSTEM_DRIVER_MISMATCH. Check nvidia-smi"),
        ({"has_functions": False}, {}, "driver is too old"),
        ({"devices": 0}, {}, "finds no GPU. Check that nvidia-smi"),
        ({"devices": 0}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ({"devices": 1, "version": 12040}, {}, "up to 12.4, and this onnxruntime-gpu needs CUDA"),
        ({"devices": 1, "version": 99000}, {}, "cannot load libcudart.so.99, libcublasLt.so.99"),
    ],
)
@with_bindings
def test_each_obstacle_has_its_own_finding(driver, environment, expected):
    assert expected in run(PROBE_FOR_CUDA_99, driver=driver, **environment)


@without_a_driver
def test_missing_bindings_are_named():
    script = f"sys.modules['cuda'] = None\n{PROBE_FOR_CUDA_99}"
    assert "pip install cuda-bindings" in run(script, driver={"devices": 1})


@without_a_driver
def test_broken_bindings_are_named(tmp_path):
    (tmp_path / "cuda/bindings").mkdir(parents=True)
    (tmp_path / "cuda/__init__.py").touch()
    (tmp_path / "cuda/bindings/__init__.py").write_text("raise ImportError('file too short')")
    finding = run(PROBE_FOR_CUDA_99, driver={}, site=tmp_path)
    assert "(file too short). Run: pip install --force-reinstall cuda-bindings" in finding


@without_a_driver
@with_bindings
def test_libraries_of_another_version_are_named(tmp_path):
    fake_cuda.build_library(tmp_path / "nvidia/cuda_runtime/lib/libcudart.so.98")
    finding = run(PROBE_FOR_CUDA_99, driver={"devices": 1, "version": 99000}, site=tmp_path)
    assert "libcudart.so.98" in finding.partition("Other versions are installed")[2]


@without_a_driver
@pytest.mark.parametrize("folder", ["nvidia/cu99/lib", "torch/lib"])
@with_bindings
def test_libraries_are_found_where_pip_and_pytorch_put_them(tmp_path, folder):
    for name in LIBRARIES:
        fake_cuda.build_library(tmp_path / folder / f"lib{name}")
    script = f"{PROBE_FOR_CUDA_99}\nimport ctypes\nctypes.CDLL('libcudart.so.99')"
    names = run(script, driver={"devices": 2, "version": 99000}, site=tmp_path)
    assert names == ["Fake GPU 0", "Fake GPU 1"]


@without_a_driver
@pytest.mark.skipif(bool(ctypes.util.find_library("cudnn")), reason="needs a system without cuDNN")
@pytest.mark.parametrize(
    ("runtime", "expected"), [("1.27.0", "cannot load libcudnn.so.9"), ("1.28.0", "Fake GPU 0")]
)
@with_bindings
def test_cudnn_is_required_only_of_a_runtime_that_links_to_it(tmp_path, runtime, expected):
    for name in LIBRARIES[:-1]:
        fake_cuda.build_library(tmp_path / "torch/lib" / f"lib{name}")
    script = PROBE_FOR_CUDA_99.replace("1.32.0", runtime)
    assert expected in run(script, driver={"devices": 1, "version": 99000}, site=tmp_path)


def choose(folder, on_the_bus=NVIDIA_AUDIO, **arguments):
    """Why CUDA cannot run, and whether "auto" warned of that. A list never does."""
    (folder / "slot").mkdir()
    (folder / "slot/modalias").write_text(on_the_bus)
    reason, automatic, listed = run(CHOOSE_PROVIDERS, BUS=str(folder), **arguments)
    assert listed == []
    assert all(reason in warning for warning in automatic)
    return reason, len(automatic) == 1


@without_a_driver
@pytest.mark.skipif(not HAS_GPU_WHEEL, reason="needs onnxruntime-gpu")
@pytest.mark.parametrize(
    ("machine", "expected", "warns"),
    [
        ({}, "no NVIDIA driver", False),
        ({"on_the_bus": NVIDIA_GPU}, "no NVIDIA driver", True),
        ({"driver": {"devices": 0}}, "finds no GPU", False),
        ({"driver": {"devices": 0}, "on_the_bus": NVIDIA_GPU}, "finds no GPU", True),
        ({"driver": {"init_status": 803}}, "SYSTEM_DRIVER_MISMATCH", True),
        ({"driver": {"version": 11080}}, "Upgrade the driver", True),
        ({"driver": {}}, 'pip install "onnxruntime-gpu[cuda,cudnn]"', True),
        ({"on_the_bus": NVIDIA_GPU, "CUDA_VISIBLE_DEVICES": ""}, "no NVIDIA driver", False),
    ],
)
def test_auto_warns_if_the_real_wheel_cannot_use_a_gpu(tmp_path, machine, expected, warns):
    reason, warned = choose(tmp_path, **machine)
    assert expected in reason
    assert warned == warns


@without_a_driver
@pytest.mark.skipif(HAS_GPU_WHEEL, reason="needs a runtime without CUDA")
@pytest.mark.parametrize(
    ("machine", "warns"),
    [({}, False), ({"driver": {}}, True), ({"driver": {}, "CUDA_VISIBLE_DEVICES": "-1"}, False)],
)
def test_auto_warns_of_the_wrong_wheel_beside_a_driver(tmp_path, machine, warns):
    reason, warned = choose(tmp_path, **machine)
    assert "built without CUDA" in reason
    assert warned == warns
