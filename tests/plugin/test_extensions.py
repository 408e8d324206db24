import sys
from fractions import Fraction

import numpy as np
import pytest

import graphs
import ortkit
from plugins import installer, plugin

EXTENSION = """
from fractions import Fraction
from ortkit.plugin import ProviderInfo, hookimpl

calls = []

@hookimpl
def ortkit_operators():
    calls.append(None)
    return [Fraction(1, 2)]
"""
PROVIDER = """
@hookimpl
def ortkit_provider_info():
    return ProviderInfo(name="outside", runtime_name="CPUExecutionProvider", api_version=1)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    return installer(tmp_path, monkeypatch, "ortkit.extensions")


def collect(engine):
    return engine._extensions.collect("ortkit_operators", Fraction)


def test_an_extension_is_loaded_when_it_is_wanted_and_asked_once(install, engine):
    install("lazy_one", EXTENSION)
    engine.session(graphs.double()).run({"x": np.ones((1, 4), np.float32)})
    assert "lazy_one" not in sys.modules
    for _ in range(2):
        assert collect(engine).items == [("the plugin 'outside' from lazy_one 1.0", Fraction(1, 2))]
    assert len(sys.modules["lazy_one"].calls) == 1


def test_a_provider_may_implement_the_same_hooks():
    def ortkit_operators():
        return [Fraction(1, 3)]

    engine = ortkit.Engine(providers={"mine": plugin(ortkit_operators)})
    assert [item for _, item in collect(engine).items] == [Fraction(1, 3)]


def test_a_module_in_both_groups_answers_once(install, engine):
    install("both", EXTENSION + PROVIDER, groups=("ortkit.extensions", "ortkit.providers"))
    assert len(collect(engine).items) == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("import not_installed_anywhere", "not_installed_anywhere"),
        ("", "implements no hook"),
        (EXTENSION.replace("@hookimpl", ""), "Decorate it with @hookimpl"),
        (EXTENSION.replace("operators", "operator"), "Did you mean 'ortkit_operators'"),
        (EXTENSION.replace("Fraction(1, 2)", "1 / 0"), "raised ZeroDivisionError"),
        (EXTENSION.replace("Fraction(1, 2)", "Fraction(1), 2"), "must return a list of Fractions"),
        (EXTENSION.replace("[Fraction(1, 2)]", "Fraction(0)"), "must return a list of Fractions"),
    ],
)
def test_a_broken_extension_is_set_aside_and_the_rest_answer(install, engine, source, reason):
    install("broken_one", source, name="broken")
    install("sound_one", EXTENSION)
    found = collect(engine)
    assert [item for _, item in found.items] == [Fraction(1, 2)]
    assert "broken_one 1.0 was set aside" in found.set_aside["broken"]
    assert reason in found.set_aside["broken"]


def test_two_extensions_with_one_name_name_both_distributions(install, engine):
    install("first_one", EXTENSION)
    install("second_one", EXTENSION)
    reason = collect(engine).set_aside["outside"]
    assert "first_one 1.0" in reason
    assert "second_one 1.0" in reason
