import functools
import gc
import os
import sys

import pytest

import ortkit
from ortkit.plugin import Unavailable

# ortkit loads the runtime on first use, so this comes before it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

DEVICE_MARKERS = ("cuda", "directml", "openvino", "webgpu")


@pytest.fixture(scope="session", autouse=True)
def _scratch_cache(tmp_path_factory):
    """No test, and no process that one starts, touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORTKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def engine():
    with ortkit.Engine() as engine:
        yield engine


@pytest.fixture(params=["cpu", pytest.param("webgpu", marks=pytest.mark.webgpu)])
def provider(request):
    """Host memory, and real memory that the host cannot read."""
    return request.param


@pytest.fixture
def cpu(engine):
    return engine.device("cpu")


@pytest.fixture(scope="session")
def hub_model():
    """Fetches an hf:// model and gives its path. Offline it skips, but in CI it fails."""
    pytest.importorskip("huggingface_hub")
    from ortkit.model.source import locate

    def fetch(address):
        try:
            return locate(address).path
        except ortkit.ModelError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return fetch


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out each test that is marked with a provider which cannot run here."""
    kept, left_out = [], []
    for item in items:
        needed = (name for name in DEVICE_MARKERS if item.get_closest_marker(name))
        (left_out if any(map(why_unavailable, needed)) else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)
    # Many tests collect garbage, which is slow if it must visit every test's objects each time.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if absent := ", ".join(filter(why_unavailable, DEVICE_MARKERS)):
        terminalreporter.write_line(
            f"Tests that need these providers were left out: {absent}. `ortkit providers` says why."
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that is not about CUDA expects the CPU's results, so "auto" must not find a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("cuda") or "gpus" in item.fixturenames):
            if why_unavailable("cuda") is None:
                patch.setattr("ortkit_cuda.probe.probe", lambda *_: Unavailable("It found no GPU"))
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the processes that it starts
        return (yield)


@pytest.fixture(autouse=True)
def _cuda_is_not_misused():
    yield
    if (mock_cuda := sys.modules.get("mock_cuda")) and mock_cuda.is_loaded():
        assert mock_cuda.take_log("violations") == []


@functools.cache
def why_unavailable(provider):
    try:
        ortkit.Engine().device(provider)
    except ortkit.ProviderError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=DEVICE_MARKERS,
        help="fail if this provider cannot run, instead of leaving its tests out",
    )


def pytest_collection(session):
    for provider in session.config.getoption("require"):
        if reason := why_unavailable(provider):
            raise pytest.UsageError(reason)
