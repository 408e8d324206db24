"""Options as the runtime's settings, on the mock."""

import onnxruntime
import pytest

import graphs
import mock_cuda
import ortkit
import ortkit_cuda

pytestmark = pytest.mark.cuda
gpus = mock_cuda.gpus


def config(device_id=0, **options):
    return ortkit_cuda.ortkit_session_config(device_id, ortkit.Options(**options))


def test_options_are_mapped(gpus):
    settings = config(
        1,
        arena_limit=2**30,
        arena_extend="exact",
        pinned=True,
        provider_options={"use_tf32": False, "cudnn_conv_algo_search": "HEURISTIC"},
    )
    assert settings.provider_options == {
        "device_id": "1",
        "enable_cuda_graph": "0",
        "gpu_mem_limit": "1073741824",
        "arena_extend_strategy": "kSameAsRequested",
        "use_tf32": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    assert settings.device_arena
    assert not settings.unapplied
    assert "device_id" not in config(0).provider_options


@mock_cuda.needs_runtime(1, 32)
@pytest.mark.parametrize("key", ortkit_cuda.settings.OPTION_KEYS)
def test_the_runtime_knows_each_key_that_is_let_through(key):
    """A value of the wrong form is refused in other words than an unknown key."""

    def complaint(key):
        providers = [("CUDAExecutionProvider", {key: "?"})]
        model = graphs.double().SerializeToString()
        with pytest.raises(Exception, match=key) as refusal:
            onnxruntime.InferenceSession(model, providers=providers, enable_fallback=0)
        return str(refusal.value)

    assert "Unknown provider option" in complaint("no_such_key")
    assert "Unknown provider option" not in complaint(key)


def test_an_unknown_key_is_refused(gpus, engine):
    with pytest.raises(ortkit.ProviderError, match=r"no option 'use_tf23'.*use_tf32"):
        engine.session(graphs.double(), provider="cuda", provider_options={"use_tf23": 0})


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"device_id": 1}, "cuda:N"),
        ({"enable_cuda_graph": True}, "capture_graph"),
        ({"gpu_mem_limit": 5}, "arena_limit"),
        ({"user_compute_stream": "main"}, "cuda_stream"),
        ({"user_compute_stream": -1}, "cuda_stream"),
        ({"user_compute_stream": 7}, "cuda_stream"),
    ],
)
def test_a_provider_option_that_cannot_be_right_is_refused(gpus, given, advice):
    with pytest.raises(ortkit.OptionsError, match=advice):
        config(arena_limit=4, provider_options=given)


@pytest.mark.parametrize("spell", [int, str])
def test_a_callers_stream_is_passed_on_and_reported(gpus, spell):
    stream = gpus.new_stream()
    settings = config(provider_options={"user_compute_stream": spell(stream)})
    assert settings.stream == stream
    assert settings.provider_options["user_compute_stream"] == str(stream)


def test_the_default_stream_means_waiting_for_the_device(gpus):
    settings = config(provider_options={"user_compute_stream": 0})
    assert settings.stream is None
    assert "user_compute_stream" not in settings.provider_options


def test_another_devices_stream_is_refused(gpus):
    with pytest.raises(ortkit.OptionsError, match="not a stream of cuda:0"):
        config(provider_options={"user_compute_stream": gpus.new_stream(device_id=1)})


@mock_cuda.needs_capture
def test_only_bindings_capture_and_each_has_its_own_graph(gpus):
    settings = config(capture_graph=True)
    assert settings.provider_options["enable_cuda_graph"] == "1"
    assert settings.run_entries == {"gpu_graph_id": "-1"}
    assert settings.serial
    assert not settings.device_arena
    options = ortkit.Options(capture_graph=True)
    first, second = (ortkit_cuda.ortkit_binding_config(options)["gpu_graph_id"] for _ in range(2))
    assert 0 < int(first) < int(second)
    assert ortkit_cuda.ortkit_binding_config(ortkit.Options()) == {}


def test_a_run_restores_the_callers_context(gpus):
    with gpus.context(0):
        with config(1).guard:
            assert gpus.current == 1
        assert gpus.current == 0


def test_runs_on_one_stream_take_turns(gpus):
    assert config(provider_options={"user_compute_stream": gpus.new_stream()}).serial
    assert not config().serial


def test_the_precision_follows_use_tf32(gpus):
    assert config().precision == "tf32"
    assert config(provider_options={"use_tf32": False}).precision == "float32"
