"""The drop-in class on plugins that compile, or that attach themselves."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import graphs
import ortkit
from ortkit import compat, runtime
from ortkit.engine import parts_of
from ortkit.plugin import SessionConfig
from plugins import plugin

AZURE = "AzureExecutionProvider"
X = np.ones((1, 4), np.float32)
MODEL, NEGATE = (model.SerializeToString() for model in (graphs.double(), graphs.unary("Neg")))


@pytest.fixture
def opener(tmp_path, monkeypatch):
    """Makes a function that opens drop-in sessions on a plugin of the given hooks."""
    monkeypatch.setenv("ORTKIT_CACHE_DIR", str(tmp_path / "cache"))

    def opener(*hooks):
        mine = plugin(*hooks)
        monkeypatch.setattr(compat.session, "Engine", lambda: ortkit.Engine({"mine": mine}))
        return lambda settings=None, model=MODEL, **options: compat.InferenceSession(
            model, settings, options=ortkit.Options(**{"provider": "mine"} | options)
        )

    return opener


def test_it_uses_the_cache_unless_it_is_given_settings_that_no_key_covers(opener):
    found = []

    def ortkit_prepare_model(cache_dir):
        found.append((cache_dir / "compiled").exists())
        (cache_dir / "compiled").write_bytes(MODEL)

    load, new = opener(ortkit_prepare_model), runtime.load().SessionOptions
    for settings in (None, None, new(), new()):
        load(settings)
    assert found == [False, True, False, False]


def test_cached_files_that_no_longer_load_are_made_again(opener):
    def ortkit_prepare_model(cache_dir):
        if (cache_dir / "compiled").exists():
            return cache_dir / "compiled"
        (cache_dir / "compiled").write_text("for an older driver")
        return None

    load = opener(ortkit_prepare_model)
    assert [load().run(None, {"x": X})[0].sum() for _ in range(2)] == [8, 8]


def test_set_providers_loads_the_model_and_not_what_was_compiled(opener):
    def ortkit_session_config(options, cache_dir):
        return SessionConfig.from_options(options, entries={"my.folder": str(cache_dir)})

    def ortkit_prepare_model(cache_dir):
        (cache_dir / "compiled").write_bytes(NEGATE)
        return cache_dir / "compiled"

    session = opener(ortkit_session_config, ortkit_prepare_model)()
    assert session.run(None, {"x": X})[0].sum() == -4
    session.set_providers(["CPUExecutionProvider"])
    assert session.run(None, {"x": X})[0].sum() == 8
    assert session.get_session_options().get_session_config_entry("my.folder") == ""


def test_settings_can_serve_several_models(opener):
    attached = []

    def ortkit_session_config(options, model):
        entries = {"my.digest": model.digest} if model.source == MODEL else {}
        return SessionConfig.from_options(options, entries=entries)

    def ortkit_attach(session_options):
        attached.append(session_options)

    load, settings = opener(ortkit_session_config, ortkit_attach), runtime.load().SessionOptions()
    sessions = [load(settings, model) for model in (MODEL, NEGATE)]
    first, second = (session.get_session_options() for session in sessions)
    assert len(first.get_session_config_entry("my.digest")) == 64
    assert runtime.config_entry(second, "my.digest") is None
    load(settings, provider_options={"level": 2})
    assert len(attached) == 3
    assert settings not in attached


def test_a_list_goes_on_when_one_cannot_load_the_model(opener, tmp_path):
    def ortkit_prepare_model():
        (tmp_path / "damaged.onnx").write_bytes(b"damaged")
        return tmp_path / "damaged.onnx"

    with pytest.warns(RuntimeWarning, match="'mine' cannot load the model, so 'cpu' is used"):
        session = opener(ortkit_prepare_model)(provider=["mine", "cpu"])
    assert session.options.provider == "cpu"
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize("provider", ["mine", ["mine", "cpu"]], ids=str)
def test_a_model_that_none_can_load_raises_the_runtimes_own_error(opener, provider):
    with pytest.raises(Exception, match="No Op registered") as caught:
        opener()(model=graphs.unary("Absent").SerializeToString(), provider=provider)
    assert type(caught.value).__module__.startswith("onnxruntime")


def test_a_list_of_providers_leaves_out_what_the_chosen_one_lacks():
    options = ortkit.Options(provider=["absent", "cpu"], provider_options={"level": 2})
    assert list(compat.InferenceSession(MODEL, options=options).unapplied) == ["provider_options"]


@pytest.mark.skipif(
    AZURE not in runtime.load().get_available_providers(),
    reason="needs the Azure provider, which takes no node",
)
def test_cpu_fallback_off_names_the_nodes():
    options = ortkit.Options(provider="azure", cpu_fallback=False)
    with pytest.raises(ortkit.ProviderError, match="cpu_fallback is off: 'Neg"):
        compat.InferenceSession(NEGATE, options=options)


@pytest.mark.skipif(
    AZURE not in runtime.load().get_available_providers(), reason="needs the Azure provider"
)
@pytest.mark.parametrize("step", ["load", "run", "set_providers"])
def test_it_takes_turns_on_a_provider_that_is_not_thread_safe(monkeypatch, step):
    engine = ortkit.Engine({"mine": plugin(runtime_name=AZURE, concurrency="process")})
    monkeypatch.setattr(compat.providers, "Engine", lambda: engine)
    session, on_cpu = (compat.InferenceSession(MODEL, providers=each) for each in ([AZURE], None))
    on_cpu.set_providers(["CPUExecutionProvider"])
    steps = {
        "load": lambda: compat.InferenceSession(MODEL, providers=[AZURE]),
        "run": lambda: session.run(None, {"x": X}),
        "set_providers": lambda: on_cpu.set_providers([AZURE]),
    }
    with ThreadPoolExecutor(1) as other:
        with parts_of(engine).registry.get("mine").process_lock:
            other.submit(on_cpu.run, None, {"x": X}).result(60)
            waiting = other.submit(steps[step])
            assert not wait([waiting], 0.2).done
        waiting.result(60)
