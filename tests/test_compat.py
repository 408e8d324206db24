import sys
from pathlib import Path

import numpy as np
import pytest

import graphs
import ortkit
from ortkit import compat, runtime

X = np.ones((1, 4), np.float32)
CPU, ABSENT = (
    "CPUExecutionProvider",
    "CoreMLExecutionProvider" if sys.platform != "darwin" else "DmlExecutionProvider",
)
MODEL = graphs.double().SerializeToString()


def test_it_is_the_runtimes_class():
    session = compat.InferenceSession(MODEL, providers=[CPU])
    assert isinstance(session, runtime.load().InferenceSession)
    assert session.run(None, {"x": X})[0].tolist() == [[2] * 4]


@pytest.mark.filterwarnings("error")
def test_a_missing_provider_is_an_error_and_not_the_cpu():
    with pytest.raises(ortkit.ProviderError, match=ABSENT):
        compat.InferenceSession(MODEL, providers=[(ABSENT, {})])
    with pytest.raises(ortkit.ProviderError, match=ABSENT):
        compat.InferenceSession(MODEL, providers=[CPU]).set_providers([ABSENT])


def test_a_listed_fallback_is_taken_with_a_warning():
    with pytest.warns(RuntimeWarning, match=f"could not start {ABSENT}, so {CPU}"):
        assert compat.InferenceSession(MODEL, providers=[ABSENT, CPU]).get_providers() == [CPU]


def test_threads_fit_the_container_unless_they_were_set(monkeypatch):
    monkeypatch.setattr(compat, "usable_cores", lambda: 3)
    settings = runtime.load().SessionOptions()
    settings.intra_op_num_threads = 1
    sessions = (compat.InferenceSession(MODEL, given, [CPU]) for given in (None, settings))
    assert [session.get_session_options().intra_op_num_threads for session in sessions] == [3, 1]


def test_an_options_file_applies_by_argument_or_by_environment(tmp_path, monkeypatch):
    path = tmp_path / "options.toml"
    ortkit.Options(provider="cpu", intra_threads=3, mem_arena=False, dims={"n": 1}).save(path)
    by_argument = compat.InferenceSession(MODEL, options=path)
    monkeypatch.setenv("ORTKIT_OPTIONS", str(path))
    for session in (by_argument, compat.InferenceSession(MODEL, providers=[ABSENT])):
        settings = session.get_session_options()
        assert (settings.intra_op_num_threads, settings.enable_cpu_mem_arena) == (3, False)
        assert session.get_inputs()[0].shape == [1, 4]


def test_options_leave_alone_what_they_do_not_set():
    onnxruntime = runtime.load()
    settings = onnxruntime.SessionOptions()
    settings.enable_cpu_mem_arena = False
    level = settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options = ortkit.Options(intra_threads=1)
    kept = compat.InferenceSession(MODEL, settings, [CPU], options=options).get_session_options()
    assert (kept.enable_cpu_mem_arena, kept.graph_optimization_level) == (False, level)


def test_magika_classifies_real_files_as_before(monkeypatch):
    magika = pytest.importorskip("magika")
    root = Path(__file__).parents[1]
    files = [
        root / "README.md",
        root / "pyproject.toml",
        Path(__file__),
        Path(sys.executable).resolve(),
    ]

    def classify():
        client = magika.Magika()
        results = [(r.output.label, r.score) for r in client.identify_paths(files)]
        return type(client._onnx_session), results

    _, before = classify()
    monkeypatch.setattr(runtime.load(), "InferenceSession", compat.InferenceSession)
    assert classify() == (compat.InferenceSession, before)
    assert before[2][0] == "python"
