import re
import sys
from pathlib import Path

import pytest

import graphs
import ortkit
from ortkit.bench import scenarios
from ortkit.bench.runner import Benchmark
from ortkit.bench.settings import Settings
from ortkit.model.source import locate
from ortkit.samples import InputFlags
from plugins import installer

PAGE = (Path(__file__).parents[2] / "docs" / "scenarios.md").read_text(encoding="utf-8")
[TUTORIAL] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def install(tmp_path, monkeypatch):
    return installer(tmp_path, monkeypatch, "ortkit.extensions")


def bench(*names):
    benchmark = Benchmark(ortkit.Options(), InputFlags(), Settings(names, iterations=2, warmup=0))
    return benchmark.run(locate(graphs.double()))


def test_the_documented_scenario_runs_by_name_and_stays_out_of_all(install):
    install("first_output", TUTORIAL)
    assert {result.scenario for result in bench("all").results} == {"single", "batch", "scratchpad"}
    assert "first_output" not in sys.modules
    report = bench("first-output")
    assert [(result.scenario, result.case) for result in report.results] == [
        ("first-output", "all"),
        ("first-output", "first"),
    ]
    assert report.findings[0].values["speedup"] > 0


def test_the_page_names_every_export():
    assert [name for name in scenarios.__all__ if f"`{name}" not in PAGE] == []


def test_two_scenarios_with_one_name_name_both_distributions(install):
    install("first_one", TUTORIAL, name="first")
    install("second_one", TUTORIAL, name="second")
    with pytest.raises(ortkit.OptionsError, match=r"first_one 1\.0 and .*second_one 1\.0"):
        bench("first-output")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@hookimpl", "import absent_module\n@hookimpl", "faulty 1.0 was set aside.*absent_module"),
        ('Scenario("first-output"', 'Scenario("First Output"', "cannot be named 'First Output'"),
        ("return Outcome(", "return (", "must return an Outcome"),
        ("context.session", "context.pool", "needs serves=True"),
    ],
)
def test_a_faulty_scenario_is_explained_and_harms_no_other(install, old, new, message):
    install("faulty", TUTORIAL.replace(old, new))
    with pytest.raises(ortkit.OptionsError, match=message):
        bench("first-output")
    assert bench("server").results
