"""--html on each command, from a real run."""

import html
import re
import sys

import pytest

import graphs
from isolation import run_isolated

NAME = '<b id="x">$a_$ 模型'


@pytest.fixture
def libraries():
    pytest.importorskip("jinja2")
    pytest.importorskip("matplotlib")


@pytest.fixture
def oddly_named(tmp_path, libraries):
    x, y = graphs.tensor(NAME, ("n", 4)), graphs.tensor("y", ("n", 4))
    model = graphs.model([graphs.node("Relu", [NAME], ["y"], name=NAME)], [x], [y])
    return graphs.save(model, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("arguments", "chart"),
    [
        (["bench", "--scenario", "batch", "--iterations", "3"], "Throughput by batch size"),
        (["compare", "model.onnx", "--iterations", "3"], "B against A"),
        (["profile", "--iterations", "3"], "Top operators"),
        pytest.param(["tune", "--budget", "8"], "Every candidate", marks=pytest.mark.slow),
    ],
    ids=["bench", "compare", "profile", "tune"],
)
def test_a_command_writes_its_page(arguments, chart, cli, oddly_named, monkeypatch):
    monkeypatch.chdir(oddly_named.parent)
    ran = cli(*arguments, "model.onnx", "--provider", "cpu", "--json", "--html", "page.html")
    assert ran.status == 0, ran.err
    page = oddly_named.with_name("page.html").read_text("utf-8")
    assert f"<h3>{chart}" in page
    assert NAME not in page
    assert NAME in html.unescape(page)
    assert html.unescape(re.search("<pre>(.*)</pre>", page)[1]) == ran.json["command"]


def test_missing_libraries_are_named_before_any_work(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    ran = cli("bench", "--demo", "--html", tmp_path / "page.html")
    assert (ran.status, ran.out) == (2, "")
    assert ran.err.startswith("ortkit: --html needs")
    assert "pip install jinja2 matplotlib" in ran.err
    assert not any(tmp_path.iterdir())


def test_the_check_does_not_load_the_libraries_into_the_measured_process(libraries):
    run_isolated("""
        from ortkit.report.html import require_libraries
        require_libraries()
        assert not {"jinja2", "matplotlib"} & set(sys.modules)
    """)
