"""Custom operators that come from plugins."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import graphs
import ortkit
from isolation import run_isolated
from operators import custom, model, operator
from plugins import installer, plugin

EXAMPLE = Path(__file__).parents[2] / "examples" / "ortkit-frames"
MINE = model([custom("Mine", ["x"], ["y"])])
FILLS = """
from operators import operator
from ortkit.plugin import hookimpl

@hookimpl
def ortkit_operators():
    return [operator(lambda inputs, outputs, _: outputs[0].fill(7))]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    return installer(tmp_path, monkeypatch, "ortkit.extensions")


def result(engine):
    return engine.session(MINE).run({"x": np.ones((1, 4), np.float32)})["y"].max()


def test_a_plugin_is_imported_only_for_a_model_that_needs_it(install, engine):
    install("fills", FILLS)
    engine.session(graphs.nonzero()).scratchpad().run({"x": np.ones(3, np.float32)})
    with pytest.raises(ortkit.ModelError):
        engine.session(b"not a model")
    assert "fills" not in sys.modules
    assert result(engine) == 7
    assert engine.infer_shapes(MINE, dims={"n": 3})["y"].shape == (3, 4)


def test_a_provider_may_bring_operators():
    def ortkit_operators():
        return [operator(lambda inputs, outputs, _: outputs[0].fill(5))]

    assert result(ortkit.Engine(providers={"mine": plugin(ortkit_operators)})) == 5


def test_the_engines_own_operator_wins(install):
    install("fills", FILLS)
    assert result(ortkit.Engine(operators=[operator(lambda i, o, a: o[0].fill(1))])) == 1


def test_an_operator_that_two_plugins_define_is_set_aside(install, engine):
    install("first_one", FILLS, name="first")
    install("second_one", FILLS, name="second")
    with pytest.raises(ortkit.ModelError, match=r"defined twice.*first_one 1.0.*second_one 1.0"):
        result(engine)


def test_a_missing_operator_comes_with_the_plugins_that_are_broken(install, engine):
    install("broken_one", "import not_installed_anywhere")
    with pytest.raises(ortkit.ModelError, match=r"(?s)example:Mine.*broken_one.*not_installed"):
        result(engine)


@pytest.mark.parametrize("wrong", [operator(None), [print], [operator(None), operator(None)]])
def test_bad_operators_are_refused_at_once(wrong):
    with pytest.raises(ortkit.OptionsError, match=r"[Oo]perator"):
        ortkit.Engine(operators=wrong)


def test_the_example_plugin(install, tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(name, module)] = project["entry-points"]["ortkit.extensions"].items()
    install(module, (EXAMPLE / f"{module}.py").read_text(), name)
    out = run_isolated(f"""
        import runpy
        sys.path.append({str(tmp_path)!r})
        runpy.run_path({str(EXAMPLE / "loudness.py")!r})
    """)
    assert "// 160" in out
    assert "'python': 1" in out
    assert "[[1000.0, 840.0, 680.0, 520.0]]" in out
