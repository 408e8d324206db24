import sys
from types import SimpleNamespace

import numpy as np
import pytest

import graphs
import ortkit
from ortkit.plugin import hookimpl
from plugins import installer, plugin

X = np.ones((1, 4), np.float32)
WHOLE_PROVIDER = """
from ortkit.plugin import ProviderInfo, hookimpl

@hookimpl
def ortkit_provider_info():
    return ProviderInfo(name="outside", runtime_name="CPUExecutionProvider", api_version=1)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    return installer(tmp_path, monkeypatch, "ortkit.providers")


def test_an_entry_point_is_loaded_only_when_it_is_wanted(install, engine):
    install("lazy_one", WHOLE_PROVIDER)
    engine.session(graphs.double(), provider="cpu")
    assert "lazy_one" not in sys.modules
    session = engine.session(graphs.double(), provider="outside")
    assert (session.run({"x": X})["y"].sum(), session.placement()) == (8, {"outside": 1})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise RuntimeError('no luck')", "RuntimeError: no luck"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("import not_installed_anywhere", "not_installed_anywhere"),
        ("def broken(:", "SyntaxError"),
        ("", "lacks the required hook ortkit_provider_info"),
        (WHOLE_PROVIDER.replace("@hookimpl", ""), "Decorate it with @hookimpl"),
        (WHOLE_PROVIDER.replace("api_version=1", "api_version=2"), "needs api_version 2"),
        (WHOLE_PROVIDER.replace("return ProviderInfo", "return dict"), "returned dict"),
        (WHOLE_PROVIDER + "@hookimpl\ndef ortkit_prob(): ...", "Did you mean 'ortkit_probe'"),
        (WHOLE_PROVIDER + "@hookimpl\ndef ortkit_probe(device): ...", "device"),
        (WHOLE_PROVIDER + "@hookimpl\ndef ortkit_allocate(pinned=False): ...", "never be passed"),
        (WHOLE_PROVIDER + "@hookimpl\ndef ortkit_allocate(*, spec): ...", "never be passed"),
        (WHOLE_PROVIDER + "@hookimpl(wrapper=True)\ndef ortkit_probe(): yield", "not a wrapper"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is used in place of")
def test_a_broken_plugin_is_set_aside_and_the_rest_keep_working(install, engine, source, reason):
    install("broken_one", source)
    with pytest.raises(ortkit.ProviderError, match=f"broken_one 1.0 was set aside.*{reason}"):
        engine.device("outside")
    session = engine.session(graphs.double())
    assert session.run({"x": X})["y"].sum() == 8
    assert "set aside" in session.fallbacks["outside"]


def test_a_hook_from_a_later_release_may_be_optional(install, engine):
    install("future", WHOLE_PROVIDER + "@hookimpl(optionalhook=True)\ndef ortkit_new(a=1): ...")
    assert engine.device("outside").name == "outside"


def test_two_plugins_with_one_name_name_both_distributions(install, engine):
    install("first_one", WHOLE_PROVIDER)
    install("second_one", WHOLE_PROVIDER, name="Outside")
    with pytest.raises(ortkit.ProviderError, match=r"(?=.*first_one 1\.0)(?=.*second_one 1\.0)"):
        engine.device("outside")


def test_in_process_plugins_belong_to_their_engine(engine):
    class Methods:
        ortkit_provider_info = staticmethod(plugin().ortkit_provider_info)

        @hookimpl
        def ortkit_synchronize(self, device_id):
            self.synchronized = device_id

    methods = Methods()
    ortkit.Engine(providers={"Mine": methods}).device("mine").synchronize()
    assert methods.synchronized == 0
    with pytest.raises(ortkit.ProviderError, match="no provider 'mine'"):
        engine.device("mine")
    for wrong, reason in ((Methods, "is a class"), (SimpleNamespace(), "lacks")):
        with pytest.raises(ortkit.ProviderError, match=reason):
            ortkit.Engine(providers={"mine": wrong}).device("mine")
