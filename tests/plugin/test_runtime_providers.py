"""The runtime's providers that have no plugin. .ci/qnn tries a real library wheel as well."""

import sys

import numpy as np
import pytest

import graphs
import isolation
import ortkit
from ortkit import runtime
from ortkit.device import provider_of
from ortkit.plugin import library_devices
from plugins import plugin

with_azure = pytest.mark.skipif(
    "AzureExecutionProvider" not in runtime.load().get_available_providers(),
    reason="needs the Azure provider",
)
WHEEL = """
def get_ep_names(): return ["AcmeExecutionProvider"]
def get_library_path(): return __file__
"""


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_other.py").write_text(WHEEL)
    monkeypatch.syspath_prepend(tmp_path)
    yield "onnxruntime_ep_other"
    sys.modules.pop("onnxruntime_ep_other", None)


@with_azure
@pytest.mark.parametrize("name", ["azure", "Azure:0", "AzureExecutionProvider"])
def test_a_built_in_provider_runs_by_its_name(engine, name):
    with pytest.warns(RuntimeWarning, match="'azure' supports none of the nodes"):
        session = engine.session(graphs.double(), provider=name)
    assert (session.provider, session.placement()) == ("azure", {"cpu": 1})
    assert session.run({"x": np.ones((1, 4), np.float32)})["y"].sum() == 8
    assert provider_of(session.device).info.concurrency == "process"


@with_azure
def test_a_plugin_of_the_same_name_wins():
    session = ortkit.Engine({"azure": plugin()}).session(graphs.double(), provider="azure")
    assert session.placement() == {"azure": 1}


@with_azure
def test_auto_never_takes_one(engine, monkeypatch):
    def refuse(*arguments):
        raise ortkit.ProviderError("No.")

    engine.device("azure")
    monkeypatch.setattr(provider_of(engine.device("cpu")), "session_config", refuse)
    with pytest.raises(ortkit.ProviderError, match="No provider can run") as refusal:
        engine.session(graphs.double())
    assert "azure" not in str(refusal.value)


def test_one_that_this_build_lacks_is_explained_and_may_be_listed(engine):
    with pytest.raises(ortkit.ProviderError, match="built without CANNExecutionProvider"):
        engine.device("cann")
    assert engine.device(["cann", "webnn", "cpu"]).name == "cpu"


def test_a_wheel_is_imported_only_when_it_is_named(engine, wheel):
    assert engine.device(["absent", "cpu"]).name == "cpu"
    with pytest.raises(ortkit.ProviderError, match="Did you mean 'acme'"):
        engine.device(["acmee", "cpu"])
    assert wheel not in sys.modules
    for _ in range(2):  # its library is not one
        with pytest.raises(ortkit.ProviderError, match=f"cannot load the library of {wheel}"):
            ortkit.Engine().device("acme")
    engine.session(graphs.double())


@pytest.mark.parametrize(
    ("module", "reason"),
    [("onnxruntime_absent", "onnxruntime-absent is not installed"), ("json", "not a working")],
)
def test_library_devices_names_what_is_wrong(module, reason):
    with pytest.raises(ortkit.ProviderError, match=reason):
        library_devices(module)


@pytest.mark.webgpu
def test_a_real_library_wheel_runs_with_no_plugin():
    code = """
        import graphs
        from ortkit.plugin import discovery, library_devices
        discovery.entry_points = lambda group: []
        options = ortkit.Options(provider="webgpu", provider_options={"preferredLayout": "NCHW"})
        session = ortkit.Engine().session(graphs.double(), options)
        assert session.device.memory_info.host_readable
        assert session.run({"x": np.ones((1, 4), np.float32)})["y"].sum() == 8
        assert session.placement() == {"webgpu": 1}
        assert len(library_devices("onnxruntime_ep_webgpu")) == 1
    """
    isolation.run_isolated(code, prelude="import ortkit, numpy as np\n")


def test_other_sessions_do_not_look_for_them(tmp_path):
    code = f"""
        ortkit.Engine().session({str(graphs.save(graphs.double(), tmp_path / "m.onnx"))!r})
        unused = {{"filelock", "ortkit.plugin.runtime_providers", "ortkit.rewrite.compiled"}}
        assert not unused & set(sys.modules)
    """
    isolation.run_isolated(code, prelude="import sys, ortkit\n")
