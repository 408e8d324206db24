import sys
import types
import warnings

import numpy as np
import pytest

import graphs
import ortkit
from ortkit import compat, runtime
from ortkit.compat.providers import read_arguments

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
    monkeypatch.setattr(compat.settings, "usable_cores", lambda: 3)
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


@pytest.mark.parametrize(
    ("providers", "provider_options"),
    [
        (None, None),
        ([], []),
        (CPU, None),
        ((CPU,), None),
        ([CPU, CPU], None),
        ({CPU}, None),
        ({CPU: {}}, None),
        ({CPU: {}}.keys(), None),
        (iter([CPU]), None),
        ((CPU, {}), None),
        ([[CPU, {}]], None),
        ([(CPU, None)], None),
        ([None, CPU], None),
        ([CPU], {}),
        ([CPU], [None]),
        ([CPU], [{}, {}]),
        ([(CPU, {})], [{}]),
        (np.array([CPU]), None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_it_takes_every_form_of_providers_that_the_runtime_survives(providers, provider_options):
    session = compat.InferenceSession(MODEL, None, providers, provider_options)
    assert session.get_providers() == [CPU]


def test_options_stay_with_their_provider_in_every_form():
    options = {"device_id": 1}
    forms = [
        ([ABSENT, CPU], [options, {}]),
        ([ABSENT, CPU], [options]),
        ([ABSENT, CPU], options),
        ([[ABSENT, options], CPU], None),
        ({ABSENT: options, CPU: {}}, None),
    ]
    for form in forms:
        assert list(read_arguments(*form).items()) == [(ABSENT, options), (CPU, {})]


def test_every_available_provider_may_be_listed():
    """With the GPU wheel and no TensorRT, the first of them raises."""
    available = runtime.load().get_available_providers()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = compat.InferenceSession(MODEL, providers=available)
        session.set_providers(available)
    assert session.run(None, {"x": X})[0].tolist() == [[2] * 4]
    warned = any(f"could not start {available[0]}" in str(each.message) for each in caught)
    assert warned == (available[0] not in session.get_providers())


def test_capture_graph_is_refused():
    with pytest.raises(ortkit.OptionsError, match="stale inputs"):
        compat.InferenceSession(MODEL, options=ortkit.Options(capture_graph=True))


def test_it_shows_what_took_effect():
    plain = compat.InferenceSession(MODEL)
    assert (plain.options.provider, dict(plain.unapplied)) == ("cpu", {})
    with pytest.warns(RuntimeWarning, match="not fused"):
        session = compat.InferenceSession(
            MODEL, options=ortkit.Options(fuse=True, pool_size=2, intra_threads=1)
        )
    assert session.unapplied.keys() == {"fuse", "pool_size"}
    assert (session.options.fuse, session.options.intra_threads) == (False, 1)


def test_the_spin_is_bounded_unless_it_was_chosen():
    key = "session.intra_op.spin_duration_us"
    own = runtime.load().SessionOptions()
    own.add_session_config_entry(key, "7")
    sessions = [
        compat.InferenceSession(MODEL),
        compat.InferenceSession(MODEL, options=ortkit.Options(provider="cpu")),
        compat.InferenceSession(MODEL, own, options=ortkit.Options(provider="cpu")),
    ]
    found = [each.get_session_options().get_session_config_entry(key) for each in sessions]
    assert found == ["1000", "1000", "7"]
    unbounded = compat.InferenceSession(MODEL, options=ortkit.Options(spin=True))
    with pytest.raises(RuntimeError, match=key):
        unbounded.get_session_options().get_session_config_entry(key)


@pytest.fixture
def install(monkeypatch):
    """`compat.install`, undone after the test."""
    monkeypatch.setattr(runtime.load(), "InferenceSession", runtime.session_class())
    monkeypatch.setattr(compat.session, "_default_options", None)
    return compat.install


@pytest.mark.filterwarnings("ignore:.*by name")
def test_install_reaches_the_runtimes_name_and_not_ortkits_own_sessions(install):
    install(ortkit.Options(dims={"n": 1}))
    theirs = runtime.load().InferenceSession(MODEL)
    assert type(theirs) is compat.InferenceSession
    assert theirs.get_inputs()[0].shape == [1, 4]
    with ortkit.Engine().session(MODEL, provider="cpu") as ours:
        assert ours.run_tensors({"x": np.ones((3, 4), np.float32)})["y"].shape == (3, 4)


def test_install_names_a_library_that_took_the_class_first(install, monkeypatch):
    early = types.ModuleType("early_library.models")
    early.Session = runtime.session_class()
    monkeypatch.setitem(sys.modules, early.__name__, early)
    with pytest.warns(RuntimeWarning, match="early_library.* took onnxruntime.InferenceSession"):
        install()


def test_options_do_not_reach_the_callers_settings_or_the_next_session():
    shared = runtime.load().SessionOptions()
    shared.add_session_config_entry("mine", "kept")
    names = [name for name in dir(shared) if not callable(getattr(shared, name)) and name[0] != "_"]
    before = [getattr(shared, name) for name in names]
    options = ortkit.Options(
        dims={"n": 1},
        optimization="none",
        inter_threads=2,
        mem_arena=False,
        runtime_config={"theirs": 1},
    )
    first = compat.InferenceSession(MODEL, shared, [CPU], options=options)
    second = compat.InferenceSession(MODEL, shared, [CPU])
    bare = runtime.session_class()(MODEL, shared, [CPU])
    assert [getattr(shared, name) for name in names] == before
    assert [each.get_inputs()[0].shape[0] for each in (first, second, bare)] == [1, "n", "n"]
    for key, values in {"mine": ["kept"] * 3, "theirs": ["1", None, None]}.items():
        found = [runtime.config_entry(s.get_session_options(), key) for s in (first, second, bare)]
        assert found == values


def test_the_callers_dims_weights_and_profile_take_effect(tmp_path):
    onnxruntime, ones = runtime.load(), {"w": np.ones(4, np.float32)}
    ports = [graphs.tensor("x", ["n", 4])], [graphs.tensor("y", ["n", 4])]
    model = graphs.model([graphs.node("Mul", ["x", "w"], ["y"])], *ports, ones)
    settings, weight = onnxruntime.SessionOptions(), np.full(4, 5, np.float32)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(weight)
    settings.add_initializer("w", value)
    settings.add_free_dimension_override_by_name("n", 1)
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = compat.InferenceSession(model.SerializeToString(), settings, [CPU])
    assert session.get_inputs()[0].shape == [1, 4]
    assert session.run(None, {"x": X})[0].tolist() == [[5] * 4]
    assert [session.end_profiling()] == list(map(str, tmp_path.iterdir()))
    assert settings.enable_profiling


def test_settings_that_cannot_be_copied_serve_one_set_of_options():
    shared, fixed = runtime.load().SessionOptions(), ortkit.Options(dims={"n": 1})
    cpu = [each for each in runtime.load().get_ep_devices() if each.ep_name == CPU]
    shared.add_provider_for_devices(cpu, {})
    for _ in range(2):
        assert compat.InferenceSession(MODEL, shared, options=fixed).get_inputs()[0].shape == [1, 4]
    for other in (None, ortkit.Options(dims={"n": 2})):
        with pytest.raises(ortkit.OptionsError, match="a new SessionOptions"):
            compat.InferenceSession(MODEL, shared, options=other)
