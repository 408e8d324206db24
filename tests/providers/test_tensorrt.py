"""TensorRT with no GPU: its settings on the mock, and how the real wheel fails."""

import sys

import numpy as np
import onnxruntime
import pytest

import fake_cuda
import graphs
import isolation
import mock_cuda
import ortkit
from graphs import node, tensor
from ortkit.engine import open_session
from ortkit.session import model_of
from ortkit.session.plan import Instruments

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
RANGES = {"batch": (1, 2, 8), "length": (1, 128, 512)}
gpus = mock_cuda.gpus


def model(shape=("batch", "length")):
    inputs = [tensor("ids", shape), tensor("mask", shape), tensor("scale", [1])]
    return graphs.model([node("Sum", ["ids", "mask", "scale"], ["y"])], inputs, [tensor("y", None)])


class Recorder(Instruments):
    """Notes what the runtime is asked for, and loads the model on the CPU."""

    def open_native(self, model, settings, providers, lock, run_entries, guard):
        self.providers, self.guard = dict(providers), guard
        native = Instruments.open_native(model, settings, [(CPU, {})], lock, run_entries, guard)
        native.providers = [*self.providers, CPU]
        native.placement.update(self.providers.keys())
        return native


@pytest.fixture
def load(gpus, engine, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr("ortkit_tensorrt.libraries.load", lambda *_: True)

    def load(proto=None, provider="tensorrt", **options):
        recorder, options = Recorder(), ortkit.Options(provider=provider, **options)
        recorder.session = open_session(engine, proto or model(), options, recorder)
        return recorder

    return load


def test_it_asks_for_symmetric_pairs_and_turns_int8_on_for_them(load):
    nodes = [node("QuantizeLinear", ["x", "s"], ["q"]), node("DequantizeLinear", ["q", "s"], ["y"])]
    paired = graphs.model(nodes, [tensor("x", [4])], [tensor("y", [4])], {"s": np.float32(1)})
    plain = load()
    assert "trt_int8_enable" not in plain.providers[TENSORRT]
    assert load(paired).providers[TENSORRT]["trt_int8_enable"] == "True"
    config = model_of(plain.session).config
    assert (config.int8, config.symmetric_int8) == ("qdq", True)


def test_cuda_follows_it_on_the_same_device_and_shares_its_memory(load, engine):
    loaded = load(provider="tensorrt:1")
    assert list(loaded.providers) == [TENSORRT, CUDA]
    assert {options["device_id"] for options in loaded.providers.values()} == {"1"}
    assert loaded.guard.context.device_id == 1
    assert loaded.session.placement().keys() == {"tensorrt", "cuda", "cpu"}
    x = engine.device("cuda:1").from_host(np.float32([1, 2]))
    moved = x.to(loaded.session.device)
    assert (moved.data_ptr, moved.to_numpy().tolist()) == (x.data_ptr, [1, 2])


def test_shrinking_reaches_cudas_arena(load):
    assert load().session._model.config.device_arena


def test_a_calibration_table_is_not_looked_for_in_the_cache(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = "trt_int8_calibration_table_name"
    loaded = load(dim_ranges=RANGES, provider_options={key: "scales"})
    assert loaded.providers[TENSORRT][key] == str(tmp_path / "scales")


def test_auto_does_not_choose_it(load):
    assert load(provider="auto").session.provider == "cuda"


def test_dim_ranges_become_a_profile(load):
    settings = load(dim_ranges=RANGES).providers[TENSORRT]
    assert [settings[f"trt_profile_{which}_shapes"] for which in ("min", "opt", "max")] == [
        "ids:1x1,mask:1x1",
        "ids:2x128,mask:2x128",
        "ids:8x512,mask:8x512",
    ]
    settings = load(dims={"batch": 4}, dim_ranges={"length": (1, 2, 3)}).providers[TENSORRT]
    assert settings["trt_profile_max_shapes"] == "ids:4x3,mask:4x3"


def test_a_profile_that_cannot_be_made_is_explained(load):
    with pytest.raises(ortkit.ProviderError, match="'batch' of input 'ids' has none"):
        load(dim_ranges={"length": (1, 2, 3)})
    with pytest.raises(ortkit.OptionsError, match="Leave one out"):
        load(dim_ranges=RANGES, provider_options={"trt_profile_min_shapes": "ids:1x1"})
    session = load(model([None, "length"]), dim_ranges={"length": (1, 2, 3)}).session
    assert session.unapplied == {"dim_ranges": "input 'ids' has a free dim with no name"}


def test_an_engine_that_the_load_builds_is_cached(load):
    def folder(**options):
        settings = load(**options).providers[TENSORRT]
        assert settings["trt_engine_cache_enable"] == settings["trt_timing_cache_enable"] == "True"
        assert settings["trt_engine_cache_path"] == settings["trt_timing_cache_path"]
        return settings["trt_engine_cache_path"]

    half = {"trt_fp16_enable": True}
    others = [folder(proto=model([2, 3])), folder(dim_ranges=RANGES, provider_options=half)]
    assert folder(dim_ranges=RANGES) == folder(dim_ranges=RANGES) not in others
    assert load().providers[TENSORRT] == {}


@pytest.mark.parametrize(
    ("given", "text", "precision"),
    [(True, "True", "float16"), (1, "True", "float16"), ("false", "False", "tf32")],
)
def test_switches_are_spelled_as_the_runtime_needs(load, given, text, precision):
    loaded = load(provider_options={"trt_fp16_enable": given, "trt_min_subgraph_size": 1})
    assert loaded.providers[TENSORRT] == {"trt_fp16_enable": text, "trt_min_subgraph_size": "1"}
    assert loaded.session._model.config.precision == precision


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"provider_options": {"trt_fp16_enable": "yes"}}, "must be true or false"),
        ({"provider_options": {"trt_fp16": True}}, "Did you mean 'trt_fp16_enable'"),
        ({"capture_graph": True}, "cannot honour capture_graph"),
        ({"capture_graph": "all"}, "cannot honour capture_graph"),
    ],
)
def test_what_it_cannot_do_is_refused(load, options, reason):
    with pytest.raises(ortkit.OrtkitError, match=reason):
        load(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="builds Linux libraries")
def test_the_probe_names_missing_libraries_and_loads_those_from_pip(tmp_path):
    for folder in ("tensorrt_libs", "nvidia/cudnn/lib"):
        (tmp_path / folder).mkdir(parents=True)
    fake_cuda.build_library(tmp_path / "tensorrt_libs/libnvinfer.so.11")
    code = f"""
        from ortkit_tensorrt import libraries
        libraries._TENSORRT = libraries._CUDNN = 99  # which no machine has
        sys.path.append({str(tmp_path)!r})
        print(libraries.preload("13.0"))
    """
    reason = isolation.run_isolated(code)
    assert "cannot load libnvinfer.so.99, libnvonnxparser.so.99, libcudnn.so.99" in reason
    assert "libnvinfer.so.11" in reason
    assert 'pip install "tensorrt-cu13==99.*"' in reason
    for name in (
        "tensorrt_libs/libnvinfer",
        "tensorrt_libs/libnvonnxparser",
        "nvidia/cudnn/lib/libcudnn",
    ):
        fake_cuda.build_library(tmp_path / f"{name}.so.99")
    assert isolation.run_isolated(code).startswith("None")


HAS_GPU_WHEEL = TENSORRT in onnxruntime.get_available_providers()


@pytest.mark.skipif(HAS_GPU_WHEEL, reason="needs a runtime without TensorRT")
def test_the_wrong_wheel_is_named(engine):
    with pytest.raises(ortkit.ProviderError, match=r"built without TensorRT.*onnxruntime-gpu"):
        engine.device("tensorrt")


@pytest.mark.skipif(not HAS_GPU_WHEEL, reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("probe", ["real", "fooled"])
def test_the_real_wheel_fails_with_a_reason_and_a_list_goes_on(gpus, probe):
    fooling = """
        import ortkit_tensorrt.libraries
        ortkit_tensorrt.libraries.preload = lambda *_: None
    """
    code = """
        print(refused(engine.session, graphs.double(), provider="tensorrt"))
        assert engine.session(graphs.double(), provider=["tensorrt", "cuda"]).provider == "cuda"
    """
    reason = isolation.run_isolated(fooling * (probe == "fooled") + code)
    assert ("libnvinfer.so.10" if probe == "real" else "TensorRT") in reason
