"""Comparisons of saved reports, and the Markdown view."""

import json
import os
import sys
from pathlib import Path
from statistics import median

import pytest
from markdown_it import MarkdownIt

import graphs
from ortkit.report import markdown
from ortkit.report.blocks import Column, LabelledText, Table

SAMPLES = Path(__file__).parents[1] / "stored"
NAMES = [
    "a|b",
    r"a\|b",
    "`x` ``y``",
    "<img src=x onerror=alert(1)>",
    "[here](https://example.com) www.example.com me@example.com",
    "@octocat #12 GH-3 :tada: &amp; $x$",
    "one\n\n# two\r- three",
    "_a b_ **c** ~~d~~ \\",
]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Writes a bench report in which each case has ten rounds that lie within 2% of `ms`."""
    monkeypatch.chdir(tmp_path)

    def write(name, ms=1.0, round_sizes=(2,) * 10, **changes):
        report = json.loads((SAMPLES / "bench-v1.json").read_bytes())
        samples = [ms * (1 + index / 1000) for index in range(20)]
        for result in report["results"]:
            result |= {"samples_ms": samples, "round_sizes": round_sizes, "iterations": 20}
            result["p50_ms"] = median(samples)
        for key, value in changes.items():
            report[key] = report[key] | value if isinstance(value, dict) else value
        Path(name).write_text(json.dumps(report))
        return name

    return write


@pytest.mark.parametrize("round_sizes", [(2,) * 10, (20,)])
@pytest.mark.parametrize(("ms", "verdict", "status"), [(1.25, "slower", 1), (0.8, "faster", 0)])
def test_two_reports(cli, saved, ms, verdict, status, round_sizes):
    old, new = saved("old.json"), saved("new", ms, round_sizes)
    ran = cli("compare", old, new, "--fail-above", "10%", "--json")
    assert (ran.status, ran.json["paired"]) == (status, False)
    assert [row["verdict"] for row in ran.json["rows"]] == [verdict] * 2
    assert ran.json["rows"][0]["ratio"]["value"] == pytest.approx(ms)
    [warning] = ran.json["warnings"]
    assert "did not run in turn" in warning


def test_what_bench_writes_can_be_compared(cli, model_file, tmp_path):
    path = tmp_path / "r.json"
    cli("bench", model_file, "--scenario=single", "--iterations=10", "--output", path)
    assert [row["ratio"]["value"] for row in cli("compare", path, path, "--json").json["rows"]] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"environment": {"usable_cores": 8}}, "different machines: usable_cores 2 against 8"),
        ({"device": {"name": "A100"}}, "different machines: device x86_64 CPU against A100"),
        ({"model": {"sha256": "ab"}}, "different models: sha256 ec7510b3fbf6 against ab"),
        ({"inputs": []}, "different inputs: input 'input_ids' int64 [1, 32]"),
        ({"environment": {"onnxruntime": "1.24"}}, "versions: onnxruntime 1.32.0 against 1.24"),
        ({"provider": "cuda"}, "different providers: provider cpu against cuda"),
        ({"settings": {"callers": 4}}, "different settings: callers 1 against 4"),
        ({"complete": False, "stop_reason": "Interrupted."}, "B is incomplete. Interrupted."),
    ],
)
def test_unlike_runs_draw_a_warning(cli, saved, changes, warning):
    ran = cli("compare", saved("old.json"), saved("new.json", **changes), "--json")
    assert ran.status == 0
    assert warning in ran.json["warnings"][0]


def test_a_median_that_was_edited_draws_a_warning(cli, saved):
    results = json.loads(Path(saved("old.json")).read_bytes())["results"]
    results[0]["p50_ms"] *= 2
    report = cli("compare", "old.json", saved("new.json", results=results), "--json").json
    assert report["rows"][0]["ratio"]["value"] == 1
    assert report["warnings"][0].startswith("B seems to be edited: p50_ms is not the median")


def test_a_gate_in_doubt_points_to_a_live_comparison(cli, saved):
    ran = cli("compare", saved("old.json"), saved("new.json", 1.1), "--fail-above=10%", "--json")
    assert ran.status == 0
    assert "counts as a pass. Compare the models live" in ran.json["warnings"][-1]


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as another error")
@pytest.mark.parametrize("view", ["text", "markdown"])
def test_a_reader_that_leaves_early_is_no_failed_check(cli, saved, view, monkeypatch):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with os.fdopen(writing_end, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert cli("compare", saved("old.json"), saved("new.json"), "--format", view).status == 0


def test_cases_that_one_side_lacks(cli, saved):
    first = json.loads(Path(saved("old.json")).read_bytes())["results"][:1]
    ran = cli("compare", "old.json", saved("new.json", results=first), "--json")
    assert len(ran.json["rows"]) == 1
    assert "Only A has 'scratchpad scratchpad end_to_end'" in ran.json["warnings"][0]
    assert (
        "no timed case in common" in cli("compare", "old.json", saved("new.json", results=[])).err
    )


@pytest.mark.parametrize("flag", ["--seed=0", "--tolerance=1", "--no-check-outputs", "--demo"])
def test_live_flags_are_refused(cli, saved, flag):
    ran = cli("compare", saved("old.json"), saved("new.json"), flag)
    assert ran.status == 2
    assert f"{flag.partition('=')[0]} means nothing for saved reports" in ran.err


def test_only_bench_reports_are_compared_and_never_overwritten(cli, saved):
    assert "of ortkit compare" in cli("compare", saved("old.json"), SAMPLES / "compare-v1.json").err
    assert "in use" in cli("compare", "old.json", saved("new.json"), "--output=new.json").err


def inline_tokens(text):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    assert not {"html_block", "heading_open", "fence"} & {block.type for block in blocks}
    return [token for block in blocks for token in block.children or ()]


def assert_inert(tokens):
    assert {each.type for each in tokens} <= {"text", "code_inline", "strong_open", "strong_close"}
    outside_code = "".join(each.content for each in tokens if each.type == "text")
    assert not any(sign in outside_code for sign in ("@", "#", "example", "GH-", "$", ":tada"))


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text_in_a_cell_and_in_prose(name):
    spelled = name.replace("\n", r"\n").replace("\r", r"\r")
    tokens = inline_tokens(markdown.table(Table([Column("x", "name"), Column("y")], [[name, "1"]])))
    assert [token.content for token in tokens] == ["x", "y", spelled, "1"]
    assert_inert(tokens := inline_tokens(markdown.bullets([LabelledText("Note", [name])])))
    assert "".join(token.content for token in tokens) == f"Note: {spelled}"


def test_markdown_of_a_model_with_awkward_names(cli, tmp_path):
    def model(op_type):
        nodes = [graphs.node(op_type, ["x"], [name]) for name in NAMES]
        outputs = [graphs.tensor(name, [4]) for name in NAMES]
        proto = graphs.model(nodes, [graphs.tensor("x", [4])], outputs)
        return graphs.save(proto, tmp_path / f"@{op_type}`.onnx")

    flags = ("--iterations=3", "--tolerance=0", "--format=markdown")
    ran = cli("compare", model("Neg"), model("Exp"), *flags)
    assert ran.status == 1
    assert_inert(tokens := inline_tokens(ran.out))
    assert [token.content for token in tokens].count("differs") == len(NAMES)
    assert "a|b" in [token.content for token in tokens]


@pytest.mark.parametrize(("second", "warned"), [("1,2,3,4", False), ("1,2,3,5", True), ("7", True)])
def test_other_values_of_the_same_shape_draw_a_warning(cli, model_file, tmp_path, second, warned):
    reports = [tmp_path / "a.json", tmp_path / "b.json"]
    for values, report in zip(("1,2,3,4", second), reports, strict=True):
        flags = ("--scenario=single", "--iterations=3", "--value", f"x={values}")
        assert cli("bench", model_file, *flags, "--output", report).status == 0
    assert (
        "different inputs" in " ".join(cli("compare", *reports, "--json").json["warnings"])
    ) == warned
