"""What the pages say. test_browser.py checks how they look."""

import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import sample_reports as reports
from ortkit.report.formats.compare import Accuracy
from ortkit.report.html import render
from ortkit.timing.ratio import Ratio

matplotlib = pytest.importorskip("matplotlib")
pytest.importorskip("jinja2")
pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


class Page(HTMLParser):
    """A report's page as its tags, and as the text inside each kind of tag."""

    def __init__(self, report):
        super().__init__()
        self.tags, self.ids, self._open, self._texts = [], [], [], []
        self.source = render(report)
        self.feed(self.source.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.ids += [value for name, value in attributes if name == "id"]
        self._open.append(tag)

    def handle_endtag(self, tag):
        while self._open.pop() != tag:
            pass

    def handle_data(self, text):
        if text.strip() and "style" not in self._open:
            self._texts.append((set(self._open), text.strip()))

    def within(self, tag):
        return [text for tags, text in self._texts if tag in tags]


@pytest.mark.parametrize("make", reports.EVERY_KIND)
def test_names_stay_text_in_charts_and_tables(make):
    page = Page(make('<i>"$\\x$\x1b\ud800模'))
    shown = '<i>"$\\x$\\x1b\\ud800模'
    assert "i" not in page.tags
    assert not re.search("[\x1b\ud800]", page.source)
    for part in ("title", "svg", "td", "pre"):
        assert any(shown in text for text in page.within(part)), part
    assert len(set(page.ids)) == len(page.ids)


@pytest.mark.parametrize("make", reports.EVERY_KIND)
def test_a_run_that_was_stopped_at_once_still_says_what_and_where(make):
    report = reports.stopped(make)
    page = Page(report)
    assert not {"svg", "table"} & set(page.tags)
    assert {"Incomplete", "Interrupted.", "Mind model."} <= set(page.within("header"))
    assert {report.environment["onnxruntime"], report.environment["cpu"]} <= set(page.within("dd"))
    assert page.within("pre") == ["ortkit model"]


def test_a_benchmark_leads_with_the_models_own_speed():
    results = (
        reports.result([2]),
        reports.result([1], path="compute"),
        reports.result([4], "batch", "batch=8", items=8),
        reports.result([1], "coarse", "cascade", items=77),
    )
    page = Page(reports.bench(results=results))
    assert page.within("h1") == ["2.00 ms a call, and up to 2,000 items a second"]
    assert {"scratchpad failed", "coarse: model has no batch."} <= set(page.within("header"))
    assert page.within("td")[:8] == [
        "single",
        "batch=1",
        "end_to_end",
        "1",
        "2.00",
        "-",
        "-",
        "500",
    ]


def test_each_shape_and_the_server_get_a_pair_of_charts():
    served = [reports.result([1], "server", f"rate={rate}") for rate in ("0.5", "1e+16")]
    results = (*reports.batches((1, 2), "n=3"), *reports.batches((1, 2), "n=5"), *served)
    loads = ("batch size, n=3", "batch size, n=5", "arrival rate")
    titles = [f"{what} by {load}" for what in ("Throughput", "Latency") for load in loads]
    assert Page(reports.bench(results=results)).within("h3")[:6] == titles


def test_a_million_samples_make_a_small_page_and_a_stall_does_not_stretch_the_axis():
    samples = np.append(reports.around(10, 999_999), 5000)
    page = Page(reports.bench(results=(reports.result(samples),)))
    assert len(page.source) < 40_000
    ticks = [float(text) for text in page.within("svg") if re.fullmatch(r"[\d.]+", text)]
    assert 8 <= min(ticks) < max(ticks) <= 13


def test_a_comparison_shows_speed_and_accuracy():
    page = Page(reports.compare())
    assert page.within("h1")[0].startswith("B is slower than A")
    assert "model is too slow." in page.within("header")
    assert {"slower: 1.20 to 1.30", "A", "B"} <= set(page.within("svg"))
    assert {"differs", "0.25", "0.980000"} <= set(page.within("td"))


def test_an_output_with_no_error_figure_is_not_hidden_by_those_of_the_others():
    outputs = (
        Accuracy(name="p", case="", agreement="same", max_error=0, cosine=1),
        Accuracy(name="q", case="", agreement="differs", note="NaN"),
    )
    page = render(reports.compare(outputs=outputs))
    assert "1 of 2" in page
    assert "Largest error" not in page


def test_a_comparison_of_several_cases_leads_with_the_best_and_the_worst():
    ratios = {"middle": 1, "worst": 2, "best": 0.5}
    rows = tuple(reports.row(name, Ratio(value, None, None)) for name, value in ratios.items())
    figures = Page(reports.compare(rows=rows)).within("dd")
    assert figures[:6] == ["50.0%", "of A's time", "best", "200%", "of A's time", "worst"]


def test_a_vast_interval_leaves_no_change_on_the_axis():
    page = Page(reports.compare(rows=(reports.row("case", Ratio(1.5, 1e-12, 1e12)),)))
    assert "1x" in page.within("svg")


def test_tuning_marks_the_default_the_winner_and_the_limit():
    page = Page(reports.tune())
    assert {"default", "winner", "limit, 7 ms", "p99 latency (ms)"} <= set(page.within("svg"))
    assert "crashed: model ended its process" in page.within("td")
    assert any("fuse=on" in text for text in page.within("header"))


@pytest.mark.parametrize(
    ("changes", "conclusion", "median"),
    [
        ({}, "The tuned options have 1.25x the default's speed", "3.20"),
        ({"winner": 0}, "The default wins", "4.00"),
        ({"winner": 0, "confirmation": None}, "The default stands", "4.00"),
        ({"within_limit": False}, "No options kept p99 within 7 ms", "3.20"),
    ],
)
def test_tuning_leads_with_its_outcome(changes, conclusion, median):
    page = Page(reports.tune(**changes))
    assert page.within("h1") == [conclusion]
    assert page.within("dd")[0] == median


def test_a_profile_lists_fallbacks_and_copies_and_says_what_it_leaves_out():
    page = Page(reports.profile("Add", nodes=reports.nodes("Add", 30)))
    assert page.within("h1") == ["Add takes 75% of the nodes' time"]
    assert {"Add on cpu", "25.0%", "Add9"} <= set(page.within("svg"))
    cells = page.within("td")
    assert cells[:3] == ["Add1", "Add", "cpu"]
    assert {"to host", "16 B", "Add24"} <= set(cells)
    assert "Add25" not in cells
    assert any("5 more" in text for text in page.within("p"))


def without_ids(page):
    return re.sub(r"\b[mp][0-9a-f]{10}\b", "", page)


def test_the_users_matplotlib_settings_are_neither_used_nor_changed():
    report = reports.compare()
    expected = without_ids(render(report))
    theirs = {"text.usetex": True, "font.size": 40, "lines.linewidth": 9, "savefig.bbox": "tight"}
    with matplotlib.rc_context(theirs):
        before = dict(matplotlib.rcParams.copy())
        assert without_ids(render(report)) == expected
        assert dict(matplotlib.rcParams.copy()) == before


@pytest.mark.parametrize(("backend", "kept"), [("pdf", True), ("not_installed", False)])
def test_the_users_back_end_is_left_alone_even_if_it_is_missing(backend, kept):
    code = (
        "import os, sys, sample_reports; from ortkit.report.html import render;"
        "render(sample_reports.compare('模型')); import matplotlib;"
        "assert 'matplotlib.pyplot' not in sys.modules;"
        "print(dict.get(matplotlib.rcParams, 'backend') == os.environ['MPLBACKEND'])"
    )
    settings = {"MPLBACKEND": backend, "PYTHONPATH": str(Path(reports.__file__).parent)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )
    assert (done.stdout.strip(), done.stderr) == (str(kept), "")
